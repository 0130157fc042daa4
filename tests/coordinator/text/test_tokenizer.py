"""The tokenizer's own rules."""

import sys
import threading

import pytest

from ggufleet.errors import RequestError
from tests.coordinator.text.vocabularies import (
    BYTES,
    byte_level_file,
    model_file,
    parsed,
    plain,
    spellings,
    tokenizer_of,
)

DIGIT_MERGES = [f"{'7' * length} 7" for length in range(8, 0, -1)]


@pytest.mark.parametrize(
    ("pre", "group"),
    [
        *[(pre, 3) for pre in ("llama-bpe", "llama3", "dbrx", "gpt-4o", "default")],
        *[(pre, 1) for pre in ("qwen2", "deepseek-r1-qwen", "tekken", "smollm", "refact")],
        ("gpt-2", 9),
    ],
)
def test_digits_are_grouped_as_the_pre_tokenizer_says(pre, group):
    tokenizer = tokenizer_of(byte_level_file(DIGIT_MERGES, pre=pre))
    for length in range(1, 10):
        groups = ["7" * min(group, length - start) for start in range(0, length, group)]
        assert spellings(tokenizer, plain(tokenizer, "7" * length)) == groups


@pytest.mark.parametrize(
    ("pre", "ids"), [("llama-bpe", [256]), ("tekken", [256]), ("dbrx", [97, 98, 99])]
)
def test_some_pre_tokenizers_look_a_whole_word_up(pre, ids):
    tokenizer = tokenizer_of(byte_level_file(pre=pre, tokens=[*BYTES, "abc"], token_type=None))
    assert plain(tokenizer, "abc") == ids


def test_a_word_that_no_merges_reach_is_one_id_in_llama_3(llama_bpe):
    assert plain(llama_bpe, " Vi\u1ec7t") == [101798]


def test_a_user_defined_token_is_one_id_and_is_shown():
    tokenizer = tokenizer_of(byte_level_file(controls=["<c>"], user_defined=["<think>", "\u00e9 "]))
    text, ids = "a<think>\u00e9 b", [97, 257, 258, 98]
    assert plain(tokenizer, text) == parsed(tokenizer, text) == ids
    assert tokenizer.decode(ids) == text


def test_control_tokens_are_parsed_only_on_request_and_the_longest_wins():
    tokenizer = tokenizer_of(byte_level_file(controls=["<a>", "<a>>", "<ab>", "[.*]"]))
    text = "<a<a><a>><ab>[.*][x]"
    assert parsed(tokenizer, text) == [*b"<a", 256, 257, 258, 259, *b"[x]"]
    assert plain(tokenizer, text) == list(text.encode())


def test_neither_a_merge_nor_a_whole_word_yields_a_control_token():
    file = byte_level_file(["e n", "en d"], pre="llama-bpe", eos_token_id=257)
    tokenizer = tokenizer_of(file)
    assert plain(tokenizer, "end") == [256, ord("d")]
    assert parsed(tokenizer, "end") == [257]


def test_merges_of_missing_tokens_are_passed_over():
    merges = ["\u00e9\u00e9\u00e9\u00e9 \u00e9", "a b", "nonsense", "", "b c"]
    file = model_file(model="gpt2", pre="qwen2", tokens=[*BYTES, "bc"], merges=merges)
    assert plain(tokenizer_of(file), "abc") == [ord("a"), 256]


def test_thousands_of_control_tokens_in_a_text():
    tokenizer = tokenizer_of(byte_level_file(controls=[f"<unused{i}>" for i in range(3000)]))
    text = "".join(f"<unused{i}>{i % 10}" for i in range(3000))
    assert parsed(tokenizer, text) == [j for i in range(3000) for j in (256 + i, 48 + i % 10)]


def test_bos_comes_once_and_only_where_the_model_wants_it(llama_bpe, qwen2):
    hello = plain(llama_bpe, "Hello")
    for text in ("Hello", "<|begin_of_text|>Hello"):
        assert llama_bpe.encode(text, add_bos=True, parse_control=True) == [128000, *hello]
    assert llama_bpe.encode("", add_bos=True, parse_control=True) == [128000]
    assert qwen2.encode("Hello", add_bos=True, parse_control=True) == plain(qwen2, "Hello")


def test_sentencepiece_without_a_space_prefix():
    tokens = ["\u2581", "a", "\u2581a", "  ", "<0x0A>"]
    keys = {"scores": [0.0] * 5, "token_type": [1, 1, 1, 4, 6], "add_space_prefix": False}
    tokenizer = tokenizer_of(model_file(model="llama", tokens=tokens, **keys))
    assert plain(tokenizer, "a a  a\n") == [1, 2, 3, 1, 4]
    assert tokenizer.decode([2, 3, 1, 4]) == " a  a\n"


def test_bad_input_is_the_request_s_fault():
    tokenizer = tokenizer_of(byte_level_file())
    with pytest.raises(RequestError, match="not valid Unicode at character 1"):
        plain(tokenizer, "a\ud800")
    for token in (-1, 256):
        with pytest.raises(RequestError, match=f"token id {token} "):
            tokenizer.decode([token])


def test_other_threads_run_while_a_long_text_is_encoded():
    tokenizer = tokenizer_of(byte_level_file())
    encoded = []
    thread = threading.Thread(target=lambda: encoded.extend(plain(tokenizer, "word " * 100_000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so this thread resumes only if the other lets go of the GIL
    try:
        thread.start()
        resumed_early = not encoded
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert resumed_early
    assert len(encoded) == 500_000
