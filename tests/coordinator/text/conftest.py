import pytest

from ggufleet.modelfile import read_model
from tests.coordinator.text.vocabularies import ranked_file, read_ranks, tokenizer_of


@pytest.fixture(scope="package")
def llama_bpe():
    ranks = read_ranks("llama-models", "llama_models/llama3/tokenizer.model")
    controls = [f"<|reserved_special_token_{i}|>" for i in range(256)]
    controls[:2] = "<|begin_of_text|>", "<|end_of_text|>"
    controls[6:10] = "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"
    keys = {"pre": "llama-bpe", "bos_token_id": 128000, "eos_token_id": 128001}
    return tokenizer_of(ranked_file(ranks, controls, **keys))


@pytest.fixture(scope="package")
def qwen2():
    ranks = read_ranks("dashscope", "dashscope/resources/qwen.tiktoken")
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    keys = {"pre": "qwen2", "bos_token_id": 151643, "eos_token_id": 151645}
    return tokenizer_of(ranked_file(ranks, controls, **keys))


@pytest.fixture(scope="package")
def llama_spm(shared):
    return tokenizer_of(read_model(shared / "tokenizer-vectors/llama-spm.gguf"))


@pytest.fixture(scope="package")
def phi_3(shared):
    return tokenizer_of(read_model(shared / "tokenizer-vectors/phi-3.gguf"))


@pytest.fixture(scope="package")
def refact(shared):
    return tokenizer_of(read_model(shared / "tokenizer-vectors/refact.gguf"))
