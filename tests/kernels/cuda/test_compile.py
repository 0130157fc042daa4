"""Every kernel compiles for every supported kind of GPU. This needs NVRTC, but no GPU."""

import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggufleet.errors import DeviceError
from ggufleet.modelfile import read_model
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda import compiler
from ggufleet_kernels.cuda.layout import TYPES
from ggufleet_kernels.cuda.plan import Plan, Size
from ggufleet_kernels.cuda.program import A100, H100, PROBE, RTX_4090, Kernel, Target
from ggufleet_kernels.split.parts import Outline
from ggufleet_worker.model import load_mtp
from tests.driver import read
from tests.families import write_variant
from tests.kernels.cuda.blocks import DELTA_SHAPES, MIXTURE_SHAPES, DeltaModel, MixtureModel
from tests.kernels.cuda.layers import SHAPES, Layer
from tests.kernels.cuda.wgmma_hazards import disassemble, find_hazards, find_nvdisasm

TARGETS = [
    A100,
    RTX_4090,
    H100,
    Target("sm_120", 170, 99 * 1024, 100 * 1024, hopper=False),
]
# Between them: every source file, epilogue, weight type, tile width and way to share out a tile.
CASES = {
    "odd": [Size(8, True)],
    "smollm2": [Size(16, True)],
    "window": [Size(32, False)],
    "mxfp4": [],
    "grids": [Size(8, True)],
    "q8_0-cache-qwen": [Size(8, True)],
    "qwen35": [Size(8, True)],
    "8b-Q4_K_M": [Size(128, True), Size(2048, False)],
}
# Of these models, only the kernels that the layers above lack.
OTHER_CASES = {
    (DeltaModel, DELTA_SHAPES["35b"]): Size(256, False),
    (MixtureModel, MIXTURE_SHAPES["odd"]): Size(128, False),
    (MixtureModel, MIXTURE_SHAPES["gemma"]): Size(8, True),
}
EPILOGUES = "delta inputs", "embed_layers", "gate_embedding"


@pytest.fixture(scope="module")
def layers():
    return {name: Layer(shape) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    path = write_variant(folder / "model.gguf", "qwen3.5", mtp_num_hidden_layers=1)
    model = read(path)
    return model, load_mtp(read_model(path), model)


def plan_of(layer, target):
    return Plan(layer.forward, Capacity(2048, 2048, 256, kv_type=layer.shape.kv_type), target)


def kernels_for(target, layers, with_mtp):
    kernels, selects = {PROBE}, set()
    for name, sizes in CASES.items():
        plan = plan_of(layers[name], target)
        kernels |= {kernel for kernel in plan.kernels() if kernel.name == "repack"}
        for *launches, summarize, select in (plan.launches[size] for size in sizes):
            kernels |= {launch.kernel for launch in launches}
            selects.add((summarize.kernel, select.kernel))
    # A last layer has wide tiles only if all of its rows may be sampled.
    if target.hopper:
        plan = Plan(layers["8b-Q4_K_M"].forward, Capacity(2048, 2048, 2048), target)
        wide = plan.launches[Size(2048, False)]
        kernels |= {x.kernel for x in wide if x.label in ("gate_up", "project 14336")}
        # None of the cases above has attention.cu use wgmma.
        kernels |= {x.kernel for x in plan.launches[Size(32, False)] if x.label == "attention"}
    dense = {kernel.name for kernel in kernels} | {"summarize", "select"}
    for (model, shape), size in OTHER_CASES.items():
        launches = Plan(model(shape).forward, Capacity(2048, 256, 256), target).launches[size]
        kernels |= {
            x.kernel for x in launches if x.kernel.name not in dense or x.label in EPILOGUES
        }
    mixture = MixtureModel(MIXTURE_SHAPES["narrow shared"])
    (launches, *_) = Plan(mixture.forward, Capacity(64, 8, 8), target, cpu_experts=True).graphs
    kernels |= {x.kernel for x in launches if x.kernel.name.startswith("mailbox_")}
    model, mtp = with_mtp
    launches = Plan(model.forward, Capacity(64, 8, 8), target, mtp).draft_launches[Size(8, True)]
    kernels |= {x.kernel for x in launches if x.kernel.name in ("embed_pair", "keep_hidden")}
    outline = Outline(model.forward)
    stage = outline.part(range(1, 2)), outline.stage_capacity(Capacity(64, 8, 8), 3)
    (receive, *_, send), *_ = Plan(*stage, target).graphs
    kernels |= {receive.kernel, send.kernel}
    kernels.update(max(selects, key=str))  # the slowest to compile, and all are alike
    sources = {path.stem for path in compiler.SOURCES.glob("*.cu")}
    unused = set() if target.hopper else {"attention_prompts", "matmul_persistent", "matmul_wide"}
    unused |= {name for name in sources if name.startswith("packed_")}  # see test_pooling.py
    assert {kernel.name for kernel in kernels} == sources - unused
    formats = {dict(kernel.defines)["FORMAT"] for kernel in kernels if kernel.name == "repack"}
    assert formats == {kind.name for kind in TYPES}
    return kernels


@pytest.fixture(scope="module")
def compiled(layers, with_mtp):
    """Gives each of a target's kernels with its cubin and the compiler's messages."""

    @functools.cache
    def compile_for(target):
        def compile_one(kernel):
            return compiler.compile_kernel(kernel, target.arch, "--ptxas-options=-v", "--no-cache")

        kernels = kernels_for(target, layers, with_mtp)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(kernels, pool.map(compile_one, kernels), strict=True))

    return compile_for


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
def test_every_kernel_compiles_cleanly(compiled, target):
    for kernel, (_, text) in compiled(target).items():
        assert not re.search("warning|Performance Loss", text), (kernel, text)
        if kernel.name in (
            "matmul",
            "matmul_persistent",
            "matmul_wide",
            "experts",
            "attention_prompts",
        ):
            assert " 0 bytes spill stores" in text, (kernel, text)


