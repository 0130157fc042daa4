"""A model in stages computes what it does whole. Stages on the CPU run where there is no GPU."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from benchmarks.stages import SimulatedStage, simulated_split
from ggufleet.errors import DeviceError
from ggufleet.sampling import SHORTLIST
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cpu.expert_host import expert_bytes
from ggufleet_kernels.cpu.stage import CpuStage, cpu_needs
from ggufleet_kernels.devices import open_backend
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_kernels.split.placement import Share
from tests.driver import drive, log_softmax, make_step, read
from tests.families import write_variant
from tests.kernels.cuda.oracle import exact_logits
from tests.kernels.test_several_rows import PROMPT, ROWS, step_sampling
from tests.splits import first_gpu, split

# Between them, stages lack a kind of window, lack attention, and lack recurrent state.
CUTS = {
    "qwen3": [1],
    "gemma-4-e": [1],
    "gemma-4-moe": [1],
    "qwen3.5-moe": [1, 3],
    "gpt-oss": [1],
}
SEQUENCES = [np.random.default_rng(n).integers(0, 250, n).tolist() for n in (300, 40, 7)]
# The CPU takes its longest step in two passes. A GPU compiles each size, so its large steps are
# left to test_accuracy.py.
CHUNKS = {"cpu": [[270, 1, 5], [1, 8], [1]], "cuda": [[5, 1], [1, 2], [1]]}
LIMITS = {
    kind: {"batch_tokens": rows, "sequences": rows, "kv_tokens": 1024, "state_slots": 3}
    for kind, rows in {"cpu": 280, "cuda": 8}.items()
}


@pytest.fixture(params=["cpu", "cuda", "cuda through pinned memory"])
def kind(request, monkeypatch):
    if request.param != "cpu":
        first_gpu()
    if "pinned" in request.param:
        monkeypatch.setenv("GGUFLEET_PEER_COPIES", "off")
    return request.param.split()[0]


def variant(name, folder):
    return read(write_variant(folder / "model.gguf", name, type=GGMLQuantizationType.F16))


@pytest.mark.parametrize("name", CUTS)
def test_a_split_changes_no_bit(kind, name, tmp_path):
    model, cuts = variant(name, tmp_path), CUTS[name]
    with drive(open_backend(kind, 1), model, **LIMITS[kind]) as driver:
        whole, layout = driver.logits(SEQUENCES, CHUNKS[kind]), driver.layout
    with drive(split([kind] * (len(cuts) + 1), cuts), model, **LIMITS[kind]) as driver:
        assert driver.layout == layout
        for found, expected in zip(driver.logits(SEQUENCES, CHUNKS[kind]), whole, strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", CUTS)
def test_the_cpu_before_a_gpu_is_accurate_and_has_the_same_bits_under_any_load(name, tmp_path):
    backend = split(["cpu"] + ["cuda"] * len(CUTS[name]), CUTS[name])
    check_accuracy_and_bits(backend, variant(name, tmp_path))


@pytest.mark.parametrize("gpus", [1, 2])
def test_layers_and_experts_may_both_be_on_the_cpu(gpus, tmp_path):
    backend = open_backend(",".join([first_gpu()] * gpus), 2, gpu_layers=3, cpu_experts=True)
    check_accuracy_and_bits(backend, variant("qwen3.5-moe", tmp_path))
    assert [share.cpu_experts for share in backend.placement] == [False, *[True] * gpus]


def check_accuracy_and_bits(backend, model):
    with drive(backend, model, **LIMITS["cuda"]) as driver:
        crowded = driver.logits(SEQUENCES, CHUNKS["cuda"])
        (alone,) = driver.logits(SEQUENCES[:1], [[8, 1]])
    np.testing.assert_array_equal(crowded[0], alone)
    exact, found = log_softmax(exact_logits(model, np.array(SEQUENCES[0]))), log_softmax(alone)
    assert (np.exp(exact) * (exact - found)).sum(axis=1).mean() < 0.002


@pytest.mark.parametrize("kinds", [["cpu", "cpu"], ["cpu", "cuda"], ["cuda", "cuda"]], ids="+".join)
def test_steps_in_flight_are_fed_guesses_that_the_host_has_not_seen(kinds, tmp_path):
    backend = split(kinds, [1])
    prompts, count, places = [[5, 6, 7], [8, 9]], 12, 8
    with drive(backend, variant("qwen3", tmp_path), batch_tokens=8, sequences=places) as driver:
        expected, _ = driver.generate(prompts, count)
        tables, found = driver.page_tables([20, 20]), []
        for number in range(2 * count):  # Two sequences take turns, and three steps are in flight.
            turn, done = number % 2, number // 2
            fed = [~((number - 2) % 3 * places)] if done else prompts[turn]
            start = len(prompts[turn]) + done - len(fed)
            step = make_step([(fed, start, tables[turn])], [len(fed) - 1])
            backend.submit(replace(step, first_guess=number % 3 * places))
            if number >= 2:
                found += [*backend.collect()["guess"]]
        found += [*backend.collect()["guess"], *backend.collect()["guess"]]
    assert len(set(found)) > 2
    np.testing.assert_array_equal(np.reshape(found, (count, 2)).T, expected)


def test_a_step_waits_for_the_last_stage_only_if_it_is_fed_a_guess_from_there(tmp_path):
    with drive(simulated_split(2), variant("qwen3", tmp_path), sequences=8) as driver:
        pipeline, (table,) = driver.backend, driver.page_tables([16])
        first, last = pipeline.stages
        first.start, last.start = Mock(), Mock(side_effect=["A", "B", "C"])
        for number, tokens in enumerate([[5], [6], [~0]]):
            pipeline.submit(replace(make_step([(tokens, 0, table)]), first_guess=8 * number))
        assert [call.args[2] for call in first.start.call_args_list] == [None, None, "A"]
        assert last.start.call_args.args[2] is first.start.return_value


def test_the_last_stage_penalizes_the_tokens_that_the_first_was_fed(kind, tmp_path):
    model, tokens = variant("qwen3", tmp_path), [*SEQUENCES[0][:PROMPT], *[3] * ROWS]
    proposals = []
    for opened in (lambda: open_backend(kind, 1), lambda: split([kind] * 2, [1])):
        with drive(opened(), model, batch_tokens=8, sequences=8) as driver:
            (table,) = driver.page_tables([PROMPT + ROWS])
            for start in range(0, PROMPT, 8):
                driver.run(make_step([(tokens[start : start + 8], start, table)], []))
            step = step_sampling(tokens, PROMPT, PROMPT + ROWS, table)
            step.sampling["frequency_penalty"] = -2  # so that the token fed is among the candidates
            proposals.append(driver.run(step)[0])
    assert (proposals[0]["guess"] == 3).any()
    for name in SHORTLIST.names:
        np.testing.assert_array_equal(*(each[name] for each in proposals))


def test_layers_that_share_a_kv_cache_are_never_parted(tmp_path):
    model = variant("gemma-4-e", tmp_path)
    attentions = [layer.mixer.attention for layer in model.layers]
    first_shared = min(attentions.index(each.kv_source) for each in attentions if each.kv_source)
    assert Outline(model.forward).cuts == list(range(1, first_shared + 1))


def test_a_drafter_is_refused_by_name(tmp_path):
    model = variant("qwen3", tmp_path)
    with (
        pytest.raises(DeviceError, match=r"split model cannot draft.*--draft-model"),
        drive(split(["cpu"] * 2, [1]), model, Drafter(model.forward)),
    ):
        pass


def test_a_cache_that_does_not_fit_is_refused_with_its_device(kind, tmp_path):
    with (
        pytest.raises(DeviceError, match=f"the layers on {kind}.* lower --context or --kv-tokens"),
        drive(
            split([kind] * 2, [1]), variant("qwen3", tmp_path), batch_tokens=8, kv_tokens=1 << 40
        ),
    ):
        pass


def test_the_cpus_layers_and_the_gpus_experts_must_fit_the_host_together(tmp_path, monkeypatch):
    model = read(write_variant(tmp_path / "model.gguf", "mixtral", intermediate_size=72))
    outline, capacity = Outline(model.forward), Capacity(16, 8, 8, memory_fraction=1)
    layers = cpu_needs(outline.part(range(1)), outline.stage_capacity(capacity, 2))
    alone, on_gpu = layers.total(outline.shape(capacity).least()), outline.inventory.mixtures[1:]
    experts = expert_bytes(on_gpu)
    assert experts > sum(matrix.nbytes for each in on_gpu for matrix in each.routed)  # by padding

    def compile(room, cpu_experts):
        monkeypatch.setattr(CpuStage, "free_memory", lambda _: room)
        shares = [Share("cpu", range(1)), Share("cuda:0", range(1, outline.layers), cpu_experts)]
        with closing(Pipeline([CpuStage(1), SimulatedStage(0, 2)], lambda *_: shares)) as backend:
            backend.compile(model.forward, capacity)

    compile(alone, cpu_experts=False)
    compile(alone + experts, cpu_experts=True)
    with pytest.raises(DeviceError, match="on cpu need"):
        compile(alone + experts - 1, cpu_experts=True)
