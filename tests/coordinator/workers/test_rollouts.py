"""Files that replace one another under one name, aliases, and the choice of a stream's heir."""

import asyncio
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import grpc
import pytest

from ggufleet import AsyncClient, Client, GgufleetError, UnavailableError
from ggufleet.v1.inference_pb2 import StreamGenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_coordinator.requests.resume import origin_of
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.cli.command import ggufleet
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.processes import eventually
from tests.tiny import CHATML, IM_END

OLD = {"fingerprint": "a"}
NEW = {"fingerprint": "b", "vocabulary": vocabulary(chat_template="new " + CHATML)}
ALIASES = "chat=mock@3", "chat=canary@1", "chat=absent@9", "canary=mock", "lost=absent"


class Fleet:
    """Two coordinators that dial three relays, behind which tests put their own mocks."""

    def __init__(self, launch, folder):
        self.relays = [launch.relay() for _ in range(3)]
        settings = {"startup_seconds": 0, "worker_wait_seconds": 1.5, "aliases": ALIASES}
        self.coordinators = [
            launch.coordinator(
                prelude=QUICK_REDIAL,
                worker_dns=tuple(relay.address for relay in self.relays),
                sessions=str(folder / "sessions.db"),
                **settings,
            )
            for _ in range(2)
        ]
        self.here = self.coordinators[0]
        self.client = self.here.client

    def await_workers(self, attached=0, standby=0, leaving=0):
        wanted = {"attached": attached, "standby": standby, "leaving": leaving}
        for each in self.coordinators:
            eventually(lambda: {s: each.metric("workers", state=s) for s in wanted} == wanted)  # noqa: B023


QUICK_REDIAL = """
from ggufleet_coordinator.workers import connection
connection._LAST_RETRY_SECONDS = 0.1
"""


@pytest.fixture(scope="module")
def fleet(module_launch, tmp_path_factory):
    return Fleet(module_launch, tmp_path_factory.mktemp("store"))


@pytest.fixture
def join(fleet, launch):
    """Starts a mock behind the next relay, which says `text` and then waits for more."""
    fleet.await_workers()
    relays = iter(fleet.relays)

    def join(*script, **hello):
        worker = launch.mock(**hello)
        worker.say(*script)
        next(relays).targets = [worker.address]
        return worker

    yield join
    for relay in fleet.relays:
        relay.targets = []
    eventually(lambda: fleet.here.in_flight() == 0)
    assert "Traceback" not in fleet.here.log()


def begin(client, **options):
    """Returns a stream whose first piece has been read."""
    stream = client.stream_generate([1], model="mock", **options)
    stream.pieces = iter(stream)  # Dropping the iterator would cancel the stream.
    next(stream.pieces)
    return stream


def test_the_file_with_most_workers_serves_and_the_other_finishes_its_streams(fleet, join):
    old = join(b"o", **OLD)
    fleet.await_workers(attached=1)
    stream = begin(fleet.client)
    for _ in range(2):
        join(b"new", IM_END, **NEW)
    fleet.await_workers(attached=2, standby=1)
    assert "different files as mock" in fleet.here.log()
    assert [each.client.generate("x").text for each in fleet.coordinators] == ["new", "new"]

    lines = ggufleet("status", fleet.here.address)[0].splitlines()
    files = [line.split()[:5] for line in lines if line.startswith("mock ")]
    assert files == [["mock", "a", "standby", "1", "0"], ["mock", "b", "serving", "2", "0"]]
    old.go_on(old.sequences[0], *b"ld", IM_END)
    assert stream.result().text == "old"


@pytest.mark.parametrize("order", [(OLD, NEW), (NEW, OLD)])
def test_a_tie_does_not_depend_on_which_file_came_first(fleet, join, order):
    for standby, file in enumerate(order):
        join(file["fingerprint"].encode(), IM_END, **file)
        fleet.await_workers(attached=1, standby=standby)
    assert fleet.client.generate("x").text == "a"


def test_a_stream_resumes_on_its_own_file_while_that_stands_by(fleet, join, launch):
    old = join(b"o", **OLD)
    fleet.await_workers(attached=1)
    way = launch.relay(fleet.here.address)
    with Client([way.address, fleet.coordinators[1].address]) as client:
        stream = begin(client)
        for _ in range(2):
            join(b"new", IM_END, **NEW)
        fleet.await_workers(attached=2, standby=1)
        old.say(b"ld", IM_END)
        way.close()
        assert stream.result().text == "old"


def test_a_full_queue_refuses_only_the_streams_that_could_resume_there(launch):
    full, free = launch.mock(model="full", max_sequences=1, **NEW), launch.mock(**OLD)
    free.say(b"k", IM_END)
    server = launch.coordinator(full, free, max_waiting=1, aliases=("chat=full", "chat=mock"))
    waiting = [server.client.stream_generate("x", model="full") for _ in range(2)]
    eventually(lambda: server.in_flight() == len(waiting))
    stub = InferenceServiceStub(launch.enter_context(grpc.insecure_channel(server.address)))

    def resume(file, request_id):
        received = {"origin": origin_of(file["fingerprint"], [1]), "choices": [{"token_ids": [7]}]}
        request = StreamGenerateRequest(
            model="chat", tokens={"ids": [1]}, options={"seed": 1}, resume=received
        )
        responses = stub.StreamGenerate(request, metadata=[("x-request-id", request_id)])
        return "".join(each.reply.text for each in responses)

    for request_id in "abcdef":  # The alias leads some of these to each model.
        assert resume(OLD, request_id) == "k"
        with pytest.raises(grpc.RpcError, match="too many requests are waiting for full"):
            resume(NEW, request_id)


