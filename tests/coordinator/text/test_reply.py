"""A reply's text, as a client receives it."""

import random

import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.text.stops import StopMatcher
from tests.coordinator.text.vocabularies import byte_level_file, parsed, plain, tokenizer_of

XE, EN, DY, IM_END, MARKER = range(256, 261)
LLAMA = "\U0001f999"


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of(byte_level_file(["x E", "E N", "D y"], ["<|im_end|>", "<|marker|>"]))


def pieces(reply, ids):
    """What each token releases, and then the flush."""
    return [*map(reply.push, ids), reply.flush()]


def test_a_character_is_sent_once_and_whole(tokenizer):
    assert pieces(ReplyText(tokenizer, []), LLAMA.encode()) == ["", "", "", LLAMA, ""]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_reply_that_ends_inside_a_character_leaves_it_out(tokenizer, length):
    ids = [ord("a"), *LLAMA.encode()[:length]]
    assert "".join(pieces(ReplyText(tokenizer, []), ids)) == tokenizer.decode(ids) == "a"


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_reply_completes_the_character_that_its_prompt_began(tokenizer, length):
    prompt, ids = [ord("a"), *LLAMA.encode()[:length]], LLAMA.encode()[length:]
    assert "".join(pieces(ReplyText(tokenizer, [], prompt), ids)) == LLAMA


def test_any_tokens_stream_as_they_decode_at_once(tokenizer):
    rng = random.Random(0)
    awkward = [0x41, 0x80, 0x9F, 0xA0, 0xBF, 0xC0, 0xC3, 0xE0, 0xED, 0xF0, 0xF4, 0xFF, XE, MARKER]
    for _ in range(5000):
        ids = rng.choices(awkward, k=rng.randrange(8))
        assert "".join(pieces(ReplyText(tokenizer, []), ids)) == tokenizer.decode(ids)
    assert tokenizer.decode([0xFF, 0x41]) == "\ufffdA"


def test_control_tokens_have_no_text(tokenizer):
    assert pieces(ReplyText(tokenizer, []), [XE, MARKER, DY]) == ["xE", "", "Dy", ""]


def test_a_stop_across_tokens_is_never_seen(tokenizer):
    reply = ReplyText(tokenizer, ["END"])
    assert pieces(reply, [XE, ord("N"), DY, XE]) == ["x", "", "", "", ""]
    assert reply.stop == "END"


@pytest.mark.parametrize("ending", [[], [IM_END]])
def test_the_start_of_a_stop_is_sent_when_the_reply_ends(tokenizer, ending):
    reply = ReplyText(tokenizer, ["END"])
    assert pieces(reply, [ord("x"), EN, *ending]) == ["x", "", *[""] * len(ending), "EN"]
    assert reply.stop is None


def test_a_stop_that_spells_a_control_token_stops_on_its_id(tokenizer):
    reply = ReplyText(tokenizer, ["<|marker|>", "END"])
    assert reply.stop_ids == {MARKER}
    assert pieces(reply, [XE, MARKER, DY]) == ["x", "E", "", ""]
    assert reply.stop == "<|marker|>"


def test_a_stop_of_several_bytes(tokenizer):
    reply = ReplyText(tokenizer, [LLAMA])
    assert "".join(pieces(reply, f"a\U0001f998{LLAMA}b".encode())) == "a\U0001f998"
    assert reply.stop == LLAMA


def test_an_empty_stop_is_refused(tokenizer):
    with pytest.raises(RequestError, match="stop string is empty"):
        ReplyText(tokenizer, ["a", ""])


def by_definition(text, stops):
    """The text that may have been sent by now, and the stop that matched."""
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(complete, key=len)
            return text[: end - len(stop)], stop
    safe = min(i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in stops))
    return text[:safe], None


def test_stops_match_their_definition_however_the_text_is_cut():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("aaabbc", k=rng.randint(shortest, longest)))

    for _ in range(3000):
        stops = [word(rng.randint(1, 4), 8) for _ in range(rng.randint(1, 4))]
        matcher, text, sent, stop = StopMatcher(stops), "", "", None
        while stop is None and len(text) < 30:
            text += (piece := word(0, 5))
            safe, stop = matcher.push(piece)
            sent += safe
            assert (sent, stop) == by_definition(text, stops)
            assert stop or sent + matcher.held() == text


def test_a_very_long_stop_that_keeps_almost_matching():
    stop = "a" * 50_000 + "b"
    matcher = StopMatcher([stop])
    assert "".join(matcher.push("a")[0] for _ in range(100_000)) == "a" * 50_000
    assert matcher.push("b") == ("", stop)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("", "big world"), ("<s>", "big world"), ("<s>Hello", " big world"), ("a\n", " big world")],
)
def test_sentencepiece_s_first_space_is_real_only_after_text(llama_spm, prompt, text):
    reply = ReplyText(llama_spm, [], parsed(llama_spm, prompt))
    assert "".join(pieces(reply, plain(llama_spm, "big world"))) == text


def test_sentencepiece_drops_one_space_and_no_more(llama_spm):
    ids = [llama_spm.vocabulary.bos_id, *plain(llama_spm, "   a b")]
    assert "".join(pieces(ReplyText(llama_spm, []), ids)) == "   a b"


def test_byte_level_keeps_a_first_space(tokenizer):
    assert "".join(pieces(ReplyText(tokenizer, []), b" a")) == " a"
