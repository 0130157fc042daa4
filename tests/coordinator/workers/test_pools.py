"""Routing over several workers, and what happens when they come and go."""

import pytest

from ggufleet import RequestError
from ggufleet.v1.worker_pb2 import AttachResponse, Proposals
from tests.coordinator.mock_worker import VOCABULARY_SIZE, vocabulary
from tests.coordinator.processes import eventually
from tests.tiny import IM_END


def await_attached(coordinator, count):
    eventually(lambda: coordinator.metric("workers", state="attached") == count)


def test_requests_go_by_name_to_the_least_loaded(launch):
    small = launch.mock(max_sequences=2, context_length=100)
    large = launch.mock(max_sequences=6, device="a large mock")
    other = launch.mock(model="another")
    client = launch.coordinator(small, large, other, small).client

    another, mock = client.models()
    assert (another.name, another.architecture, another.devices) == ("another", "llama", ["a mock"])
    assert (mock.name, mock.context_length, mock.vocabulary_size) == ("mock", 100, VOCABULARY_SIZE)
    assert sorted(mock.devices) == ["a large mock", "a mock"]
    with pytest.raises(RequestError, match="model is empty; it must be one of another, mock"):
        client.generate("x")

    streams = [client.stream_generate("x", model="mock") for _ in range(8)]
    eventually(lambda: len(small.sequences) + len(large.sequences) == len(streams))
    assert (len(small.sequences), len(other.sequences)) == (2, 0)


def test_a_stream_goes_on_elsewhere_from_inside_a_character_or_a_stop_string(launch):
    workers = [launch.mock(), launch.mock()]
    coordinator = launch.coordinator(*workers)
    script = "a🦊bENDc".encode()
    for moves, cut in enumerate([3, 8], 1):
        await_attached(coordinator, 2)
        for worker in workers:
            worker.sequences.clear()
            worker.say(script[:cut], after=1)
        accepted = coordinator.metric("generation_tokens_total") + cut
        stream = coordinator.client.stream_generate([1], stop="END", max_tokens=20, seed=5)
        eventually(lambda: coordinator.metric("generation_tokens_total") == accepted)  # noqa: B023
        workers.sort(key=lambda worker: len(worker.sequences))
        heir, lost = workers
        heir.say(script, after=1)
        lost.stop()

        reply = stream.result()
        assert (reply.text, reply.token_ids) == ("a🦊b", list(script[:-1]))
        assert (reply.finish.prompt_tokens, reply.finish.completion_tokens) == (1, 9)
        first, second = lost.sequences[0].start, heir.sequences[0].start
        assert second.tokens == [1, *script[:cut]]
        assert (second.noise_key, second.max_length) == (first.noise_key, 21)
        for name in ("failovers_total", "prompt_tokens_total", "time_to_first_token_seconds_count"):
            assert coordinator.metric(name) == moves
        workers[1] = launch.mock(port=lost.port)


def test_requests_wait_for_a_worker_to_return(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker)
    client = coordinator.client
    worker.say(b"ab")
    running = client.stream_generate("x")
    eventually(lambda: coordinator.metric("generation_tokens_total") == 2)
    worker.stop()
    await_attached(coordinator, 0)
    assert client.models() == []

    newcomer, leaver = client.stream_generate("x"), client.stream_generate("x")
    eventually(lambda: coordinator.metric("num_requests_waiting") == 3)
    leaver.cancel()
    assert client.generate("x", time_limit_seconds=0.05).finish.reason == "deadline"
    eventually(lambda: coordinator.metric("num_requests_waiting") == 2)

    worker = launch.mock(port=worker.port, loading=True)
    worker.say(b"abcd", IM_END, after=1)
    worker.set_loading(False)
    assert running.result().text == newcomer.result().text == "abcd"
    assert len(worker.sequences) == 2


def test_a_worker_that_breaks_the_protocol_is_dropped(launch):
    broken, sound = launch.mock(), launch.mock(loading=True)
    coordinator = launch.coordinator(broken, sound, startup_seconds=0.2)
    broken.say(b"a", AttachResponse(proposals=Proposals(ids=[1], records=b"short")))
    sound.say(b"abc", IM_END, after=1)
    stream = coordinator.client.stream_generate("x")
    eventually(lambda: coordinator.metric("workers", state="refused") == 1)
    sound.set_loading(False)
    assert stream.result().text == "abc"
    assert "Traceback" not in coordinator.log()


def test_a_vocabulary_may_pass_4_mib_and_a_prompt_fill_a_request(launch):
    fillers = [f"{number:0100}" for number in range(45_000)]
    worker = launch.mock(vocabulary=vocabulary(fillers), context_length=2**21)
    worker.say(VOCABULARY_SIZE + 7, IM_END)
    client = launch.coordinator(worker).client
    prompt = [40_000] * 690_000
    assert client.generate(prompt).text == fillers[7]
    assert worker.hello.ByteSize() > 4 * 2**20
    assert len(worker.sequences[0].start.tokens) == len(prompt)
    with pytest.raises(RequestError, match="690000 log-probabilities; the limit is 524288"):
        client.generate(prompt, prompt_logprobs=0)
