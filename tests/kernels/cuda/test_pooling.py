"""Pooling models on a GPU, against the NumPy reference. Compiling and planning need no GPU."""

import re
from contextlib import closing

import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda import compiler
from ggufleet_kernels.cuda.pooling_plan import PoolingPlan
from ggufleet_kernels.cuda.program import H100, RTX_4090
from ggufleet_kernels.devices import open_pooling_backend
from tests.kernels import pooling


@pytest.mark.parametrize("name", pooling.MODELS)
def test_each_model_matches_the_reference_with_the_same_bits_in_any_batch(cuda, tmp_path, name):
    model = pooling.with_a_nan_token(pooling.tiny(tmp_path, name))
    with closing(pooling.start(open_pooling_backend(cuda), model)) as backend:
        pooling.check_against_reference(backend, model, 0.015)
        pooling.check_same_bits_in_any_batch(backend, model)
        pooling.check_nans_stay_in_their_input(backend, model)


@pytest.mark.parametrize("type", [Type.F16, Type.Q8_0], ids=lambda type: type.name)
@pytest.mark.parametrize(("name", "heads"), [("bert", 16), ("qwen3", 16)])
def test_real_widths_and_full_steps(cuda, tmp_path, name, heads, type):
    model = pooling.tiny(tmp_path, name, type, width=1024, heads=heads, ffn=3072, layers=1)
    capacity = Capacity(context=512, batch_tokens=2048, sequences=24)
    with closing(pooling.start(open_pooling_backend(cuda), model, capacity)) as backend:
        pooling.check_against_reference(backend, model, 0.015)
        pooling.check_same_bits_in_any_batch(backend, model, [256, 512, 3, 200, 100, 500, 40, 437])


@pytest.mark.parametrize(("target", "name"), [(H100, "bert-rank"), (RTX_4090, "qwen3")])
def test_every_kernel_compiles_cleanly(tmp_path, target, name):
    plan = PoolingPlan(pooling.tiny(tmp_path, name).forward, pooling.CAPACITY, target)
    own = "embed", "norm", "qkv", "attention", "up", "pool"
    kernels = {launch.label: launch.kernel for launch in plan.launches[512] if launch.label in own}
    sources = {path.stem for path in compiler.SOURCES.glob("packed_*.cu")}
    assert sources < {kernel.name for kernel in kernels.values()}
    for kernel in kernels.values():
        _, text = compiler.compile_kernel(kernel, target.arch, "--ptxas-options=-v", "--no-cache")
        assert not re.search("warning|Performance Loss", text), (kernel, text)
        assert " 0 bytes spill stores" in text, (kernel, text)


def test_a_model_that_does_not_fit_or_has_odd_heads_is_refused(tmp_path):
    plan = PoolingPlan(pooling.tiny(tmp_path, "bert").forward, pooling.CAPACITY, H100)
    needed = sum(plan.memory.values())
    plan.check_fit(2 * needed)
    with pytest.raises(DeviceError, match="lower --context"):
        plan.check_fit(needed)
    with pytest.raises(DeviceError, match=r"heads are 24 wide.*--device cpu"):
        PoolingPlan(pooling.tiny(tmp_path, "nomic", heads=8).forward, pooling.CAPACITY, H100)
