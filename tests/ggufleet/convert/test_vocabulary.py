import json

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split, Whitespace

from ggufleet.convert import convert
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.ggufleet.convert.folders import edit_json, write_weights
from tests.tiny import END_OF_TEXT, IM_END, IM_START, TOKENS
from tests.worker.model.oracles import llama_cpp_logits

TEXT = (
    "I'LL say it's camelCase, 1234567 times:\n\n    x/y = (a+b);\n/ Việt naïve 你好 🦙\tthe end  ."
)
GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}"
    r"\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+"
    r"[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def splitting(pattern, behavior="isolated", invert=False):
    split = Split(Regex(pattern), behavior, invert)
    return Sequence([split, ByteLevel(add_prefix_space=False, use_regex=False)])


def load_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def save_tokenizer(folder, tokenizer, **attributes):
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save(str(folder / "tokenizer.json"))


def converted(folder, target):
    """The tokenizer's keys, without their prefixes."""
    convert(folder, target)
    items = read_model(target).metadata.items()
    return {key.split(".")[-1]: value for key, value in items if key.startswith("tokenizer.")}


def resize(folder, size):
    table = np.ones((size, 64), np.float16)
    write_weights(folder, {"model.embed_tokens.weight": table, "lm_head.weight": table})
    edit_json(folder / "config.json", vocab_size=size, eos_token_id=None)


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "whole_words"),
    [
        ("gpt-2", ByteLevel(add_prefix_space=False), False),
        ("smollm", Sequence([Digits(True), ByteLevel(add_prefix_space=False)]), False),
        ("llama-bpe", splitting(GPT4), True),
        ("dbrx", splitting(GPT4, "removed", invert=True), False),
        ("qwen2", splitting(GPT4.replace("{1,3}", "")), False),
        ("tekken", splitting(TEKKEN), True),
    ],
)
def test_llama_cpp_splits_text_as_the_source_does(folder, target, name, pre_tokenizer, whole_words):
    # Merges learnt from unsplit text cross every boundary, so that a wrong split shows.
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [TEXT[i : i + n] for i in range(len(TEXT)) for n in (2, 3, 4, 8)]
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_end|>"], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(pieces, trainer)
    save_tokenizer(folder, tokenizer, pre_tokenizer=pre_tokenizer)
    resize(folder, tokenizer.get_vocab_size())
    assert converted(folder, target)["pre"] == name
    tokens, _ = llama_cpp_logits(target, TEXT, 256, target.parent)
    assert list(tokens) == tokenizer.encode(TEXT).ids


@pytest.fixture(scope="module")
def llama2(shared):
    """Llama 2's vocabulary, and the merges that transformers makes of its scores."""
    from transformers.tokenization_utils_base import generate_merges

    metadata = read_model(shared / "tokenizer-vectors" / "llama-spm.gguf").metadata
    tokens, scores = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return vocabulary, generate_merges(vocabulary, dict(zip(tokens, scores, strict=True)))


def write_sentencepiece(folder, vocabulary, merges, **attributes):
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    save_tokenizer(folder, tokenizer, post_processor=start, **attributes)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token={"content": "</s>"})
    resize(folder, len(vocabulary))
    return tokenizer


MARK_SPACES = normalizers.Replace(" ", "▁")


@pytest.mark.parametrize(
    "attributes",
    [
        {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])},
        {"pre_tokenizer": Metaspace(prepend_scheme="first", split=False)},
        {"pre_tokenizer": Metaspace(prepend_scheme="never", split=False)},
    ],
    ids=["legacy", "metaspace", "no prefix"],
)
def test_llama_cpp_tokenizes_sentencepiece_as_the_source_does(
    folder, target, shared, llama2, attributes
):
    tokenizer = write_sentencepiece(folder, *llama2, **attributes)
    keys = converted(folder, target)
    assert [keys[f"{name}_token_id"] for name in ("unknown", "bos", "eos")] == [0, 1, 2]
    assert keys["token_type"][:4] == [2, 3, 3, 6]
    samples = (shared / "tokenizer-vectors" / "llama-spm.inp").read_text("utf-8")
    text = TEXT + samples.replace("\n__ggml_vocab_test__\n", "|")
    tokens, _ = llama_cpp_logits(target, text, 1024, target.parent)
    assert list(tokens) == tokenizer.encode(text).ids


def test_merges_that_sentencepiece_would_outdo(folder, target):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: i for i, token in enumerate([*tokens, "a", "b", "c", "ab", "bc", "abc"])}
    merges = [("b", "c"), ("a", "b"), ("ab", "c")]
    write_sentencepiece(folder, vocabulary, merges, normalizer=MARK_SPACES)
    with pytest.raises(ModelError, match=r"lacks the merge \('a', 'bc'\)"):
        convert(folder, target)