def test_when_the_old_file_dies_the_new_answers_all_that_was_not_read(fleet, join):
    old, new = join(b"o", max_sequences=2, **OLD), join(b"new", IM_END, **NEW)
    fleet.await_workers(attached=1, standby=1)
    client = fleet.client
    read = begin(client)

    def over_http():
        body = {"messages": [{"role": "user", "content": "x"}], "model": "mock"}
        url = f"http://{fleet.here.addresses[1]}/v1/chat/completions"
        with urlopen(
            Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
        ) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor() as threads:
        whole = threads.submit(over_http)
        eventually(lambda: len(old.sequences) == 2)
        old.say()
        unread = [client.stream_chat("x", n=2) for _ in range(4)]
        unread.append(client.sessions.stream_chat(client.sessions.create().id, "x"))
        eventually(lambda: fleet.here.in_flight() == 11)
        arrived = time.monotonic()
        files = json.loads(ggufleet("status", fleet.here.address, "--json", "--files")[0])
        assert [(each["serving"], each["queued"] > 0) for each in files] == [
            (True, True),
            (False, False),
        ]
        waited = time.monotonic() - arrived
        old.stop()
        replies = [each.result() for each in unread]
        assert [whole.result(), *(each.text for each in replies)] == ["new"] * 6
        assert all(each.finish.first_token_seconds > waited for each in replies)
    assert client.chat("x").text == "new"
    assert fleet.here.metric("num_requests_waiting") == 1  # Nothing has waited for this one.
    assert {bytes(list(each.start.tokens[:4])) for each in new.sequences} == {b"new "}
    with pytest.raises(UnavailableError, match="no worker has served mock"):
        read.result()


def test_a_stopping_worker_finishes_its_streams_until_it_has_an_heir(fleet, join):
    old, _ = join(b"o", **OLD), join(b"new", IM_END, **NEW)
    fleet.await_workers(attached=1, standby=1)
    finished, moved = begin(fleet.client), begin(fleet.client)
    old.finish()
    eventually(lambda: fleet.here.metric("workers", state="leaving") == 1)
    assert fleet.client.generate("x").text == "new"
    old.go_on(old.sequences[0], *b"ld", IM_END)
    assert finished.result().text == "old"
    join(b"ther", IM_END, **OLD)
    assert moved.result().text == "other"


def test_a_stream_moves_to_the_same_arithmetic(fleet, join):
    lost = join(b"a", arithmetic="this")
    fleet.await_workers(attached=1)
    streams = [begin(fleet.client) for _ in range(4)]
    join(b"?", IM_END, arithmetic="that")
    join(b"!", IM_END, arithmetic="this")
    fleet.await_workers(attached=3)
    lost.stop()
    assert [stream.result().text for stream in streams] == ["a!"] * 4


def test_a_stream_moves_to_a_shorter_context_and_ends_with_it(fleet, join):
    lost = join(b"a")
    fleet.await_workers(attached=1)
    stream = begin(fleet.client, max_tokens=100)
    join(b"?", context_length=2)
    heir = join(b"b" * 20, context_length=10)
    fleet.await_workers(attached=3)
    lost.stop()
    reply = stream.result()
    assert (reply.text, reply.finish.reason, reply.finish.limit) == (
        "abbbbbbbb",
        "length",
        "context",
    )
    assert heir.sequences[0].start.max_length == 10


def test_an_alias_shares_requests_by_weight_and_a_session_keeps_its_model(fleet, join):
    join(b"stable", IM_END)
    canary = join(b"canary", IM_END, model="canary", context_length=100)
    fleet.await_workers(attached=2)
    models = {model.name: model.context_length for model in fleet.client.models()}
    assert (sorted(models), models["chat"]) == (["canary", "chat", "mock"], 100)

    async def texts(coordinator):
        async with AsyncClient(coordinator.address) as client:
            calls = (client.generate("x", model="chat", request_id=str(n)) for n in range(80))
            return [reply.text for reply in await asyncio.gather(*calls)]

    here, there = (asyncio.run(texts(each)) for each in fleet.coordinators)
    assert here == there
    assert 12 <= Counter(here)["canary"] <= 28
    with pytest.raises(UnavailableError, match="the alias lost"):
        fleet.client.generate("x", model="lost")

    # The name "canary" is an alias of "mock" too, which a session on that model does not follow.
    assert fleet.client.generate("x", model="canary").text == "stable"
    sessions = fleet.client.sessions
    made = (sessions.create(model="chat") for _ in range(100))
    session = next(each for each in made if each.model == "canary")
    assert sessions.chat(session.id, "x", model="chat").text == "canary"
    canary.stop()
    fleet.await_workers(attached=1)
    assert set(asyncio.run(texts(fleet.here))) == {"stable"}


@pytest.mark.parametrize(
    ("aliases", "words"),
    [
        (["chat"], "must be NAME=MODEL"),
        (["chat=a@-1"], "must be NAME=MODEL"),
        (["chat=a", "chat=a@2"], "twice"),
        (["chat=a@0"], "only weights of 0"),
    ],
)
def test_a_bad_alias_is_refused(aliases, words):
    with pytest.raises(GgufleetError, match=words):
        CoordinatorSettings(("host:1",), aliases=tuple(aliases))


BROKEN_WRITER = """
from ggufleet_coordinator.workers.link import Link
async def next_commands(self, sound=Link.next_commands):
    Link.next_commands = sound
    raise IndexError("a slip")
Link.next_commands = next_commands
"""


def test_a_writers_error_is_seen_and_a_coordinator_that_was_ready_stays_up(launch):
    worker, absent = launch.mock(), launch.relay()
    coordinator = launch.coordinator(worker, absent, startup_seconds=1, prelude=BROKEN_WRITER)
    assert coordinator.client.models() == []
    assert "IndexError: a slip" in coordinator.log()
    assert coordinator.process.poll() is None
