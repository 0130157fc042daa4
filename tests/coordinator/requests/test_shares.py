"""Who gets the workers when several callers want them. Every test goes by counts and order."""

from collections import Counter
from contextlib import ExitStack

import grpc
import pytest

from ggufleet import Client, OverloadedError
from ggufleet.rpc.credentials import bearer
from ggufleet.v1.inference_pb2 import StreamGenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_coordinator.requests.shares import BURST_TOKENS
from tests.coordinator.conftest import Launcher
from tests.coordinator.mock_worker import CONTEXT, vocabulary
from tests.coordinator.processes import eventually
from tests.tiny import IM_END, write_tiny_model

SPARE = 2
PAIR = {
    "model": "pair",
    "fingerprint": "a larger vocabulary",
    "max_sequences": 256,
    "vocabulary": vocabulary(map("w{}".format, range(4096))),
}
CALLERS = {
    "flood": "",
    "modest": "",
    "heavy": "weight=3",
    "night": "priority=batch",
    "capped": "concurrency=2",
    "hasty": "requests_per_minute=2",
    "wordy": "tokens_per_minute=100",
}


class Fleet:
    """One coordinator. Each mock serves a model of its own name, but for the two of "pair"."""

    def __init__(self, launch, folder):
        self.launch = launch
        keys = folder / "keys"
        keys.write_text("".join(f"{name} {name}-key {rest}\n" for name, rest in CALLERS.items()))
        sizes = {"one": 1, "four": 4, "wide": 256}
        self.mocks = {name: launch.mock(model=name, max_sequences=n) for name, n in sizes.items()}
        self.pair = [launch.mock(**PAIR) for _ in range(2)]
        model = write_tiny_model(folder / "tiny.gguf", context=512)
        self.real = launch.worker(model, name="real", max_sequences=2, threads=1)
        workers = *self.mocks.values(), *self.pair, self.real
        self.server = launch.coordinator(*workers, api_keys_file=keys)
        eventually(lambda: self.server.metric("workers", state="attached") == len(workers))


class Scene(ExitStack):
    def __init__(self, fleet):
        super().__init__()
        self.server, self.mocks, self.streams = fleet.server, fleet.mocks, []
        self.clients = {
            name: self.enter_context(Client(self.server.address, api_key=f"{name}-key"))
            for name in CALLERS
        }

    def use(self, model, *script):
        self.model, self.mock = model, self.mocks.get(model)
        if self.mock:
            self.mock.sequences.clear()
            self.mock.say(*script)

    def send(self, caller, count=1, tokens=1, **options):
        """Returns once the coordinator has them all."""
        expected = self.arrived() + count * options.get("n", 1)
        stream = self.clients[caller].stream_generate
        streams = [
            stream([index % 256] * tokens, model=self.model, request_id=caller, **options)
            for index in range(count)
        ]
        eventually(lambda: self.arrived() == expected)
        self.streams += streams  # A stream is cancelled once nothing refers to it.
        return streams

    def arrived(self):
        names = "num_requests_running", "num_requests_waiting", "request_success_total"
        samples = self.server.samples()
        return sum(each.value for each in samples if each.name.removeprefix("ggufleet_") in names)

    def started(self, count=0):
        eventually(lambda: len(self.mock.sequences) >= count)
        return [each.start.request_id for each in self.mock.sequences]

    def held(self, begun=False):
        """By caller, the sequences that the mock has now."""
        return Counter(
            each.start.request_id
            for each in self.mock.sequences
            if not each.released and (not begun or len(each.tokens) > len(each.start.tokens))
        )

    def preemptions(self, reason):
        return self.server.metric("preemptions_total", model_name=self.model, reason=reason)

    def serve_in_order(self, count):
        """End the mock's sequences one by one, and return the callers of the first `count`.

        A sequence that is preempted starts again later, and counts only where it was last served.
        """
        served, index = {}, 0
        while len(served) < count:
            self.started(index + 1)
            if not (sequence := self.mock.sequences[index]).released:
                self.mock.go_on(sequence, IM_END)
                eventually(lambda sequence=sequence: sequence.released)
            if sequence.tokens[-1] == IM_END:
                request = sequence.start.request_id, sequence.tokens[0]
                served.pop(request, None)
                served[request] = sequence.start.request_id
            index += 1
        return list(served.values())


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Launcher() as launcher:
        yield Fleet(launcher, tmp_path_factory.mktemp("shares"))


@pytest.fixture
def scene(fleet):
    with Scene(fleet) as scene:
        yield scene
    eventually(lambda: fleet.server.in_flight() == 0)
    assert "Traceback" not in fleet.server.log()
    assert not any(mock.breaches for mock in fleet.mocks.values())


def test_a_lone_caller_fills_a_worker_in_order_of_arrival(scene):
    scene.use("wide")
    scene.send("flood", 3, n=100)
    assert len(scene.started(256)) == 256
    assert {each.start.priority for each in scene.mock.sequences} == {0}


@pytest.mark.parametrize("flood", [{"count": 40}, {"n": 128}], ids=["requests", "choices"])
def test_a_flood_of_slots_yields_to_another_caller(scene, flood):
    scene.use("four")
    scene.send("flood", **flood)
    scene.started(4)
    scene.send("modest")
    assert scene.started(5)[:5] == ["flood"] * 4 + ["modest"]
    assert scene.held() == {"flood": 3, "modest": 1}
    assert scene.mock.sequences[4].start.priority == 1


