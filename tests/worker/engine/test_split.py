"""A real worker whose model is split. Where there is no GPU, both of its stages are the CPU."""

from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest

from benchmarks.stages import SimulatedStage
from ggufleet.errors import DeviceError, GgufleetError
from ggufleet_kernels import devices
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cpu.stage import CpuStage
from ggufleet_kernels.processor import Processor
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_kernels.split.placement import Share
from ggufleet_worker.engine.startup import describe_arithmetic, open_engine
from ggufleet_worker.settings import WorkerSettings
from tests.coordinator.processes import Server
from tests.driver import read
from tests.splits import first_gpu
from tests.worker.conftest import Launcher
from tests.worker.faults import DEVICE_FAULT
from tests.worker.peer import prompt

_PRELUDE = f"""
sys.path.insert(0, {str(Path(__file__).parents[3])!r})
from ggufleet.errors import DeviceError
from ggufleet_worker.engine import startup
from ggufleet_worker.scheduler import turns
from tests.splits import split

def open_split(*_):
    backend = split({{kinds}}, [1])
    last = backend.stages[-1]
    def start(step, *arguments, start=last.start):
        if {DEVICE_FAULT} in step.tokens:
            raise DeviceError("the second device fell off the bus")
        return start(step, *arguments)
    last.start = start
    return backend

startup.open_backend, turns._LEAST_COHORT = open_split, 2
"""


@pytest.fixture(scope="module", params=["cpu+cpu", "cuda+cuda", "cpu+cuda"])
def split_worker(request, faulty_model):
    """The worker, which is short of rows and pages, and a peer whose proposals it must equal."""
    kinds = request.param.split("+")
    if "cuda" in kinds:
        first_gpu()
    with Launcher(faulty_model) as launcher:
        prelude, limits = _PRELUDE.format(kinds=kinds), {"max_batch_tokens": 24, "kv_tokens": 512}
        worker = Server("worker", prelude, model=faulty_model, max_sequences=8, **limits)
        launcher.callback(worker.stop)
        if kinds == ["cuda", "cuda"]:
            whole = launcher.peer(launcher.worker(device="cuda", speculate="off", **limits))
            yield worker, lambda prompts, *args: [whole.generate([p], *args)[0] for p in prompts]
        elif kinds == ["cpu", "cpu"]:
            yield worker, request.getfixturevalue("oracle")
        else:  # No one device has its bits, so it is compared with itself alone.
            alone = launcher.peer(worker)
            yield worker, lambda prompts, *args: [alone.generate([p], *args)[0] for p in prompts]


def test_a_crowd_that_is_preempted_and_overruled_gets_the_same_bits(split_worker, launch):
    worker, expected = split_worker
    prompts = [prompt(length, seed=length) for length in (1, 17, *range(50, 58))]
    overrule = {20: 256, 60: 257, 61: 258}
    assert launch.peer(worker).generate(prompts, 60, overrule) == expected(prompts, 60, overrule)
    assert worker.metric("num_preemptions_total")


def test_a_failure_of_the_last_device_ends_the_worker(split_worker, launch):
    worker, _ = split_worker
    peer = launch.peer(worker)
    peer.start([DEVICE_FAULT], 1)
    # The stream breaks with no Failure, so that its sequences may go on elsewhere.
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        peer.hear_out()
    assert worker.process.wait(60) == 1
    assert worker.log().splitlines()[-1] == "the second device fell off the bus"


CPU, H100, L4 = Processor("cpu", "avx2"), Processor("cuda", "H100"), Processor("cuda", "L4")


@pytest.mark.parametrize(
    ("stages", "kind"),
    [
        ({0: CPU}, "cpu (avx2)"),
        ({0: H100}, "cuda (H100)"),
        ({0: H100, 10: H100}, "cuda (H100)"),
        ({0: H100, 10: L4}, "cuda (H100) + cuda (L4) from layer 10"),
        ({0: CPU, 4: L4, 6: L4}, "cpu (avx2) + cuda (L4) from layer 4"),
        ({0: replace(L4, experts=CPU)}, "cuda (L4) with experts on cpu (avx2)"),
    ],
)
def test_only_cuts_that_change_bits_tell_workers_apart(stages, kind, monkeypatch):
    monkeypatch.delenv("GGUFLEET_CUDA_KERNELS", raising=False)
    expected = f"{kind}, auto kernels, f16 KV cache, {version('ggufleet')}"
    assert describe_arithmetic([*stages.items()], "f16") == expected


def test_a_split_states_the_processor_of_each_stage(tiny_model, monkeypatch):
    monkeypatch.setenv("GGUFLEET_INSTRUCTIONS", "portable")
    shares = [Share("cpu", range(1)), Share("cuda:0", range(1, 2))]
    with closing(Pipeline([CpuStage(1), SimulatedStage(0, 2)], lambda *_: shares)) as backend:
        backend.compile(read(tiny_model).forward, Capacity(16, 8, 8))
        found = [(layer, str(each)) for layer, each in backend.processors]
    assert found == [(0, "cpu (portable)"), (1, "cuda (simulated H100)")]


@pytest.mark.parametrize("gpu_layers", [0, 2, 99])
def test_no_layers_or_all_on_gpus_is_no_split(faulty_model, gpu_layers):
    assert not WorkerSettings(faulty_model, "cuda", gpu_layers=gpu_layers).splits(2)


@pytest.mark.parametrize(
    ("device", "gpu_layers", "expected"),
    [("auto", None, "cuda:1"), ("cuda", 0, "cpu"), ("cuda:2, cuda:1", 4, "cuda:2,1")],
)
def test_settings_resolve_their_device(faulty_model, monkeypatch, device, gpu_layers, expected):
    monkeypatch.setattr(devices, "_usable_gpus", lambda: ["cuda:1", "cuda:2"])
    assert WorkerSettings(faulty_model, device, gpu_layers=gpu_layers).resolved().device == expected


@pytest.mark.parametrize("split", [{"device": "cuda:0,1"}, {"device": "cuda", "gpu_layers": 1}])
@pytest.mark.parametrize("flag", ["--speculate mtp", "--draft-model"])
def test_a_drafter_on_the_device_is_refused_by_name(faulty_model, monkeypatch, split, flag):
    monkeypatch.setattr(devices, "_usable_gpus", lambda: ["cuda:0", "cuda:1"])
    drafter = {"speculate": "mtp"} if "mtp" in flag else {"draft_model": faulty_model}
    with (
        pytest.raises(GgufleetError, match=f"{flag} needs the whole model on one device"),
        open_engine(WorkerSettings(faulty_model, **split, **drafter)),
    ):
        pass


def test_with_no_gpu_to_be_found_nothing_is_split(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_usable_gpus", Mock(side_effect=DeviceError("there is none")))
    settings = WorkerSettings(tiny_model, threads=1, gpu_layers=1, draft_model=tiny_model)
    with open_engine(settings) as engine:
        assert "draft" in engine.speculator.counts
    assert "--gpu-layers changes nothing" in caplog.text