def test_nothing_touches_the_registers_of_a_running_wgmma(compiled):
    if not (nvdisasm := find_nvdisasm()):
        pytest.skip("nvidia-cuda-nvdisasm is not installed; the dev group has it on Linux")
    # Disassembling is slow, so the kernels that can have no wgmma are left out.
    cubins = {
        kernel: cubin
        for kernel, (cubin, _) in compiled(H100).items()
        if kernel.name == "attention_prompts" or dict(kernel.defines).get("USE_WGMMA") == "1"
    }
    names = {kernel.name for kernel in cubins}
    assert names >= {"attention", "experts", "matmul", "matmul_persistent", "matmul_wide"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        listings = pool.map(functools.partial(disassemble, nvdisasm), cubins.values())
        for kernel, listing in zip(cubins, listings, strict=True):
            assert not find_hazards(listing), kernel


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
def test_every_launch_fits_the_device_and_sums_in_one_order(layers, target):
    for layer in layers.values():
        splits = {}
        for launches in plan_of(layer, target).launches.values():
            for launch in launches:
                assert launch.shared_bytes <= target.shared_per_block
                cut = dict(launch.kernel.defines).get("SPLITS")
                assert splits.setdefault(launch.label, cut) == cut


def test_a_damaged_or_unwritable_cache_is_survived(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFLEET_KERNEL_CACHE", str(tmp_path))
    first = compiler.compile_all([PROBE], "sm_80")
    (stored,) = tmp_path.iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[:100])
    assert compiler.compile_all([PROBE], "sm_80") == first
    assert stored.read_bytes() == whole

    monkeypatch.setenv("GGUFLEET_KERNEL_CACHE", str(stored / "under a file"))
    assert compiler.compile_all([PROBE], "sm_80") == first


def test_a_signal_still_ends_a_wait_after_compiling(tmp_path):
    program = """
import os, queue, signal, sys, threading
from ggufleet_kernels.cuda import compiler, program
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
compiler.compile_all([program.PROBE], "sm_80")
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
queue.SimpleQueue().get()
"""
    environment = os.environ | {"GGUFLEET_KERNEL_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, timeout=60)
    assert done.returncode == 7


def test_a_compile_error_is_one_line():
    with pytest.raises(DeviceError, match=r"^repack.cu does not compile for sm_80: [^\n]*Q9"):
        compiler.compile_kernel(Kernel.of("repack", FORMAT="Q9", STRIP_BYTES=1), "sm_80")
