"""Real vocabularies, against ids that other implementations give."""

import itertools
import json
import shutil
import subprocess

import gguf
import pytest

from benchmarks import synthetic
from ggufleet.modelfile import read_model
from ggufleet.modelfile.pre_tokenizers import PRE_TOKENIZERS
from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.text.template import ChatTemplate
from tests.coordinator.text.vocabularies import (
    BYTES,
    controls_in,
    parsed,
    plain,
    random_texts,
    tokenizer_of,
)
from tests.tiny import write_tiny_model

NAMES = ["llama-bpe", "llama-spm", "phi-3", "qwen2", "refact"]


def streamed(tokenizer, ids):
    reply = ReplyText(tokenizer, [])
    return "".join(map(reply.push, ids)) + reply.flush()


def llama_cpp_ids(path, text):
    program = shutil.which("llama-tokenize") or pytest.skip("llama-tokenize is not on PATH")
    command = [program, "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", NAMES)
def test_the_listed_ids_and_back(name, shared, request):
    tokenizer = request.getfixturevalue(name.replace("-", "_"))
    check_vectors(tokenizer, shared / "tokenizer-vectors", name)


@pytest.mark.parametrize("name", ["deepseek-coder", "deepseek-llm", "gemma-4", "qwen35"])
def test_the_listed_ids_of_llama_cpp_s_vocabulary_files(name, shared):
    path = shared / f"llama-cpp-vocabularies/ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"{path} is absent: copy it and its vectors from llama.cpp's models folder")
    check_vectors(tokenizer_of(read_model(path)), path.parent, path.name)


def check_vectors(tokenizer, folder, name):
    separator = "\n__ggml_vocab_test__\n"
    texts = (folder / f"{name}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = (folder / f"{name}.out").read_text().splitlines()
    assert len(texts) >= 46
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert plain(tokenizer, text) == ids
        assert streamed(tokenizer, ids) == tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "refact"])
def test_control_tokens_among_text_as_in_llama_cpp(name, shared, request):
    tokenizer = request.getfixturevalue(name.replace("-", "_"))
    markers = ["<s>", "</s>", "<|user|>", "<|end|>", "<|endoftext|>", "<fim_prefix>", "<unk>"]
    # After Phi-3's markers llama.cpp drops ASCII spaces only, and the maker's tokenizer all.
    texts = [text for text in random_texts(500) if not {"\u00a0", "\u3000"} & set(text)]
    text = "".join(text + markers[i % len(markers)] for i, text in enumerate(texts))
    path = shared / f"tokenizer-vectors/{name}.gguf"
    assert parsed(tokenizer, text) == llama_cpp_ids(path, text)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_pre_tokenizer_cuts_as_in_llama_cpp(pre, tmp_path):
    # llama.cpp only approximates letter case, outside ASCII, in these two patterns.
    texts = random_texts(400)
    if pre in ("tekken", "gpt-4o"):
        texts = [text.encode("ascii", "ignore").decode() for text in texts]
    text = "".join(texts)
    if pre in ("deepseek-llm", "deepseek-coder"):
        # Their ranges of characters include this space, which llama.cpp replaces before it matches.
        text = text.replace("\u3000", "")
    # Every pair of neighbours merges, so a cut in the wrong place shows.
    spelled = [BYTES[byte] for byte in text.encode()]
    merges = sorted(set(map(" ".join, itertools.pairwise(spelled))))
    tokens = BYTES + [merge.replace(" ", "") for merge in merges] + ["<|endoftext|>"]
    keys = {"pre": pre, "tokens": tokens, "token_type": None, "merges": merges}
    keys |= {"bos_token_id": len(tokens) - 1, "eos_token_id": len(tokens) - 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_tiny_model(tmp_path / "model.gguf", metadata=metadata)
    assert plain(tokenizer_of(read_model(path)), text) == llama_cpp_ids(path, text)


def test_gemma_4_merges_characters_as_in_llama_cpp(tmp_path):
    text = "".join(random_texts(400))
    # The rarer characters are left to the byte tokens, and no merge makes the run of newlines.
    spelled = [c.replace(" ", "\u2581") if c < "\u0500" else None for c in text]
    pairs = {pair for pair in itertools.pairwise(spelled) if all(pair)}
    merges = sorted(map(" ".join, pairs))
    normal = sorted({*filter(None, spelled), *map("".join, pairs), "\n\n\n"})
    tokens = ["<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal]
    keys = {"model": "gemma4", "pre": None, "tokens": tokens, "merges": merges}
    keys |= {"token_type": [3, 3] + [6] * 256 + [1] * len(normal)}
    keys |= {"bos_token_id": 0, "eos_token_id": 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_tiny_model(tmp_path / "model.gguf", metadata=metadata)
    tokenizer = tokenizer_of(read_model(path))
    ids = plain(tokenizer, text)
    assert tokens.index("\n\n\n") in ids
    assert ids == llama_cpp_ids(path, text)
    assert streamed(tokenizer, ids) == text


def test_smollm2_as_in_transformers(smollm2, smollm2_source):
    # AutoTokenizer would pick GPT-2's class, which drops the digit rule of tokenizer.json.
    transformers = pytest.importorskip("transformers")
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(smollm2_source)
    tokenizer = tokenizer_of(read_model(smollm2))
    template = ChatTemplate(tokenizer)
    texts = random_texts(600)
    for text in texts:
        text += "<|im_end|>" + text
        ids = tokenizer.encode(text, add_bos=True, parse_control=True)
        assert ids == oracle.encode(text)
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)
    for i in range(0, len(texts), 4):
        roles = ["system", "user", "assistant", "user"][i // 4 % 4 :]
        chat = [{"role": role, "content": texts[i + j]} for j, role in enumerate(roles)]
        expected = oracle.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert template.encode(chat) == expected


def test_the_vocabulary_of_the_benchmark_models(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "synthetic.gguf", "llama")
    synthetic.add_tokenizer(writer, 128256)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = tokenizer_of(read_model(tmp_path / "synthetic.gguf"))
    ids = ChatTemplate(tokenizer).encode([{"role": "user", "content": "hello \u00e9"}])
    assert tokenizer.size == 128256
    assert controls_in(tokenizer, ids) == ["<|begin_of_text|>", "<|eot_id|>"]
    assert streamed(tokenizer, ids) == "user: hello \u00e9assistant:"
