"""Which devices `serve` gives each worker, on machines whose GPUs are only described."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor import local_fleet, placing
from ggufleet_kernels.cuda.program import H100
from ggufleet_kernels.split.planner import GpuRoom
from ggufleet_worker.settings import WorkerSettings
from tests.hollow import write_hollow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It takes about 3 GiB, nearly all for its experts."""
    path = tmp_path_factory.mktemp("hollow") / "model.gguf"
    return WorkerSettings(
        write_hollow(path, "qwen3moe-30b", layers=8, vocab=1024), max_batch_tokens=8
    )


@pytest.fixture
def place(monkeypatch):
    def place(sizes, *arguments):
        rooms = {f"cuda:{i}": GpuRoom(f"cuda:{i}", gib << 30, H100) for i, gib in enumerate(sizes)}
        monkeypatch.setattr(placing, "find_devices", lambda _: list(rooms))
        survey = SimpleNamespace(survey_gpu=rooms.get)
        monkeypatch.setitem(sys.modules, "ggufleet_kernels.cuda.survey", survey)
        return [worker.device for worker in placing.place_workers(*arguments)]

    return place


@pytest.mark.parametrize(
    ("sizes", "flags", "expected"),
    [
        ((4, 4), {}, ["cuda:0", "cuda:1"]),
        ((3, 3, 3, 3), {}, ["cuda:0,1", "cuda:2,3"]),
        ((0, 3, 3), {}, ["cuda:1,2"]),  # Another program has filled the first.
        ((3, 0, 3, 3, 3), {}, ["cuda:0,2", "cuda:3,4"]),
        ((3, 3, 0, 3), {}, ["cuda:0,1,3"]),
        ((4, 4), {"kv_tokens": 100_000}, ["cuda:0,1"]),
        ((3, 3), {"cpu_experts": True}, ["cuda:0", "cuda:1"]),
        ((3, 3), {"gpu_layers": 4}, ["cuda:0", "cuda:1"]),
        ((3, 3), {"gpu_layers": 0}, ["cpu"]),
        ((1, 1), {}, ["cuda:0,1"]),  # whose worker refuses it, and never turns to the CPU
    ],
)
def test_a_worker_gets_as_many_gpus_as_its_model_needs(place, model, sizes, flags, expected):
    assert place(sizes, [replace(model, **flags)]) == expected


@pytest.mark.parametrize(
    ("sizes", "speculate", "expected"),
    [
        ((3, 3), "lookup", ["cuda:0", "cuda:1"]),
        ((3, 3), "auto", ["cuda:0,1"]),
        ((3, 3, 4), "mtp", ["cuda:2"]),
        ((2, 3), "mtp", ["cuda:1"]),  # whose worker says what would fit
    ],
)
def test_an_mtp_block_counts_on_one_gpu(place, tmp_path, sizes, speculate, expected):
    """The model takes 2.2 GiB, and 2.75 with its block."""
    path = write_hollow(tmp_path / "model.gguf", "qwen35moe-35b", layers=4, vocab=1024, mtp=True)
    assert place(sizes, [WorkerSettings(path, max_batch_tokens=8, speculate=speculate)]) == expected


def test_models_that_share_gpus_fit_their_shares(place, model, tiny_model):
    models, claims = [model, WorkerSettings(tiny_model)], {model.model: 2, tiny_model: 1}
    assert place((4, 4), models, claims, 2) == ["cuda:0,1"] * 4


def test_a_gpu_that_is_left_out_is_named(place, model, caplog):
    assert place((1, 8), [model]) == ["cuda:1"]
    assert "leaving cuda:0 unused" in caplog.text


@pytest.mark.parametrize(
    ("devices", "flags", "threads", "together"),
    [
        (["cuda:0,1", "cuda:2,3"], {}, None, True),
        (["cuda:0,1", "cuda:1"], {}, None, False),
        (["cuda:0", "cuda:1"], {"cpu_experts": True}, 8, False),
        (["cuda:0", "cuda:1"], {"gpu_layers": 4}, 8, False),
    ],
)
def test_workers_divide_what_they_share(model, monkeypatch, devices, flags, threads, together):
    started = []

    def start(name, settings, logs):
        started.append(settings)
        return SimpleNamespace(addresses=None)

    monkeypatch.setattr(local_fleet, "Child", start)
    monkeypatch.setattr(local_fleet, "count_threads", lambda _: 16)
    workers = [replace(model, device=device, **flags) for device in devices]
    local_fleet.LocalFleet(workers, LogStyle())._start_due()
    assert [each.threads for each in started] == [threads] * (1 + together)
