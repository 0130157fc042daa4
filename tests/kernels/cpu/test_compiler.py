"""What the compiler makes for each processor, and its cache."""

import re
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from llvmlite import binding as llvm

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.code_cache import cached
from ggufleet_kernels.cpu.native import maths
from ggufleet_kernels.cpu.native.compiler import assembly
from ggufleet_kernels.cpu.native.instructions import INSTRUCTION_SETS, choose_instruction_set
from ggufleet_kernels.cpu.native.ir import F32, I16
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Call, Job, Program
from ggufleet_kernels.cpu.recorder import Recorder
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.inventory import Inventory
from tests.kernels.cpu.models import MODELS
from tests.kernels.cuda.layers import Layer, Shape

# For each set, patterns of the instructions that multiply int8 and floats.
VECTOR_INSTRUCTIONS = {
    ("x86_64", "avx512-vnni"): (r"vpdpbusd.*zmm", r"vfmadd\d+ps.*zmm"),
    ("x86_64", "avx512"): (r"vpmaddubsw.*zmm", r"vfmadd\d+ps.*zmm"),
    ("x86_64", "avx2"): (r"vpmaddubsw.*ymm", r"vfmadd\d+ps.*ymm"),
    ("x86_64", "portable"): (r"\bpmullw", r"\bmulps"),
    ("aarch64", "neon-dotprod"): (r"sdot.*16b", r"fmla.*4s"),
    ("aarch64", "portable"): (r"mla.*8h", r"fmla.*4s"),
}

START = """
import sys
from pathlib import Path
from ggufleet_kernels.cpu.backend import CpuBackend
from tests.driver import drive, read
with drive(CpuBackend(), read(Path(sys.argv[1]))) as driver:
    print(driver.logits([[1, 2, 3]])[0].tobytes().hex())
"""


def kernels_of(model):
    inventory, storage = Inventory(), Storage()
    model.forward(inventory)
    storage.reserve_weights(inventory.tables + inventory.matrices)
    shape = CacheShape(inventory.attentions, 1, Capacity(16, 1, 1))
    recorder = Recorder(storage, shape, shape.least())
    model.forward(recorder)
    phases = recorder.layers.phases + recorder.head.phases
    return [job.call.kernel for phase in phases for job in phase]


@pytest.mark.parametrize("target", INSTRUCTION_SETS, ids=lambda t: f"{t.architecture}-{t.name}")
def test_a_layer_compiles_to_vector_code_that_calls_no_library(target):
    layer = Layer(Shape(64, 64, 2, 1, 32, (Type.Q8_0, Type.F16, Type.IQ4_NL, Type.Q5_0)))
    int8_dot, float_multiply = VECTOR_INSTRUCTIONS[target.architecture, target.name]
    # Of the other models' kernels, it takes one instance of each function that the layer lacks.
    others = [MODELS[name]() for name in ("hybrid", "parallel")]
    kernels = set(kernels_of(layer))
    known = {kernel.function for kernel in kernels}
    more = {kernel.function: kernel for model in others for kernel in kernels_of(model)}
    for kernel in kernels | {more[function] for function in more.keys() - known}:
        text, name = assembly(kernel, target), kernel.function.__name__
        assert not re.search(r"^\s+(callq?|blr?)\s", text, re.MULTILINE), name
        if name in ("matmul", "expert_matmul", "attend", "delta_net"):
            assert re.search(float_multiply, text), kernel
        if name == "matmul" and kernel.constants[0] != Type.F16:
            assert re.search(int8_dot, text), kernel


@pytest.mark.skipif("x86_64" not in llvm.get_process_triple(), reason="it reads x86's assembly")
def test_only_zen_4_prefetches_each_line_three_times(monkeypatch):
    def prefetches(processor):
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: processor)
        return re.findall(r"prefetcht\d", assembly(matmul, choose_instruction_set(None)))

    kernels = kernels_of(Layer(Shape(64, 64, 2, 1, 32)))
    matmul = next(kernel for kernel in kernels if kernel.function.__name__ == "matmul")
    once = prefetches("sapphirerapids")
    assert set(once) == {"prefetcht0"}
    assert prefetches("znver4") == ["prefetcht1"] * 3 * len(once)


