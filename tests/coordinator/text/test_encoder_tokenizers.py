"""WordPiece and Unigram, from the converter's metadata to ids, against Hugging Face's own."""

import json
from pathlib import Path

import pytest
import tokenizers
from gguf import GGUFWriter
from huggingface_hub import hf_hub_download

from ggufleet.convert.settings import Settings
from ggufleet.convert.vocabulary import add_vocabulary
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.coordinator.text.vocabularies import (
    controls_in,
    model_file,
    plain,
    random_texts,
    spellings,
    tokenizer_of,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
XLM_R = "FacebookAI/xlm-roberta-base"
TEXTS = [
    *random_texts(300),
    *["", " ", "  Cr\u00e8me BR\u00dbL\u00c9E \u0130stanbul \ud55c\uad6d\uc5b4 ", "a" * 101],
    *[
        "\uff28\uff45\ufb01 \u2460\u2581x",
        "nul\0 and\ufffd \u200bzero ##ing # ##",
        "\U0001f9ff\U0001f9ff",
    ],
]


def convert(source, folder, size):
    writer = GGUFWriter(folder / "vocabulary.gguf", "bert")
    add_vocabulary(writer, Settings(source.with_name("config.json"), {}), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_model(folder / "vocabulary.gguf")


def load(source):
    theirs = tokenizers.Tokenizer.from_file(str(source))
    theirs.no_padding()
    theirs.no_truncation()
    return theirs


def assert_equal(ours, theirs):
    for text in TEXTS:
        ids = [*ours.encode(text, add_bos=True, parse_control=False), ours.vocabulary.closing_id]
        assert ids == theirs.encode(text).ids, text
    assert controls_in(ours, plain(ours, "[CLS] [SEP] <s></s> <mask>")) == []


@pytest.mark.parametrize("repo", [MINILM, "google-bert/bert-base-cased", XLM_R])
def test_a_converted_tokenizer_gives_the_ids_of_its_source(repo, tmp_path):
    saved = json.loads(Path(hf_hub_download(repo, "tokenizer.json")).read_text("utf-8"))
    if repo == XLM_R:  # Its 250,000 pieces would take seconds.
        del saved["model"]["vocab"][20000:], saved["added_tokens"][-1]
    (source := tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    theirs = load(source)
    assert_equal(tokenizer_of(convert(source, tmp_path, theirs.get_vocab_size() + 5)), theirs)


def test_a_file_with_few_keys_is_read_as_uncased_bert():
    tokens = ["[UNK]", "[CLS]", "[SEP]", "\u2581cafe", "s", "\u2581new york"]
    tokenizer = tokenizer_of(model_file(model="bert", tokens=tokens, token_type=[1] * 5 + [4]))
    ids = tokenizer.encode("CAF\u00c9S New York sx", add_bos=True, parse_control=False)
    assert spellings(tokenizer, ids) == ["[CLS]", "\u2581cafe", "s", "\u2581new york", "[UNK]"]
    assert tokenizer.decode(ids) == "cafes new york"


def test_a_damaged_character_map_is_refused():
    keys = {"tokens": ["<s>", "</s>", "<unk>"], "scores": [0.0] * 3}
    with pytest.raises(ModelError, match="character map is damaged"):
        tokenizer_of(model_file(model="t5", precompiled_charsmap=[8, 0, 0, 0, 1], **keys))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "unlike BERT's"),
        ({"normalizer": None}, "unlike BERT's"),
        ({"post_processor": None}, r"frames a text with the ids \[\]"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused(change, message, tmp_path):
    saved = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_text("utf-8"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved | change))
    with pytest.raises(ModelError, match=message):
        convert(tmp_path / "tokenizer.json", tmp_path, 30522)