def test_a_full_kv_cache_keeps_the_rest_of_a_flood_in_the_coordinator(scene):
    scene.use("wide")
    scene.send("flood", 40, tokens=CONTEXT // 8)
    scene.send("modest", tokens=CONTEXT // 8)
    assert scene.started(8)[:8] == ["flood"] * 7 + ["modest"]
    assert scene.held() == {"flood": 6, "modest": 1}


def test_a_heartbeat_tells_of_a_cache_that_others_have_filled(scene):
    scene.use("wide")
    scene.callback(setattr, scene.mock.status, "kv_tokens_used", 0)
    scene.mock.status.kv_tokens_used, beats = CONTEXT, scene.mock.beats
    eventually(lambda: scene.mock.beats > beats + 1)
    scene.send("flood", 20)
    assert len(scene.started(SPARE)) == SPARE
    scene.mock.status.kv_tokens_used = 0
    scene.started(20)


@pytest.mark.parametrize(
    ("caller", "tokens"), [("modest", 1000), ("heavy", 3000)], ids=["shorter prompts", "weight"]
)
def test_busy_callers_share_by_tokens(scene, caller, tokens):
    """Either way, the second caller's requests cost a third of the flood's."""
    scene.use("one")
    scene.send("flood", 15, tokens=3000)
    scene.send(caller, 40, tokens=tokens)
    settled = scene.serve_in_order(8 + BURST_TOKENS // 1000 + 24)[-24:]
    assert 17 <= settled.count(caller) <= 19


def test_batch_work_fills_a_worker_and_yields_all_of_it(scene):
    scene.use("four")
    scene.send("night", 10)
    assert scene.started(4) == ["night"] * 4
    assert {each.start.priority for each in scene.mock.sequences} == {-1}
    streams = scene.send("flood", 5)
    eventually(lambda: scene.held() == {"flood": 4})
    for stream in streams:
        stream.cancel()
    eventually(lambda: scene.held() == {"night": 4})


def tokens_of(reply):
    return [each.token_ids for each in (reply, *reply.other_choices)]


def test_preempted_work_ends_with_the_same_tokens(scene):
    scene.use("real")
    options = {"model": "real", "n": 4, "max_tokens": 300, "seed": 1, "ignore_eos": True}
    night, prompt = scene.clients["night"], list(range(200))
    expected = night.generate(prompt, **options)
    assert scene.preemptions("share") == 0
    stream = night.stream_generate(prompt, **options)
    eventually(lambda: scene.server.metric("num_requests_running", model_name="real") == 2)
    scene.clients["modest"].generate([7] * 400, model="real", n=2, max_tokens=20)
    reply = stream.result()
    assert scene.preemptions("share") > 0
    assert tokens_of(reply) == tokens_of(expected)


def test_a_stalled_reader_gives_up_its_slot_and_loses_nothing(scene):
    scene.use("one")
    scene.mock.say(b"a" * 600, IM_END, after=1)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    channel = scene.enter_context(grpc.insecure_channel(scene.server.address, options))
    request = StreamGenerateRequest(model="one", text="x")
    call = InferenceServiceStub(channel).StreamGenerate(request, metadata=bearer("modest-key"))
    scene.started(1)
    scene.mock.scripts = [[]]
    [other] = scene.send("flood")
    eventually(lambda: scene.mock.sequences[0].released)
    assert scene.preemptions("stalled") == 1
    other.cancel()
    assert "".join(response.reply.text for response in call) == "a" * 600


def test_a_limit_on_concurrency_holds_the_rest_back(scene):
    scene.use("wide")
    scene.send("capped", n=5)
    scene.send("modest")
    assert scene.started(3) == ["capped", "capped", "modest"]
    scene.mock.go_on(scene.mock.sequences[0], IM_END)
    scene.started(4)
    assert scene.held() == {"capped": 2, "modest": 1}


def test_rates_refuse_only_their_caller_and_say_for_how_long(scene):
    scene.use("wide", b"a" * 90, IM_END)
    hasty, wordy = scene.clients["hasty"], scene.clients["wordy"]
    hasty.models()
    hasty.models()
    with pytest.raises(OverloadedError, match="limited to 2 requests a minute") as caught:
        hasty.models()
    assert 10 < caught.value.retry_seconds <= 30

    wordy.generate([1] * 60, model="wide")
    with pytest.raises(OverloadedError, match="limited to 100 tokens a minute") as caught:
        wordy.generate([1], model="wide")
    assert 10 < caught.value.retry_seconds <= 31  # It is 50 tokens overdrawn.
    assert scene.clients["modest"].generate([1], model="wide").text == "a" * 90


def restart(fleet, mock):
    back = fleet.launch.mock(port=mock.port, **PAIR)
    eventually(lambda: back.sequences)
    return back


def stop_pair(fleet):
    attached = fleet.server.metric("workers", state="attached")
    for mock in fleet.pair:
        mock.stop()
    eventually(lambda: fleet.server.metric("workers", state="attached") == attached - 2)


def test_a_backlog_is_dealt_out_as_workers_return(fleet, scene):
    scene.use("pair")
    stop_pair(fleet)
    scene.send("flood", n=40)
    fleet.pair = [restart(fleet, mock) for mock in fleet.pair]
    eventually(lambda: sum(not each.released for each in fleet.pair[0].sequences) == 20)
    eventually(lambda: len(fleet.pair[1].sequences) == 20)


def test_a_returning_worker_gets_heavy_starts_a_few_at_a_time(fleet, scene):
    scene.use("pair")
    stop_pair(fleet)
    scene.send("flood", 2, n=128, logit_bias=dict.fromkeys(range(4096), 1.0))
    scene.send("modest")
    scene.mock = restart(fleet, fleet.pair[0])
    assert "modest" in scene.started(33)[:2]
    assert scene.held() == {"flood": 32, "modest": 1}
