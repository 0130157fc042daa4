"""Which layers go where, for given memories. No GPU is needed."""

import re
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from ggufleet.errors import DeviceError
from ggufleet.modelfile import read_model
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.memory import Budget, gpu_needs
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import H100
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.split.choice import choose_fit, ways_to_split
from ggufleet_kernels.split.groups import group_gpus
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.placement import common_layout
from ggufleet_kernels.split.planner import GpuRoom, Planner, balance
from ggufleet_worker.model import load_mtp
from tests.driver import read
from tests.families import write_variant
from tests.hollow import write_hollow

CAPACITY = Capacity(context=32768, batch_tokens=8, sequences=8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Twelve layers each, of about 500 MiB with experts and otherwise about 130."""
    folder = tmp_path_factory.mktemp("hollow")
    return {
        name: read(write_hollow(folder / f"{name}.gguf", name, layers=12, vocab=16384))
        for name in ("8b", "gemma3-12b", "qwen35moe-35b")
    }


def gpus(*gib):
    return [GpuRoom(f"cuda:{index}", int(size * 2**30), H100) for index, size in enumerate(gib)]


def planner_of(model, cpu_experts=False, capacity=CAPACITY):
    return Planner(Outline(model.forward), capacity, cpu_experts)


def test_balance_finds_the_lowest_highest_load():
    random = np.random.default_rng(0)
    for count in [1, 2, 3, 4] * 5:
        weights, sizes = random.random(12), random.random(count) + 0.2
        edges = [0, *sorted(random.choice(range(1, 12), 7, replace=False).tolist()), 12]

        def load(index, run, weights=weights, sizes=sizes):
            return weights[run].sum() / sizes[index]

        ways = [
            [range(*run) for run in pairwise([0, *cuts, 12])]
            for cuts in combinations(edges[1:-1], count - 1)
        ]
        runs = balance(edges, count, load)
        assert runs in ways
        assert max(map(load, range(count), runs)) == min(
            max(map(load, range(count), way)) for way in ways
        )


@pytest.mark.parametrize(
    ("name", "sizes"), [("8b", (2, 1)), ("gemma3-12b", (1.5, 3)), ("qwen35moe-35b", (3, 4.5))]
)
def test_no_other_cut_leaves_room_for_more_cache(models, name, sizes):
    planner, rooms = planner_of(models[name]), gpus(*sizes)
    fit = choose_fit(planner, rooms, None)
    assert all(
        needs.total(fit.layout) <= 0.9 * room.free
        for needs, room in zip(fit.needs, rooms, strict=True)
    )
    cut = fit.placement[1].layers.start
    for other in cut - 1, cut + 1:
        needs = [gpu_needs(planner.plan(run, H100, 2)) for run in (range(other), range(other, 12))]
        layout = common_layout(planner.shape, zip(needs, map(planner.allowed, rooms), strict=True))
        assert layout.blocks <= fit.layout.blocks


def test_layers_follow_memory_even_where_any_cut_would_fit(models):
    placement = choose_fit(planner_of(models["8b"]), gpus(80, 160, 80), 8).placement
    assert [(share.device, share.layers) for share in placement] == [
        ("cpu", range(4)),
        ("cuda:0", range(4, 6)),
        ("cuda:1", range(6, 10)),
        ("cuda:2", range(10, 12)),
    ]


def test_each_way_that_is_offered_fits_and_asks_for_no_more_than_it_needs(models):
    model, (gpu,) = models["qwen35moe-35b"], gpus(3)
    more, experts, layers = ways_to_split(model.forward, CAPACITY, gpu, cpu_experts=False)
    assert (more, experts) == ("3 such GPUs (--device cuda:0,1,2)", "--cpu-experts")
    count = int(layers.removeprefix("--gpu-layers "))
    for cpu_experts, sizes, gpu_layers in (
        (False, [3] * 3, None),
        (True, [3], 99),
        (False, [3], count),
    ):
        fit = choose_fit(planner_of(model, cpu_experts), gpus(*sizes), gpu_layers)
        assert fit.layout.tokens >= 8192
        assert fit.placement[-1].cpu_experts == cpu_experts
    assert planner_of(model).fit([gpu], 12 - count - 1).layout.tokens < 8192
    with pytest.raises(DeviceError, match=r"need .* GiB may be used; .*3 such.*--cpu-experts"):
        choose_fit(planner_of(model), gpus(2.5, 3), None)


def test_a_context_that_a_split_cannot_hold_is_refused_with_one_that_it_can(models):
    def fit(context):
        capacity = Capacity(context, 8, 8, least_kv_tokens=context)
        return choose_fit(planner_of(models["8b"], capacity=capacity), gpus(1.3, 1.3), None)

    with pytest.raises(DeviceError, match="such GPUs") as refusal:
        fit(32768)
    context = int(re.search(r"fit with --context (\d+)", str(refusal.value))[1])
    assert fit(context).layout.tokens >= context > 8192


@pytest.mark.parametrize("flag", ["--context", "--kv-tokens"])
def test_a_cache_that_fits_is_offered_even_where_far_more_was_asked_for(models, flag):
    def fit(tokens):
        asked = {"least_kv_tokens" if flag == "--context" else "kv_tokens": tokens}
        planner = planner_of(models["8b"], capacity=replace(CAPACITY, **asked))
        return choose_fit(planner, gpus(1.6, 0.6), None)

    with pytest.raises(DeviceError, match=f"fit with {flag}") as refusal:
        fit(32768)
    tokens = int(re.search(rf"{flag} (\d+)", str(refusal.value))[1])
    assert fit(tokens).layout.tokens >= tokens


def test_experts_on_the_cpu_are_offered_only_if_the_mtp_block_then_fits_too(tmp_path):
    path = write_hollow(tmp_path / "model.gguf", "qwen35moe-35b", layers=4, vocab=1024, mtp=True)
    model = read(path)
    mtp = load_mtp(read_model(path), model)
    budget = Budget.of(Plan(model.forward, CAPACITY, H100, mtp, cpu_experts=True))
    needed = (budget.fixed + budget.shape.total_bytes(budget.shape.holding(8192))) / 0.9 / 2**30
    for gib, offered in (needed + 0.3, True), (needed - 0.1, False):  # State takes its share.
        ways = [*ways_to_split(model.forward, CAPACITY, *gpus(gib), False, mtp)]
        assert ("--cpu-experts" in ways) == offered
        assert not any("--draft-model" in way for way in ways)


def test_a_split_is_offered_only_in_place_of_a_draft_model(models):
    forward, (gpu,) = models["8b"].forward, gpus(1.3)
    plain = [*ways_to_split(forward, CAPACITY, gpu, False)]
    assert len(plain) == 2
    ways = ways_to_split(forward, CAPACITY, gpu, False, Drafter(forward))
    assert [*ways] == [f"{way} and no --draft-model" for way in plain]


def test_impossible_cuts_are_refused(tmp_path):
    planner = planner_of(read(write_variant(tmp_path / "model.gguf", "gemma-4-e")))
    tail = planner.outline.layers - planner.outline.cuts[-1]
    with pytest.raises(DeviceError, match=f"share a KV cache; use {tail}"):
        choose_fit(planner, gpus(8), 1)
    with pytest.raises(DeviceError, match="among 2 GPUs; name at most 1, or raise --gpu-layers"):
        choose_fit(planner, gpus(8, 8), tail)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((80, 80), ["0", "1"]),
        ((24, 24, 24, 24), ["01", "23"]),
        ((24, 24, 24, 24, 24), ["01", "234"]),
        ((24, 80, 24), ["1", "02"]),
        ((16, 80), ["1"]),
        ((16, 16), ["01"]),
    ],
)
def test_gpus_are_grouped_for_a_model_of_40_gib(sizes, expected):
    groups = group_gpus(gpus(*sizes), lambda group: sum(gpu.free for gpu in group) >= 40 << 30)
    assert ["".join(gpu.device[-1] for gpu in group) for group in groups] == expected