def test_added_tokens_and_padding(folder, target):
    tokenizer = load_tokenizer(folder)
    tokenizer.add_tokens(["<think>", "<|unflagged|>"])
    save_tokenizer(folder, tokenizer)
    listed = {str(len(TOKENS) + 2): {"content": "[INST]", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    keys = converted(folder, target)
    assert keys["tokens"][:-6] == [*TOKENS, "<think>", "<|unflagged|>", "[INST]"]
    assert len(set(keys["tokens"])) == len(TOKENS) + 9
    kinds = [TokenType(kind).name for kind in keys["token_type"][IM_END:-5]]
    assert kinds == ["CONTROL", "USER_DEFINED", "CONTROL", "CONTROL", "UNUSED"]


def test_bos_is_added_only_where_the_source_adds_it(folder, target):
    keys = converted(folder, target)
    assert (keys["add_bos_token"], keys.get("bos_token_id")) == (False, None)
    edit_json(folder / "special_tokens_map.json", bos_token="<|im_start|>")
    keys = converted(folder, target)
    assert (keys["add_bos_token"], keys["bos_token_id"]) == (False, IM_START)

    start = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", IM_START)])
    after = processors.Sequence([processors.ByteLevel(), start])
    save_tokenizer(folder, load_tokenizer(folder), post_processor=after)
    assert converted(folder, target)["add_bos_token"] is True
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert converted(folder, target)["add_bos_token"] is False
    edit_json(folder / "special_tokens_map.json", bos_token="<|endoftext|>")
    with pytest.raises(ModelError, match=rf"starts a text with the ids \[{IM_START}\]"):
        convert(folder, target)


def test_every_end_of_turn_is_recorded(folder, target):
    def ends(**generation):
        edit_json(folder / "generation_config.json", **generation)
        keys = converted(folder, target)
        return [keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]

    edit_json(folder / "config.json", eos_token_id=END_OF_TEXT)
    assert ends() == [IM_END, END_OF_TEXT, None]
    assert ends(eos_token_id=[7, IM_END, 8]) == [IM_END, 7, 8]
    with pytest.raises(ModelError, match="4 end-of-turn tokens"):
        ends(eos_token_id=[7, 8, 9])
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    assert ends(eos_token_id=[7, IM_END, 8, 9]) == [7, 8, 9]  # <|im_end|> is known by its spelling


def test_where_the_chat_template_comes_from(folder, target):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert "chat_template" not in converted(folder, target)
    choices = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", chat_template=choices)
    assert converted(folder, target)["chat_template"] == "b"
    assert read_model(target).text("tokenizer.chat_template.tool_use") == "a"
    (folder / "chat_template.jinja").write_bytes("ü\r\n".encode("utf-8-sig"))
    assert converted(folder, target)["chat_template"] == "ü\n"


def test_merges_in_the_older_spelling(folder, target):
    expected = converted(folder, target)
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    older = {"vocab": model["vocab"], "merges": [" ".join(pair) for pair in model["merges"]]}
    edit_json(folder / "tokenizer.json", model=older)
    assert converted(folder, target) == expected


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"pre_tokenizer": Whitespace()}, "Whitespace.* is none of dbrx, gpt-2, llama-bpe"),
        ({"pre_tokenizer": ByteLevel(add_prefix_space=True)}, "add_prefix_space"),
        ({"pre_tokenizer": splitting(GPT4.replace("1,3", "1,2"))}, "its pre-tokenizer"),
        ({"normalizer": normalizers.Lowercase()}, "Lowercase"),
        ({"model": models.WordLevel({"a": 0}, "a")}, "its model is WordLevel"),
        ({"model": models.BPE({"a": 0}, [], end_of_word_suffix="$")}, "end_of_word_suffix"),
        ({"model": models.BPE({"a": 0}, [], byte_fallback=True)}, "no token <0x00>"),
    ],
)
def test_refused_tokenizers(folder, target, attributes, cause):
    save_tokenizer(folder, load_tokenizer(folder), **attributes)
    with pytest.raises(ModelError, match=cause):
        convert(folder, target)


def test_a_token_that_swallows_spaces_is_refused(folder, target):
    tokenizer = load_tokenizer(folder)
    tokenizer.add_special_tokens([AddedToken("<user>", rstrip=True)])
    save_tokenizer(folder, tokenizer)
    with pytest.raises(ModelError, match="cannot record 'rstrip' for '<user>'"):
        convert(folder, target)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config", {"vocab_size": IM_END}, f"has the id {IM_END}, and 'vocab_size' is only"),
        ("generation_config", {"eos_token_id": [1, 9999]}, r"'eos_token_id' is \[1, 9999\]"),
        ("tokenizer_config", {"eos_token": "<absent>"}, "'eos_token' is '<absent>'"),
        ("tokenizer_config", {"chat_template": [{"name": "rag"}]}, "one named 'default'"),
        ("tokenizer_config", {"added_tokens_decoder": {"x": {}}}, "a map from ids to tokens"),
        ("tokenizer_config", {"added_tokens_decoder": {"97": {"content": "b"}}}, "'b' and 'a'"),
    ],
)
def test_refused_settings(folder, target, file, changes, cause):
    edit_json(folder / f"{file}.json", **changes)
    with pytest.raises(ModelError, match=cause):
        convert(folder, target)
