import math

import gguf
import numpy as np
import pytest

from benchmarks import shapes, synthetic
from ggufleet.modelfile import read_model
from tests.driver import read
from tests.kernels import pooling


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(synthetic, "POOL_ROWS", 1024)


@pytest.mark.parametrize(
    ("mix", "types"), [("Q4_K_M", "Q4_K Q6_K Q6_K Q6_K"), ("IQ3_S", "IQ3_S Q4_K IQ3_S Q6_K")]
)
def test_a_file_has_the_mix_of_its_name(tmp_path, mix, types):
    synthetic.write(shapes.Shape("llama", 1, 256, 4, 1, 64, 512, 512), mix, tmp_path / "a.gguf")
    tensors = read_model(tmp_path / "a.gguf").tensors
    assert tensors["blk.0.ffn_up.weight"].shape == (512, 256)
    names = ("blk.0.ffn_up", "blk.0.attn_v", "blk.0.ffn_down", "output")
    assert [tensors[f"{name}.weight"].type.name for name in names] == types.split()
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ3_S", "IQ4_NL", "MXFP4", "Q5_0"])
def test_random_weights_have_the_spread_asked_for(name):
    kind = gguf.GGMLQuantizationType[name]
    weights = gguf.quants.dequantize(
        synthetic.random_pool(kind, 0.02, np.random.default_rng(0)), kind
    )
    assert weights.shape == (1024, 256)
    assert weights.std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_a_shape_has_about_the_weights_that_its_name_says(name):
    billions = int(name.rpartition("-")[2].removesuffix("b"))
    weights = sum(math.prod(each.shape) for each in shapes.tensors(shapes.SHAPES[name], "F16"))
    assert abs(weights / 1e9 - billions) < 1


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_every_shape_loads(name, tmp_path):
    shape = shapes.SHAPES[name]
    sizes = {
        "ffn": min(shape.ffn, 256),
        "experts": min(shape.experts, 8),
        "expert_ffn": min(shape.expert_ffn, 96),
    }
    mix = "MXFP4" if shape.family == "gpt-oss" else "Q4_K_M"
    synthetic.write(
        shape._replace(layers=6, width=256, vocab=512, **sizes), mix, tmp_path / "a.gguf"
    )
    assert len(read(tmp_path / "a.gguf").layers) == 6


@pytest.mark.parametrize(("name", "millions"), [("bert-large", 334), ("qwen3-embedding-0.6b", 596)])
def test_a_pooling_shape_has_the_real_models_weights_and_loads(name, millions, tmp_path):
    shape = shapes.POOLING_SHAPES[name]
    weights = sum(math.prod(each.shape) for each in shapes.tensors(shape, "F16"))
    assert round(weights / 1e6) == millions
    synthetic.write(shape._replace(layers=1, vocab=512, ffn=256), "Q8_0", tmp_path / "a.gguf")
    assert pooling.load(tmp_path / "a.gguf").pooling == shape.pooling
