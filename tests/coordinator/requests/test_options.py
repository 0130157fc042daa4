"""Sampling options, choices and log-probabilities, on a real worker."""

import math
from collections import Counter

import pytest

from ggufleet import RequestError
from ggufleet.step import PAGE_TOKENS
from tests.coordinator.thinker import VOCABULARY
from tests.tiny import IM_END

FREE = {"ignore_eos": True, "seed": 7}
EVERY_TOKEN = range(len(VOCABULARY["tokens"]))


def test_min_p_keeps_only_tokens_near_the_likeliest(thinker):
    def least_ratio(**options):
        tokens = thinker.generate("x", max_tokens=60, top_logprobs=1, **FREE, **options).tokens
        return min(math.exp(each.logprob - each.alternatives[0].logprob) for each in tokens)

    assert least_ratio() < 0.3 <= least_ratio(min_p=0.3) < 1


@pytest.mark.parametrize(
    ("penalty", "value"),
    [("repetition_penalty", 3), ("frequency_penalty", 2), ("presence_penalty", 2)],
)
def test_penalties_make_repeats_rarer(thinker, penalty, value):
    def distinct(**options):
        return len(set(thinker.generate("x", temperature=0, max_tokens=80, **options).token_ids))

    assert distinct(**{penalty: value}, **FREE) > distinct(**FREE)


def test_a_bias_moves_the_choice_but_not_the_log_probabilities(thinker):
    options = {"temperature": 0, "max_tokens": 1, "top_logprobs": 2, **FREE}
    [plain] = thinker.generate("x", **options).tokens
    [biased] = thinker.generate("x", logit_bias={plain.id: -math.inf}, **options).tokens
    assert (biased.id, biased.logprob) == (plain.alternatives[1].id, plain.alternatives[1].logprob)
    assert biased.alternatives == plain.alternatives
    with pytest.raises(RequestError, match="no token"):
        thinker.generate("x", logit_bias=dict.fromkeys(EVERY_TOKEN, -math.inf), n=3)


def test_a_stop_id_ends_the_reply_and_adds_no_text(thinker):
    letters = {"logit_bias": dict.fromkeys(b"abcdefgh", 100), "max_tokens": 40, **FREE}
    whole = thinker.generate("x", **letters)
    stop = whole.token_ids[-1]
    reply = thinker.generate("x", stop_ids=[stop], **letters)
    assert reply.text == whole.text.partition(chr(stop))[0]
    assert (reply.finish.reason, reply.finish.stop_id, reply.token_ids[-1]) == ("stop", stop, stop)


def test_choices_differ_share_the_prompt_and_do_not_depend_on_n(thinker):
    prompt, options = [9] * (3 * PAGE_TOKENS + 1), {"max_tokens": 12, **FREE}

    def choices(reply):
        return [reply, *reply.other_choices]

    four = choices(thinker.generate(prompt, n=4, **options))
    assert [each.finish.cached_tokens for each in four] == [0] + [3 * PAGE_TOKENS] * 3
    assert [each.choice for each in four] == [0, 1, 2, 3]
    tokens = [tuple(each.token_ids) for each in four]
    assert len(set(tokens)) == 4
    for n in (1, 3):
        streamed = choices(thinker.stream_generate(prompt, n=n, **options).result())
        assert [tuple(each.token_ids) for each in streamed] == tokens[:n]


def test_choices_are_drawn_with_the_reported_probabilities(thinker):
    reply = thinker.generate("x", n=128, max_tokens=1, top_k=2, top_logprobs=2, **FREE)
    first, second = reply.tokens[0].alternatives
    counts = Counter(each.token_ids[0] for each in [reply, *reply.other_choices])
    share = 1 / (1 + math.exp(second.logprob - first.logprob))
    assert counts.keys() == {first.id, second.id}
    assert abs(counts[first.id] - 128 * share) < 4 * math.sqrt(128 * share * (1 - share))


def test_leaving_frees_every_choice(thinker, thinker_pair):
    before = thinker_pair[1].metric("request_success_total", finished_reason="length")
    next(iter(thinker.stream_generate([8] * 100, n=40, **FREE)))
    reply = thinker.generate([7] * 900, n=3, time_limit_seconds=1e-6)
    assert {each.finish.reason for each in [reply, *reply.other_choices]} == {"deadline"}
    assert thinker_pair[1].metric("request_success_total", finished_reason="length") == before


def test_tokens_come_with_their_text_their_bytes_and_20_top_logprobs(thinker):
    reply = thinker.stream_generate("x", regex="é", top_logprobs=20, logprobs=True).result()
    assert [(each.text, each.utf8) for each in reply.tokens] == [("�", b"\xc3"), ("�", b"\xa9")]
    assert [each.logprob for each in reply.tokens] == reply.logprobs
    ranked = [each.logprob for each in reply.tokens[0].alternatives]
    assert (len(ranked), ranked) == (20, sorted(ranked, reverse=True))
    [end] = thinker.generate("x", logit_bias={IM_END: 100}, top_logprobs=0).tokens
    assert (end.text, end.alternatives) == ("<|im_end|>", [])


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_scoring_a_text_gives_what_generating_it_gave(thinker, max_tokens):
    made = thinker.generate([5], max_tokens=50, top_logprobs=3, **FREE)
    ids = [5, *made.token_ids]
    reply = thinker.generate(ids, prompt_logprobs=3, max_tokens=max_tokens, n=2, **FREE)
    assert (reply.prompt[0].id, reply.prompt[0].logprob) == (5, None)
    assert reply.prompt[1:] == made.tokens
    assert (len(reply.token_ids), reply.finish.limit) == (max_tokens, "max_tokens")
    assert reply.other_choices[0].prompt == []


@pytest.mark.parametrize("length", [1, 1024])
def test_the_shortest_and_the_longest_prompt_can_be_scored(thinker, length):
    reply = thinker.stream_generate([5] * length, prompt_logprobs=0, max_tokens=0).result()
    assert [each.logprob is None for each in reply.prompt] == [True] + [False] * (length - 1)
