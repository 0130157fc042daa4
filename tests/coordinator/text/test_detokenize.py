"""Ids turn back into the text that they came from, also where the tokenizer adds a space."""

import pytest

from ggufleet_coordinator.text.detokenize import detokenize


@pytest.fixture(params=["qwen2", "llama_spm"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("text", ["", "Hello", "  two spaces", "{0}a fox 🦊{0} and more{0}"])
def test_text_comes_back(tokenizer, text):
    text = text.format(tokenizer.vocabulary.tokens[tokenizer.vocabulary.eos_id])
    ids = tokenizer.encode(text, add_bos=False, parse_control=True)
    assert detokenize(tokenizer, ids, spell_control=True) == text


@pytest.mark.parametrize("text", ["Hello", " Hello", "🦊"])
def test_a_continuation_spells_exactly_its_text(tokenizer, text):
    ids = tokenizer.encode_continuation(text)
    assert b"".join(tokenizer.token_bytes[token] for token in ids).decode() == text