def elementwise(task, function, source, *, x, out):
    out.store(function(task.instructions, x.load(source * 16, task.row)), task.row)


def apply(function, source, x, dtype, instructions):
    out = np.empty(len(x), dtype)
    job = Job(Call(elementwise, function, source, x=x, out=out), tile=16)
    with closing(Pool(1, instructions)) as pool:
        pool.run(Program([[job]], instructions), len(x))
    return out


@np.errstate(all="ignore")
def test_fp16_converts_as_in_numpy(instructions, own_cache):
    fp16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    floats = apply(type(instructions).from_fp16, I16, fp16, np.float32, instructions)
    np.testing.assert_array_equal(floats, fp16.astype(np.float32))
    # Each fp16, the ties between them, and the floats on both sides of those.
    near = (floats.view(np.int32)[:, None] + np.int32([0, 0xFFF, 0x1000, 0x1001])).view(np.float32)
    tiny, huge = np.arange(4096) * 2.0**-26, np.geomspace(1e4, 1e38, 64)
    x = np.concatenate([near.ravel(), tiny, huge], dtype=np.float32)
    expected = x.astype(np.float16)
    found = apply(type(instructions).to_fp16, F32, x, np.float16, instructions)
    np.testing.assert_array_equal(found, expected)


def exp(instructions, x):
    return maths.exp(x)


def test_exp_is_accurate_and_safe_at_both_ends(instructions, own_cache):
    x = np.linspace(-64, 88, 4096, dtype=np.float32)
    found = apply(exp, F32, x, np.float32, instructions)
    np.testing.assert_allclose(found, np.exp(x.astype(np.float64)), rtol=2e-7)
    ends = np.float32([-np.inf, -1e30, -65, 0, np.nan, 89, 1e30, np.inf] * 2)
    expected = [0, 0, 0, 1, np.nan, *[found[-1]] * 3] * 2
    np.testing.assert_array_equal(apply(exp, F32, ends, np.float32, instructions), expected)


def softplus(instructions, x):
    return maths.softplus(x)


def tanh(instructions, x):
    return maths.tanh(x)


def test_softplus_and_tanh_are_accurate(own_cache):
    instructions = choose_instruction_set(None)
    x = np.append(np.linspace(-60, 60, 4080), np.geomspace(100, 1e38, 16)).astype(np.float32)
    found = apply(softplus, F32, x, np.float32, instructions)
    np.testing.assert_allclose(found, np.logaddexp(x.astype(np.float64), 0), rtol=4e-7)
    found = apply(tanh, F32, x / 8, np.float32, instructions)
    np.testing.assert_allclose(found, np.tanh(x.astype(np.float64) / 8), rtol=0, atol=2e-7)


def test_the_variable_chooses_an_instruction_set_that_is_there(monkeypatch):
    monkeypatch.setenv("GGUFLEET_INSTRUCTIONS", "portable")
    assert choose_instruction_set(None).name == "portable"
    monkeypatch.setenv("GGUFLEET_INSTRUCTIONS", "mmx")
    with pytest.raises(DeviceError, match=r"cannot run 'mmx'.* to one of .*portable"):
        choose_instruction_set(None)


def test_processes_fill_a_cold_cache_together_and_the_next_compiles_nothing(tiny_model, own_cache):
    def start():
        command = [sys.executable, "-c", START, tiny_model]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def entries():
        return {path: path.stat().st_ino for path in own_cache.iterdir()}

    (cold,) = {process.communicate()[0] for process in [start(), start(), start()]}
    filled = entries()
    assert cold
    assert {path.suffix for path in filled} == {".bin"}
    assert start().communicate()[0] == cold
    assert entries() == filled


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_built_again(own_cache, damage):
    cached("name", "key", lambda: b"first")
    assert cached("name", "key", lambda: b"second") == b"first"
    (entry,) = own_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("name", "key", lambda: b"third") == b"third"
    assert cached("name", "another key", lambda: b"fourth") == b"fourth"


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GGUFLEET_KERNEL_CACHE", str(tmp_path / "file" / "folder"))
    assert [cached("name", key, lambda: b"code") for key in "ab"] == [b"code"] * 2
    assert caplog.text.count("set GGUFLEET_KERNEL_CACHE") == 1
