"""What the CUDA back end works out on the host. None of it needs a GPU."""

import re

import numpy as np
import pytest

from ggufleet.errors import DeviceError
from ggufleet.step import PAGE_TOKENS, STATE
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.attention_tasks import SEGMENT, SHORT_RUN, TaskLimits, plan_attention
from ggufleet_kernels.cuda.inputs import StepInputs
from ggufleet_kernels.cuda.memory import Budget
from ggufleet_kernels.cuda.plan import Plan, Size
from ggufleet_kernels.cuda.prefetching import Burst, Keys, Moment, Source, Weights, pieces_of
from ggufleet_kernels.cuda.program import H100, Buffer
from tests.driver import make_step
from tests.kernels.cuda.layers import SHAPES, Layer, Shape


@pytest.mark.parametrize("runs", [1, 12])
@pytest.mark.parametrize("seed", range(20))
def test_attention_tasks_cover_each_rows_keys_once(seed, runs):
    random = np.random.default_rng(seed)
    spans = [(random.integers(1500), random.choice([1, 1, 2, 8, 16, 17, 90])) for _ in range(runs)]
    step = make_step([(np.zeros(count), start, np.zeros(100)) for start, count in spans], [])
    most, task_rows = random.choice([0, 9, 1000]), random.choice([3, 16, 64])
    window = [None, 128, 700][seed % 3]
    positions = np.concatenate([np.arange(start, start + count) for start, count in spans])
    ages = positions[:, None] - np.arange(1600)
    seen = (ages >= 0) & (ages < (window or 1600))
    short = np.repeat(step.counts <= SHORT_RUN, step.counts)

    covered, parts_used = np.zeros(seen.shape, int), []
    for row, rows, position, _, begin, end, first, parts in plan_attention(
        step, window, TaskLimits(task_rows, 10**6), most
    ):
        assert 0 < rows <= task_rows
        assert positions[row : row + rows].tolist() == list(range(position, position + rows))
        covered[row : row + rows, begin:end] += 1
        wanted = seen[row : row + rows].any(axis=0)
        assert begin < end
        assert wanted[begin:end].all()
        segments = np.unique(np.flatnonzero(wanted) // SEGMENT).tolist()
        if most == 1000:
            assert parts == (len(segments) if short[row] else 1)
        if parts > 1:
            assert (parts, begin // SEGMENT) == (len(segments), (end - 1) // SEGMENT)
            parts_used += list(first + segments.index(begin // SEGMENT) * rows + np.arange(rows))
    assert (covered[seen] == 1).all()
    assert len(set(parts_used)) == len(parts_used)
    assert all(part < most for part in parts_used)


@pytest.mark.parametrize("window", [None, 1, 100])
@pytest.mark.parametrize(("start", "count"), [(0, 1), (250, 6), (250, 7), (0, 700), (300, 9)])
def test_a_lone_run_is_laid_out_as_it_is_beside_another(start, count, window):
    run, limits = (np.zeros(count), start, np.arange(50)[::-1]), {window: TaskLimits(32, 10**6)}
    alone, beside = (
        StepInputs.of(make_step(runs, []), limits, 4096, with_lanes=False)
        for runs in ([run], [run, ([0], 0, [50])])
    )
    [(slots, tasks)], [(all_slots, all_tasks)] = alone.groups, beside.groups
    assert alone.positions.tolist() == beside.positions[:count].tolist()
    assert slots.tolist() == all_slots[:count].tolist()
    assert sorted(tasks.tolist()) == sorted(all_tasks[all_tasks[:, 0] < count].tolist())


def test_only_a_run_that_would_outlast_the_others_gets_split_kv():
    step = make_step([([0], start, np.zeros(600)) for start in [8191] + [600] * 40], [])
    tasks = plan_attention(step, None, TaskLimits(32, 17), 4096)
    assert np.bincount(tasks[:, 0]).tolist() == [8192 // SEGMENT] + [1] * 40


@pytest.mark.parametrize(("rows", "gathered_before"), [(128, "logits"), (512, "project 256")])
def test_a_long_step_keeps_only_sampled_rows_after_the_last_attention(rows, gathered_before):
    model = Layer(Shape(128, 384, 2, 1, 128))
    launches = Plan(model.forward, Capacity(512, 512, 16), H100).launches[Size(rows, False)]
    labels = [launch.label for launch in launches]
    assert labels.count("gather") == 1
    assert labels[labels.index("gather") + 1] == gathered_before


def test_handed_sums_have_room_for_whole_fragments():
    """180 sampled rows end in the middle of a fragment, which is handed over whole."""
    plan = Plan(Layer(SHAPES["3b"]).forward, Capacity(512, 384, 180), H100)
    launches = plan.launches[Size(384, False)]
    down = dict(next(each for each in launches if each.label == "project 8192").kernel.defines)
    assert int(down["BLOCKS"]) > 1
    row_bytes = int(down["SPLITS"]) * int(down["TILES"]) * 128 * 4
    assert plan.storage.scratch("handed sums", 0).nbytes >= 184 * row_bytes


@pytest.fixture(scope="module")
def layer():
    return Layer(SHAPES["8b-Q8_0"])


def budget(layer, **limits):
    return Budget.of(Plan(layer.forward, Capacity(2**17, 256, 16, **limits), H100))


def test_the_cache_takes_what_is_left_but_no_more_than_could_be_used(layer):
    plan = budget(layer, memory_fraction=0.5)
    assert plan.shape.block_bytes == PAGE_TOKENS * 2 * 1024 * 2
    assert plan.cache(2 * (plan.fixed + 10 * plan.shape.block_bytes)).blocks == 10
    assert plan.cache(2**40).blocks == 16 * 2**17 // PAGE_TOKENS
    assert budget(layer, kv_tokens=33).cache(2**40).blocks == 3
    assert budget(layer, kv_type="q8_0").shape.block_bytes == plan.shape.block_bytes * 34 / 64


def test_each_cure_in_a_refusal_does_fit(layer):
    wanted = {"least_kv_tokens": 2**15}
    plan = budget(layer, **wanted)
    free = int((plan.fixed + 2**11 * plan.shape.block_bytes) * 1.08)
    with pytest.raises(
        DeviceError, match=r"needs .* \(weights .*KV cache 128.0 MiB.* is free"
    ) as refusal:
        plan.cache(free)
    found = re.search(
        r"--context (\d+), or --kv-type q8_0, or --memory-fraction ([\d.]+).* a Q6_K file",
        str(refusal.value),
    )
    for cure in (
        {"least_kv_tokens": int(found[1])},
        {"kv_type": "q8_0"},
        {"memory_fraction": float(found[2])},
    ):
        cured = wanted | cure
        assert budget(layer, **cured).cache(free).tokens >= cured["least_kv_tokens"]


@pytest.mark.parametrize(("size", "kv_type"), [(40, "f16"), (384, "f16"), (80, "q8_0")])
def test_a_head_size_that_the_kernels_cannot_take_is_refused(size, kv_type):
    with pytest.raises(DeviceError, match=str(size)):
        budget(Layer(Shape(64, 64, 4, 4, size)), kv_type=kv_type)


@pytest.mark.parametrize(
    ("rows", "start", "sampled", "replayed", "decoding"),
    [
        (8, 1000, None, None, True),
        (9, 0, None, None, False),
        (4, 0, [3], None, False),
        (8, 4000, None, None, False),
        (8, 4000, None, 5, True),
        (8, 4000, None, 6, False),
        (8, 40000, None, 0, False),
    ],
)
def test_drafts_take_a_decoding_graph_where_that_works_and_pays(
    rows, start, sampled, replayed, decoding
):
    states = np.zeros(int(replayed is not None), STATE)
    states["position"] = start - (replayed or 0)
    step = make_step([([1] * rows, start, [0])], sampled, states=states)
    assert Size.of(step).decoding is decoding


@pytest.mark.parametrize("splits", [1, 3])
def test_prefetches_take_each_piece_once_in_the_order_of_need(splits):
    own, following = Weights(((4, 5000),), 2, 1), Weights(((2, 4000), (1, 6000)), 7, splits)
    bursts = (
        Burst(Moment.WAITED, Source.NEXT, 0, 9, rate=1, delay=2),
        Burst(Moment.LOADED, Source.OWN, 0, 0.02, rate=np.inf),
    )
    pieces = pieces_of(bursts, own, following, None, 32).tolist()
    expected = [[4, i, 4000] for i in range(14)] + [[5, i, 6000] for i in range(7)]
    assert sorted(piece[:3] for piece in pieces[:21]) == expected
    assert {index % 7 for _, index, _, _ in pieces[: 3 * splits]} == {0, 2, 4} & set(
        range(2 * splits)
    )
    clocks, moments = np.divmod([when for *_, when in pieces[:21]], 4)
    assert (moments == Moment.WAITED).all()
    assert (np.diff(clocks, prepend=0) > 0).all()
    assert pieces[21:] == [[0, i, 5000, Moment.LOADED] for i in (0, 2, 4, 6)] + [[0] * 4] * 7
    assert pieces_of(bursts, own, None, None, 2).tolist() == pieces[21:23]


def test_prefetched_keys_are_every_fourth_page_of_each_head():
    bursts, own = (Burst(Moment.WAITED, Source.KEYS, 0, 0.075, rate=2),), Weights(((4, 50),), 2, 1)
    pieces = pieces_of(bursts, own, own, Keys(3, 10000), 9)
    expected = [[8, page << 16 | head, 10000] for page in (0, 4, 8) for head in range(3)]
    assert pieces[:, :3].tolist() == [*expected[:8], [0, 0, 0]]
    assert not pieces_of(bursts, own, own, None, 9).any()


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_only_a_decoding_step_of_many_rows_prefetches_keys(layer, kv_type):
    plan = Plan(layer.forward, Capacity(512, 256, 256, kv_type=kv_type), H100)
    found = {}
    for size, launches in plan.launches.items():
        tables = [
            each.source.view(np.uint32).reshape(-1, 4)
            for launch in launches
            for each in launch.arguments
            if isinstance(each, Buffer) and each.name == "prefetches"
        ]
        if sizes := {nbytes for table in tables for nbytes in table[table[:, 0] == 8, 2].tolist()}:
            found[size] = sizes
    head_bytes = plan.storage.cache_shape.block_bytes // layer.shape.kv_heads
    assert found == {Size(rows, True): {head_bytes} for rows in (32, 64, 128)}


@pytest.mark.parametrize(("name", "most"), [("8b-Q4_K_M", 2), ("3b", 0)])
def test_a_hidden_layer_is_read_in_the_layout_that_it_is_written_in(name, most):
    blocked_in_each = set()
    for launches in Plan(Layer(SHAPES[name]).forward, Capacity(2048, 2048, 2048), H100).graphs:
        blocked = [x for x in launches if dict(x.kernel.defines).get("BLOCKED") == "1"]
        if blocked:
            writer, reader = blocked
            assert (writer.label, reader.kernel.name) == ("gate_up", "matmul_wide")
            assert writer.arguments[-1] is reader.arguments[1]
        blocked_in_each.add(len(blocked))
    assert blocked_in_each == {0, most}
