"""Every pooling family gives the results of its oracles, and files that cannot are refused."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType

from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from ggufleet.modelfile.pooling import pooling_type
from tests.encoders import FAMILIES, TinyEncoder
from tests.families import write_variant
from tests.kernels import pooling
from tests.tiny import END_OF_TEXT
from tests.worker.model.oracles import run_llama_cpp, transformers_encoder

CASES = [(family, how) for family in FAMILIES for how in ("mean", "rank")]
CASES += [("bert", "cls"), ("qwen3", "last")]


def transformers_result(tiny, model, tokens, first_segment_length):
    inputs = {"input_ids": torch.tensor(tokens[None])}
    if tiny.family in ("bert", "nomic-bert"):
        inputs["token_type_ids"] = (torch.arange(len(tokens))[None] >= first_segment_length).long()
    with torch.no_grad():
        rows = model(**inputs).last_hidden_state[0].numpy()
    if tiny.pooling != "rank":
        return {"mean": rows.mean(0), "cls": rows[0], "last": rows[-1]}[tiny.pooling]
    weights = tiny.weights
    if tiny.family == "qwen3":
        yes, no = torch.tensor(weights["classifier.weight"] @ rows[-1]).log_softmax(0)
        return [yes - no]
    pooled = np.tanh(weights["pooler.dense.weight"] @ rows[0] + weights["pooler.dense.bias"])
    return weights["classifier.weight"] @ pooled + weights["classifier.bias"]


@pytest.mark.parametrize(("family", "how"), CASES)
def test_results_equal_those_of_transformers(tmp_path, family, how):
    shape = {"heads": 4, "kv_heads": 2, "head_size": 128} if family == "qwen3" else {}
    tiny = TinyEncoder(family, how, **shape)
    model = pooling.load(tiny.write(tmp_path / "model.gguf", Type.F32))
    # XLM-R gives token 1, its padding, no position.
    inputs = [(np.maximum(t, 2), first) for t, first in pooling.random_inputs(model, [70, 1, 9])]
    theirs = transformers_encoder(tiny)
    expected = [transformers_result(tiny, theirs, *each) for each in inputs]
    np.testing.assert_allclose(pooling.reference(model, inputs), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "how"), [("bert", "cls"), ("nomic-bert", "mean"), ("qwen3", "last")]
)
def test_vectors_equal_those_of_llama_cpp_from_the_same_file(tmp_path, family, how):
    path = TinyEncoder(family, how).write(tmp_path / "model.gguf", Type.F32)
    given = "--model", path, "--prompt", "the quick brown fox, 42 times"
    tokens = json.loads(run_llama_cpp("llama-tokenize", *given, "--ids"))
    tokens += [END_OF_TEXT] * (family == "qwen3")  # which only llama-embedding appends
    options = "--embd-normalize", -1, "--embd-output-format", "array", "--threads", 1
    # On a busy machine the program may exit, with status 0, before it has printed its answer.
    outputs = (run_llama_cpp("llama-embedding", *given, *options) for _ in range(10))
    theirs = json.loads(next(each for each in outputs if each.rstrip().endswith("]]")))
    ours = pooling.reference(pooling.load(path), [(tokens, len(tokens))])
    np.testing.assert_allclose(ours, theirs, atol=0.01)  # Its GELU is the tanh form, in fp16.


def test_a_reranker_from_llama_quantize_loads(tmp_path):
    """It writes XLM-R's one segment and a rank head's one row as vectors."""
    path = TinyEncoder("xlm-roberta", "rank").write(tmp_path / "model.gguf", Type.F32)
    run_llama_cpp("llama-quantize", path, tmp_path / "quantized.gguf", "Q8_0", 1)
    exact, quantized = map(pooling.load, (path, tmp_path / "quantized.gguf"))
    inputs = pooling.random_inputs(exact, [30, 5])
    np.testing.assert_allclose(
        *(pooling.reference(m, inputs) for m in (quantized, exact)), atol=0.1
    )


def test_a_qwen3_with_no_pooling_generates(tmp_path):
    assert pooling_type(read_model(write_variant(tmp_path / "chat.gguf", "qwen3"))) is None
    path = write_variant(tmp_path / "embedder.gguf", "qwen3", keys={"pooling_type": 3})
    assert pooling_type(read_model(path)) == PoolingType.LAST
    assert pooling.load(path).result_width == read_model(path).integer("qwen3.embedding_length")


def test_the_context_is_at_most_8192_unless_more_is_asked_for(tmp_path):
    path = TinyEncoder("qwen3", "last", context=32768).write(tmp_path / "model.gguf")
    assert [pooling.load(path, context).context for context in (None, 20000)] == [8192, 20000]
    with pytest.raises(ModelError, match="from 1 to the 32768"):
        pooling.load(path, 40000)


@pytest.mark.parametrize(
    ("how", "keys", "tensors", "message"),
    [
        ("mean", {"pooling_type": None}, {}, "pooling_type is missing"),
        ("mean", {"pooling_type": 9}, {}, "pooling_type is 9"),
        ("mean", {"pooling_type": 4}, {}, "no tensor cls.output.weight"),
        ("mean", {"attention.max_alibi_bias": 8.0}, {}, "ALiBi"),
        ("mean", {"block_count": 10**7}, {}, "blk.2.attn_output.weight is missing"),
        ("mean", {"context_length": 600}, {}, "position_embd.weight has shape"),
        ("mean", {}, {"dense_2.weight": np.ones((4, 64))}, "no use for tensor 'dense_2"),
        ("mean", {}, {"blk.1.ffn_down.bias": None}, "blk.1.ffn_down.bias is missing"),
        ("rank", {}, {"cls.output.weight": np.ones((3, 64))}, "classifier with 3 labels"),
        ("rank", {}, {"cls.weight": None, "cls.bias": None}, "lacks its pooler.*hf:"),
    ],
)
def test_a_file_that_would_not_run_as_trained_is_refused(tmp_path, how, keys, tensors, message):
    path = TinyEncoder("bert", how).write(tmp_path / "model.gguf", keys=keys, tensors=tensors)
    with pytest.raises(ModelError, match=message):
        pooling.load(path)
