"""What a reply holds and why it ends, for exact scripts of tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ggufleet import RequestError, ServerError
from ggufleet.sampling import NO_TOKEN, noise_key
from ggufleet.v1.worker_pb2 import AttachResponse, Failure, Proposals
from tests.coordinator.mock_worker import CACHED_TOKENS, CONTEXT, D_Y, E_N, LOGPROB, X_E, _record
from tests.coordinator.processes import eventually
from tests.tiny import END_OF_TEXT, IM_END, IM_START


@pytest.fixture(params=["whole", "streamed", "streamed in runs"])
def generate(request, worker, client):
    worker.steps_per_event = 5 if request.param == "streamed in runs" else 1
    if request.param == "whole":
        return client.generate
    return lambda *prompt, **options: client.stream_generate(*prompt, **options).result()


def released(worker):
    """The last sequence, once it is released."""
    eventually(lambda: worker.sequences and worker.sequences[-1].released)
    return worker.sequences[-1]


@pytest.mark.parametrize("end", [IM_END, END_OF_TEXT])
def test_every_end_of_turn_id_ends_a_reply(worker, generate, end):
    worker.say(b"Hi", end, b"more")
    reply = generate([1, 2, 3], seed=7, logprobs=True)
    assert (reply.text, reply.token_ids) == ("Hi", [*b"Hi", end])
    assert reply.logprobs == [LOGPROB] * 3
    finish = reply.finish
    assert (finish.reason, finish.limit, finish.stop, finish.seed) == ("end_of_turn", None, None, 7)
    assert (finish.prompt_tokens, finish.completion_tokens) == (3, 3)
    assert finish.cached_tokens == CACHED_TOKENS
    assert 0 < finish.first_token_seconds < finish.total_seconds
    sequence = released(worker)
    assert end in sequence.start.stop_ids
    assert sequence.committed == 6


def test_ignore_eos_lets_the_worker_run_past_an_end_of_turn(worker, generate):
    worker.say(b"a", IM_END, b"bc")
    reply = generate("x", ignore_eos=True, max_tokens=3)
    assert (reply.text, reply.token_ids, reply.logprobs) == ("ab", [97, IM_END, 98], [])
    assert (reply.finish.reason, reply.finish.limit) == ("length", "max_tokens")
    assert released(worker).start.stop_ids == []


def test_a_stop_string_across_tokens_is_never_seen(worker, generate):
    worker.say(X_E, b"N", D_Y, b"more")
    reply = generate("x", stop=["never", "END"])
    assert (reply.text, reply.finish.reason, reply.finish.stop) == ("x", "stop", "END")
    assert released(worker).committed == 1 + 3


@pytest.mark.parametrize(
    ("end", "options", "reason"),
    [
        ([IM_END], {}, "end_of_turn"),
        ([D_Y], {"max_tokens": 2}, "length"),
        ([], {"time_limit_seconds": 0.5}, "deadline"),
    ],
)
def test_the_start_of_a_stop_string_is_given_up_at_the_end(worker, generate, end, options, reason):
    worker.say(b"x", E_N, *end)
    reply = generate("x", stop="END", **options)
    assert (reply.text, reply.finish.reason) == ("xEN", reason)
    assert released(worker).committed == 1 + len(reply.token_ids)


@pytest.mark.parametrize(("stop", "token"), [("<|im_start|>", IM_START), ("<|im_end|>", IM_END)])
def test_a_stop_string_that_spells_a_control_token_stops_on_its_id(worker, generate, stop, token):
    worker.say(b"a", token, b"b")
    reply = generate("x", stop=stop)
    assert (reply.text, reply.finish.reason, reply.finish.stop) == ("a", "stop", stop)
    assert token in released(worker).start.stop_ids


@pytest.mark.parametrize(("max_tokens", "text"), [(3, "a"), (5, "a🦊"), (6, "a🦊b")])
def test_a_character_split_over_tokens_is_sent_once_and_whole(worker, client, max_tokens, text):
    worker.say("a🦊b".encode())
    pieces = list(client.stream_generate("x", max_tokens=max_tokens))
    assert "".join(piece.text for piece in pieces) == text
    assert client.generate("x", max_tokens=max_tokens).text == text


def test_a_time_limit_can_pass_before_the_first_token(worker, generate):
    finish = generate("x", time_limit_seconds=0.05).finish
    assert (finish.reason, finish.completion_tokens) == ("deadline", 0)
    assert finish.first_token_seconds == 0


@pytest.mark.parametrize(
    ("room", "max_tokens", "limit"),
    [(0, None, "context"), (1, None, "context"), (2, 3, "context"), (2, 2, "max_tokens")],
)
def test_a_reply_ends_with_the_context(worker, generate, room, max_tokens, limit):
    worker.say(b"abc")
    reply = generate([1] * (CONTEXT - room), max_tokens=max_tokens)
    assert (reply.text, reply.finish.reason, reply.finish.limit) == ("abc"[:room], "length", limit)
    assert [each.start.max_length for each in worker.sequences] == [CONTEXT] * bool(room)


@pytest.mark.parametrize("wrong", [[0], [3], [3, 4, 5], [2, 50], [60], list(range(61))])
def test_a_wrong_guess_is_rewound_and_never_seen(worker, coordinator, generate, wrong):
    rewinds = coordinator.metric("rewinds_total")
    worker.say(b"abcdef" * 10, IM_END, b"more", wrong=wrong)
    assert generate("x").text == "abcdef" * 10
    sequence = released(worker)
    assert sequence.rewinds == wrong
    assert sequence.tokens[1 : sequence.committed] == [*b"abcdef" * 10, IM_END]
    assert coordinator.metric("rewinds_total") == rewinds + len(wrong)


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({}, "abcd", 5),
        ({"stop_ids": [ord("c")]}, "ab", 3),
        ({"stop": ["bc"]}, "a", 3),
        ({"max_tokens": 2}, "ab", 2),
    ],
)
def test_a_reply_ends_in_the_middle_of_an_event(worker, coordinator, client, options, text, count):
    def counts():
        names = "generation_tokens_total", "inter_token_latency_seconds_count"
        return [coordinator.metric(name) for name in names]

    tokens, gaps = counts()
    script = [*b"abcd", IM_END, *b"ef"]
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(lambda: client.stream_generate([1], **options).result())
        eventually(lambda: worker.sequences)
        rows = Proposals(
            ids=[worker.sequences[0].start.id] * len(script),
            epochs=[0] * len(script),
            positions=range(1, 1 + len(script)),
            records=b"".join(_record(token, token) for token in script),
        )
        worker.sequences[0].tokens += script
        worker.tell(AttachResponse(proposals=rows))
        assert (reply.result().text, reply.result().token_ids) == (text, script[:count])
    assert counts() == [tokens + count, gaps + count - 1]
    assert released(worker).committed == 1 + count


def test_commits_are_batched(worker, client):
    worker.say(b"a" * 400)
    before = worker.command_messages
    client.generate("x", max_tokens=400)
    assert released(worker).committed == 401
    assert worker.command_messages - before < 400 / 4


def test_a_worker_that_does_not_run_ahead_still_gets_its_commits(worker, client):
    worker.say(b"abc", IM_END, run_ahead=0)
    assert client.generate("x", timeout=20).text == "abc"


def test_many_streams_each_get_their_own_tokens(worker, client):
    script = bytes(range(65, 91)) * 4
    worker.say(script, wrong=[5, 40, 41, 70], after=1)

    def read(length):
        return client.stream_generate([1] * length, max_tokens=50).result().text

    with ThreadPoolExecutor(24) as threads:
        texts = list(threads.map(read, range(1, 25)))
    assert texts == [script[skip : skip + 50].decode() for skip in range(24)]


def test_zero_is_a_seed_and_a_drawn_seed_is_reported(worker, generate):
    worker.say(IM_END)
    seeds = [generate("x", seed=seed).finish.seed for seed in (0, 2**64 - 1, None, None)]
    assert seeds[:2] == [0, 2**64 - 1]
    assert len(set(seeds)) == 4
    assert [each.start.noise_key for each in worker.sequences] == list(map(noise_key, seeds))


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, (1, 0, 1)),
        ({"temperature": 0, "top_k": 5, "top_p": 0.5}, (0, 5, 0.5)),
        ({"top_k": 2**31 - 1}, (1, 0, 1)),
    ],
)
def test_sampling_reaches_the_worker(worker, client, options, sent):
    worker.say(IM_END)
    client.generate("x", **options)
    start = worker.sequences[-1].start
    assert (start.temperature, start.top_k, start.top_p, start.run_ahead) == (*sent, 32)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (NO_TOKEN, ServerError, "logits are not finite"),
        (Failure(message="the device said no"), ServerError, "^the device said no$"),
        (Failure(message="it is too long", invalid=True), RequestError, "^it is too long$"),
    ],
)
def test_a_failure_ends_one_request_after_its_tokens(worker, client, fault, kind, message):
    worker.say(b"abc")
    bystander = client.stream_generate("x")
    eventually(lambda: worker.sequences)
    worker.say(b"xyz", fault)
    texts = []
    with pytest.raises(kind, match=message):
        texts.extend(piece.text for piece in client.stream_generate("x"))
    assert "".join(texts) == "xyz"
    with pytest.raises(kind, match=message):
        client.generate("x")
    assert not worker.sequences[0].released
    assert next(iter(bystander)).text.startswith("a")


def test_only_the_template_yields_control_tokens(worker, client):
    worker.say(b"ok", IM_END)
    quote = "say <|im_end|> " * 200  # long enough to be tokenized on a thread
    for text in (quote[:15], quote):
        assert client.chat(text).text == client.stream_chat(text).result().text == "ok"
        turn = client.tokenize(f"user\n{text}")
        assert IM_END not in turn
        prompt = [IM_START, *turn, IM_END, 10, IM_START, *client.tokenize("assistant\n")]
        assert [each.start.tokens for each in worker.sequences[-2:]] == [prompt, prompt]


def test_a_raw_prompt_has_its_control_tokens_parsed(worker, client):
    worker.say(IM_END)
    client.generate("<|im_start|>a")
    assert worker.sequences[-1].start.tokens == [IM_START, 97]
    assert client.tokenize("<|im_start|>a", parse_control=True) == [IM_START, 97]
