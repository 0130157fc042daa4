"""A call that is refused leaves nothing of its request for the garbage collector to find.

Collections come by the count of objects and not by their size, so a flood's bodies would pile up.
"""

import signal

import pytest

from ggufleet import GgufleetError, OverloadedError
from ggufleet.v1.worker_pb2 import Failure
from tests.coordinator.api.wire import call
from tests.coordinator.processes import eventually

LARGE = 20_000
"""So that it is parsed and tokenized on a thread."""
TEXT = "x" * LARGE
CHAT = {"messages": [{"role": "user", "content": TEXT}]}
BODIES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT | {"max_tokens": 1},
    "/v1/responses": {"input": TEXT, "store": False},
}
WEIGH_GARBAGE = f"""
import gc, signal
from google.protobuf.message import Message
def is_large(thing):
    if isinstance(thing, Message):
        return thing.ByteSize() >= {LARGE}
    return isinstance(thing, (bytes, bytearray, str)) and len(thing) >= {LARGE}
def weigh(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    holders = [each for each in gc.garbage if any(map(is_large, gc.get_referents(each)))]
    print("holders:", [getattr(each, "f_code", type(each)) for each in holders], flush=True)
    del holders, gc.garbage[:]
    gc.collect()
gc.disable()
signal.signal(signal.SIGUSR1, weigh)
"""


@pytest.fixture(scope="module")
def server(module_launch):
    """The queue of the model "full" is full, "mock" has no context for TEXT, and "picky" fails."""
    picky = module_launch.mock(model="picky", context_length=2 * LARGE)
    picky.say(Failure(message="no context", invalid=True))
    mocks = picky, module_launch.mock(), module_launch.mock(model="full", max_sequences=1)
    server = module_launch.coordinator(*mocks, max_waiting=1, prelude=WEIGH_GARBAGE, processes=1)
    waiting = [server.client.stream_generate("x", model="full") for _ in range(2)]
    eventually(lambda: server.in_flight() == len(waiting))
    yield server
    for stream in waiting:
        stream.cancel()


def holders(server):
    server.samples()  # By its answer, the last call's handler has returned.
    server.process.send_signal(signal.SIGUSR1)
    return server.process.stdout.readline().strip()


@pytest.mark.parametrize("path", BODIES)
def test_over_http(server, path):
    for stream in (False, True):
        body = BODIES[path] | {"stream": stream}
        assert call(server, path, body | {"model": "full"})[0] == 429
        assert call(server, path, body | {"model": "mock"})[0] == 400
        assert call(server, path, body | {"model": "picky"})[0] == 400
        assert call(server, path, body | {"model": "none"})[0] == 404
        assert call(server, path, body | {"model": 1})[0] == 400
    assert holders(server) == "holders: []"


def test_over_grpc(server):
    for ask in (
        server.client.generate,
        lambda *a, **k: server.client.stream_chat(*a, **k).result(),
    ):
        with pytest.raises(OverloadedError):
            ask(TEXT, model="full")
        for model in ("mock", "picky"):
            with pytest.raises(GgufleetError, match="context"):
                ask(TEXT, model=model)
    assert holders(server) == "holders: []"
