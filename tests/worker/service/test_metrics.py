"""Steps' sizes and bytes, the GPU's sensors, and what is left after many requests."""

import sys
from collections import defaultdict
from itertools import chain
from types import SimpleNamespace

import numpy as np
import psutil
import pynvml
import pytest
from prometheus_client import CollectorRegistry

from ggufleet.modelfile import read_model
from ggufleet.step import Step
from ggufleet_kernels.weights import Attention, Matrix
from ggufleet_worker.engine import startup
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.service.metrics import EngineMetrics
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.telemetry.sensors import Sensors
from ggufleet_worker.telemetry.step_meter import StepMeter
from tests.driver import make_step, read
from tests.families import write_variant
from tests.splits import split
from tests.worker.peer import prompt

UUID = "0a1b2c3d-0000-4000-8000-000000000001"
OWN = {"weights": 5000, "kv_cache": 60000, "workspace": 700}
DENSE = OWN | {"recurrent_state": 0}


def test_steps_are_counted(worker, peer, faulty_model):
    names = "iteration_tokens_sum", "step_seconds_count", "memory_read_bytes_total"
    before = [worker.metric(name) for name in names]
    peer.generate([prompt(10, seed=720)], 3, run_ahead=0)
    tensors = read_model(faulty_model).tensors
    matrices = [t for name, t in tensors.items() if len(t.shape) == 2 and "embd" not in name]
    position = sum(2 * t.shape[0] for name, t in tensors.items() if "_k." in name or "_v." in name)
    read = 3 * sum(tensor.data.nbytes for tensor in matrices) + (10 + 11 + 12) * position
    grown = [worker.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert grown == [12, 3, read]
    assert worker.metric("worker_info", device=peer.hello.device, version=peer.hello.version) == 1
    assert not any("gpu_" in sample.name for sample in worker.samples())


def test_a_window_bounds_the_bytes_read():
    def forward(ops):
        matrix = Matrix("m", None, 0, np.zeros((32, 0), np.uint8))
        ops.embed(matrix, None)
        ops.qkv(None, Attention(matrix, matrix, matrix, 32, None, 1, window=8))

    meter = StepMeter("m", forward, "q8_0")
    meter.count(Step([0, 0], None, np.array([3, 100]), None, None, None, None))
    assert meter.bytes_read == {"": (4 + 8) * 2 * 34}


class Nvml:
    """Stands in for the driver's library, beneath the real pynvml. Functions return a status."""

    def __init__(self, prefix="GPU"):
        self.name, self.free, self.failures = f"{prefix}-{UUID}".encode(), 13000, {}

    def function(self, name):
        def call(*arguments):
            plain = [getattr(each, "_obj", each) for each in arguments]  # through ctypes.byref
            return self.failures.get(name) or getattr(self, name)(*plain) or pynvml.NVML_SUCCESS

        return call

    def nvmlInitWithFlags(self, flags):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        if uuid.value != self.name:
            return pynvml.NVML_ERROR_NOT_FOUND
        handle.contents = pynvml.struct_c_nvmlDevice_t()

    def nvmlDeviceGetMemoryInfo_v2(self, handle, info):
        info.total, info.reserved, info.free, info.used = 81000, 500, self.free, 80500 - self.free

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates.gpu, rates.memory = 87, 50

    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        milliwatts.value = 350_500

    def nvmlDeviceGetTemperatureV(self, handle, reading):
        reading.temperature = 61


@pytest.fixture
def scrape_with(tiny_model, monkeypatch):
    def install(nvml):
        monkeypatch.setattr(pynvml, "nvmlLib", nvml)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", nvml.function)
        engine.sensors = Sensors(SimpleNamespace(gpu_uuid=UUID, memory=OWN.copy))
        return scrape

    def scrape():
        return {
            sample.labels.get("purpose", sample.name.removeprefix("ggufleet_gpu_")): sample.value
            for family in registry.collect()
            for sample in family.samples
            if sample.name.startswith(("ggufleet_gpu_", "ggufleet_device_"))
        }

    with open_engine(WorkerSettings(tiny_model, "cpu", threads=1)) as engine:
        registry = CollectorRegistry()
        registry.register(EngineMetrics(engine))
        yield install
        engine.sensors.close()


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_sensors_are_read_at_each_scrape(scrape_with, prefix):
    nvml = Nvml(prefix)
    scrape = scrape_with(nvml)
    readings = {"utilization_ratio": 0.87, "power_watts": 350.5, "temperature_celsius": 61}
    assert scrape() == DENSE | readings | {"other": 1800, "reserved": 500, "free": 13000}
    lacking = (
        f"nvmlDeviceGet{each}" for each in ("UtilizationRates", "PowerUsage", "TemperatureV")
    )
    nvml.free, nvml.failures = 3000, dict.fromkeys(lacking, pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert scrape() == DENSE | {"other": 11800, "reserved": 500, "free": 3000}
    assert sum(scrape().values()) == 81000
    nvml.failures = {"nvmlDeviceGetMemoryInfo_v2": pynvml.NVML_ERROR_GPU_IS_LOST}
    assert scrape() == DENSE | readings


@pytest.mark.parametrize("lack", ["nvidia-ml-py", "Driver Not Loaded", "Not Found"])
def test_without_nvml_its_readings_are_absent(scrape_with, caplog, monkeypatch, lack):
    nvml = Nvml("another")
    if lack == "Driver Not Loaded":
        nvml.failures = {"nvmlInitWithFlags": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}
    if lack == "nvidia-ml-py":
        monkeypatch.setitem(sys.modules, "pynvml", None)
        monkeypatch.delitem(sys.modules, "ggufleet_kernels.cuda.nvml", raising=False)
    assert scrape_with(nvml)() == DENSE
    assert lack in caplog.text


def test_each_device_of_a_split_model_has_its_own_series(tmp_path, monkeypatch):
    """The stages are the CPU's, and pose as two GPUs that left their experts on it."""
    nvml, backend = Nvml(), split(["cpu", "cpu"], [1])
    monkeypatch.setattr(pynvml, "nvmlLib", nvml)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", nvml.function)
    monkeypatch.setattr(startup, "open_backend", lambda *_: backend)
    for index, stage in enumerate(backend.stages):
        stage.device, stage.gpu_uuid = f"cuda:{index}", UUID
        stage.expert_host = SimpleNamespace(memory={"weights": 123}.copy)
    path = write_variant(tmp_path / "model.gguf", "mixtral")
    with open_engine(WorkerSettings(path, "cpu", kv_tokens=64)) as engine:
        step, whole = make_step([([1, 2], 5, [0])]), StepMeter("m", read(path).forward, "f16")
        for meter in engine.meter, whole:
            meter.count(step)
        found = defaultdict(dict)
        for sample in chain.from_iterable(each.samples for each in EngineMetrics(engine).collect()):
            name = sample.labels.get("purpose", sample.name.removeprefix("ggufleet_"))
            found[name][sample.labels.get("device")] = sample.value
        weights = {stage.device: stage.memory()["weights"] for stage in backend.stages}
        assert engine.status().memory["weights"] == sum(weights.values()) + 123
    assert found["weights"] == weights | {"cpu": 123}
    assert found["gpu_power_watts"] == {"cuda:0": 350.5, "cuda:1": 350.5}
    reads = found["memory_read_bytes_total"]
    assert sum(reads.values()) == pytest.approx(whole.bytes_read[""], abs=1)
    assert 0 < reads["cuda:0"] < reads["cuda:1"] < reads["cpu"]  # the last GPU has the head


def test_a_thousand_requests_with_cancels_leave_nothing_behind(worker, peer):
    rng = np.random.default_rng(0)

    def serve(count):
        for _ in range(count // 20):
            lengths = rng.integers(1, 40, 20).tolist()
            tag = rng.bytes(4096)  # so that a sequence which stayed would show
            ids = [
                peer.start(prompt(length, rng), 3, cache_salt=tag, request_id=tag.hex())
                for length in lengths
            ]
            peer.send(releases=ids[::3])  # while queued, or in the prompt
            due = {id: rng.integers(1, 4) for id in set(ids) - set(ids[::3])}
            while due:  # in decode, and on the last token
                if (id := peer.row()[0]) in due:
                    due[id] -= 1
                    if not due[id]:
                        peer.send(releases=[id])
                        del due[id]
        peer.sync()
        assert worker.in_flight() == worker.metric("kv_cache_usage_perc") == 0
        return psutil.Process(worker.process.pid).memory_info().rss

    warm = serve(200)
    assert serve(1000) - warm < 4 * 2**20
