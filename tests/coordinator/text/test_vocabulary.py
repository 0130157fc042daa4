"""What is read from a file's metadata, and what is refused."""

import pytest
from gguf import TokenType

from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary, sampling_mask
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet_coordinator.text.tokenizer import Tokenizer
from tests import tiny
from tests.coordinator.text.vocabularies import (
    byte_level_file,
    model_file,
    plain,
    spellings,
    tokenizer_of,
)


def test_a_file_is_read_in_full(tiny_model):
    vocabulary = read_vocabulary(read_model(tiny_model))
    assert list(vocabulary.tokens) == tiny.TOKENS
    assert list(vocabulary.merges) == tiny.MERGES
    assert vocabulary.chat_template == tiny.CHATML
    assert (vocabulary.bos_id, vocabulary.eos_id) == (tiny.END_OF_TEXT, tiny.IM_END)
    assert list(vocabulary.end_of_turn_ids) == [tiny.END_OF_TEXT, tiny.IM_END]
    assert not vocabulary.HasField("unknown_id")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "rwkv"}, "'rwkv' is not supported.*'gpt2'.*'llama'"),
        ({"model": "bert"}, "bos_token_id is missing"),
        ({"model": "no_vocab", "tokens": None}, "'no_vocab' is not supported"),
        ({"pre": "invented"}, "'invented' is not supported.*llama-bpe.*qwen2"),
        ({"model": None}, "tokenizer.ggml.model.*missing"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1, 2]}, "tokens .* not a list of str"),
        ({"tokens": [], "token_type": []}, "tokens is empty"),
        ({"token_type": [1, 1]}, "2 entries for 256 tokens"),
        ({"token_type": [9] * 256}, "unknown type 9"),
        ({"bos_token_id": 256}, "bos_token_id is 256, but there are 256 tokens"),
        ({"eot_token_id": -1}, "eot_token_id is -1"),
        ({"add_bos_token": "no"}, "add_bos_token is not true or false"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "llama", "scores": [0.0]}, "1 entries for 256 tokens"),
    ],
)
def test_a_bad_vocabulary_is_refused_as_it_is_read(keys, message):
    with pytest.raises(ModelError, match=message):
        read_vocabulary(byte_level_file(**keys))


def test_a_pre_tokenizer_from_a_newer_worker_is_refused():
    with pytest.raises(ModelError, match="'invented' is not supported"):
        Tokenizer(Vocabulary(kind="gpt2", pre_tokenizer="invented"))


def test_no_pre_tokenizer_is_the_default_with_a_warning(caplog):
    tokenizer = tokenizer_of(byte_level_file(["Ġ !", "1 1", "11 1", "111 1"], pre=None))
    assert "names no pre-tokenizer" in caplog.text
    assert spellings(tokenizer, plain(tokenizer, " !1111")) == ["Ġ", "!", "111", "1"]


def test_every_end_of_turn_is_known_whatever_eos_is_declared(llama_bpe, phi_3):
    assert llama_bpe.end_of_turn_ids == {128001, 128008, 128009}
    assert phi_3.end_of_turn_ids == {32000, 32007}


def test_declared_ends_of_turn_need_no_known_spelling():
    file = byte_level_file(controls=["<a>", "<b>", "<c>"], eos_token_id=256, eot_token_id=258)
    assert tokenizer_of(file).end_of_turn_ids == {256, 258}


@pytest.mark.parametrize(
    ("controls", "user_defined", "ends"),
    [
        (["<eos>", "</s>", "<|file_sep|>", "<pad>"], [], ["<eos>", "</s>", "<|file_sep|>"]),
        (["<|end|>", "<|return|>", "<|call|>", "<|start|>"], [], ["<|return|>", "<|call|>"]),
        (["<|end|>", "<|flush|>", "<|calls|>"], [], ["<|flush|>", "<|calls|>"]),
        (["<|end|>", "<|call|>"], [], ["<|end|>", "<|call|>"]),
        (["<turn|>"], ["<|tool_response>", "</s>", "[EOS]"], ["<turn|>", "<|tool_response>"]),
    ],
    ids=["undeclared", "gpt-oss", "Solar Open", "no channels", "Gemma 4"],
)
def test_ends_of_turn_by_their_spelling(controls, user_defined, ends):
    tokenizer = tokenizer_of(byte_level_file(controls=controls, user_defined=user_defined))
    assert spellings(tokenizer, sorted(tokenizer.end_of_turn_ids)) == ends
    assert set(controls) <= tokenizer.control_ids.keys()


def test_unused_and_suppressed_tokens_may_not_be_sampled():
    file = byte_level_file(token_type=[1] * 255 + [5], suppress_tokens=[7, 3, 7, 256, -1])
    assert (~sampling_mask(read_vocabulary(file))).nonzero()[0].tolist() == [3, 7, 255]
    assert sampling_mask(read_vocabulary(byte_level_file())).all()


@pytest.mark.parametrize(("nfc", "text"), [(True, "\u00e9"), (False, "e\u0301"), (None, "e\u0301")])
def test_text_is_composed_if_the_file_asks(nfc, text):
    tokenizer = tokenizer_of(byte_level_file(pre="qwen35", **{"normalizer.nfc": nfc}))
    assert plain(tokenizer, "e\u0301") == list(text.encode())


def test_gemma_4_gets_a_bos_whatever_its_file_says():
    keys = {"tokens": ["<bos>", "\u2581", "a"], "merges": [], "bos_token_id": 0}
    tokenizer = tokenizer_of(model_file(model="gemma4", add_bos_token=False, **keys))
    assert tokenizer.encode("a a", add_bos=True, parse_control=True) == [0, 2, 1, 2]


def test_turn_markers_of_an_ordinary_type_become_control_tokens():
    tokens = ["<start_of_turn>", "<end_of_turn>", "</s>"]  # the last is an HTML tag to Gemma
    vocabulary = read_vocabulary(byte_level_file(user_defined=tokens))
    assert vocabulary.token_types[256:] == [TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED]
    assert vocabulary.end_of_turn_ids == [257]


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"pre": "llama-bpe", "bos_token_id": 256}, True),
        ({"pre": "tekken", "bos_token_id": 256}, True),
        ({"pre": "llama-bpe", "bos_token_id": 256, "add_bos_token": False}, False),
        ({"pre": "qwen2", "bos_token_id": 256}, False),
        ({"pre": "qwen2", "bos_token_id": 256, "add_bos_token": True}, True),
        ({"pre": "qwen2", "add_bos_token": True}, False),
    ],
)
def test_whether_bos_is_wanted(keys, wanted):
    assert read_vocabulary(byte_level_file(controls=["<s>"], **keys)).add_bos == wanted


def test_an_old_sentencepiece_file_needs_only_tokens_and_scores():
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "\u2581a"]
    tokenizer = tokenizer_of(model_file(model="llama", tokens=tokens, scores=[0.0] * 6))
    assert tokenizer.encode("a??</s>", add_bos=True, parse_control=True) == [1, 5, 0, 2]
    assert tokenizer.end_of_turn_ids == {2}
