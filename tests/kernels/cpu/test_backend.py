"""The back end's promises: the same bits under any load, and no harm from one row to another."""

from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet.errors import DeviceError
from ggufleet.modelfile import read_model
from ggufleet.sampling import NO_TOKEN, make_sampling, propose, screen_tokens
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels import host_memory as memory
from ggufleet_kernels.cpu import backend as cpu
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.proposals import Proposer
from ggufleet_worker.model import load_model
from tests.driver import drive, make_step, read
from tests.families import write_variant
from tests.tiny import TOKENS, write_tiny_model

POISON = 7
PAGE_BYTES = PAGE_TOKENS * 2 * 2 * 2 * 16 * 2  # layers, (K, V), KV heads, head size, fp16


def random_tokens(*lengths):
    random = np.random.default_rng(1)
    return [random.integers(POISON + 1, len(TOKENS), length) for length in lengths]


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


@pytest.fixture
def driver(tiny_model):
    with drive(CpuBackend(), read(tiny_model)) as driver:
        yield driver


@pytest.fixture
def poisoned(tmp_path):
    """A model with a cache of 8 pages, in which the token POISON turns all after it into NaN."""
    table = np.random.default_rng(0).normal(size=(len(TOKENS), 64))
    table[POISON] = np.inf
    path = write_tiny_model(tmp_path / "model.gguf", tensors={"token_embd.weight": table})
    with drive(CpuBackend(), read(path), kv_tokens=8 * PAGE_TOKENS) as driver:
        yield driver


MODELS = {
    "odd-sizes": lambda path: write_tiny_model(
        path, width=50, ffn=77, heads=3, kv_heads=1, head_size=10
    ),
    "many-tiles": lambda path: write_tiny_model(
        path, type=GGMLQuantizationType.Q8_0, width=288, ffn=736, heads=3, kv_heads=3, layers=1
    ),
    "qwen2": lambda path: write_variant(path, "qwen2"),
    "gemma-3": lambda path: write_variant(path, "gemma-3"),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_have_the_same_bits_alone_in_a_batch_and_under_any_chunking(name, tmp_path):
    sequences = random_tokens(70, 1, 33, 16, 49)
    random = np.random.default_rng(2)
    with drive(CpuBackend(), read(MODELS[name](tmp_path / "model.gguf"))) as driver:
        alone = [driver.logits([tokens])[0] for tokens in sequences]
        for chunks in (None, [[1]] * 5, random.integers(1, 20, (5, 4)).tolist()):
            for together, expected in zip(driver.logits(sequences, chunks), alone, strict=True):
                assert_same_bits(together, expected)
        last_rows = driver.logits(sequences, [[15, 17]] * 5, every_row=False)
        assert_same_bits(np.array(last_rows), np.array([logits[-1] for logits in alone]))


@pytest.mark.parametrize("length", [PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1])
def test_a_shared_prefix_gives_the_logits_of_a_cold_run(driver, length):
    prefix, first, second = random_tokens(length, 9, 11)
    first, second = np.append(prefix, first), np.append(prefix, second)
    (cold,) = driver.logits([second])
    table, own = driver.page_tables([len(first), len(second)])
    driver.run(make_step([(first, 0, table)]))
    shared = length // PAGE_TOKENS
    start = shared * PAGE_TOKENS
    _, warm = driver.run(make_step([(second[start:], start, [*table[:shared], *own[shared:]])]))
    assert_same_bits(warm, cold[start:])


@pytest.mark.filterwarnings("error")
def test_a_row_that_is_not_finite_harms_no_other(poisoned):
    before, after = random_tokens(20, 21)
    expected = poisoned.logits([before, after])
    sequences = [before, [*before[:5], POISON, 9], after]
    tables = poisoned.page_tables(map(len, sequences))
    runs = [(tokens, 0, table) for tokens, table in zip(sequences, tables, strict=True)]
    proposals, logits = poisoned.run(make_step(runs))
    assert np.flatnonzero(proposals["guess"] == NO_TOKEN).tolist() == [25, 26]
    healthy = np.concatenate([expected[0], expected[0][:5], expected[1]])
    assert_same_bits(np.delete(logits, [25, 26], axis=0), healthy)


def test_pages_full_of_nan_do_not_reach_their_next_owner(poisoned):
    sequences = random_tokens(5, 37)
    expected = poisoned.logits(sequences)
    assert np.isnan(poisoned.logits([[POISON] * (8 * PAGE_TOKENS)])).all()
    for logits, clean in zip(poisoned.logits(sequences, [[1], [7]]), expected, strict=True):
        assert_same_bits(logits, clean)


def test_padding_rows_and_unusable_tokens_are_never_sampled(tmp_path):
    output = np.random.default_rng(0).normal(0, 0.1, (len(TOKENS) + 3, 64))
    # Whatever the activations, one of each pair has a far higher logit than any other row.
    output[-3], output[-2], output[-1] = 50, -50, np.nan
    output[20], output[21] = 50, -50
    path = write_tiny_model(tmp_path / "m.gguf", padding_rows=3, tensors={"output.weight": output})
    usable = np.ones(len(TOKENS), bool)
    usable[[20, 21]] = False
    rows = np.arange(200)
    sampling = make_sampling(200, key=rows, position=rows, temperature=rows % 3 * 50)
    with drive(CpuBackend(), load_model(read_model(path), usable)) as driver:
        runs = [(*random_tokens(200), 0, *driver.page_tables([200]))]
        proposals, logits = driver.run(make_step(runs, sampling=sampling))
    ruled_out = [20, 21, *range(len(TOKENS), len(output))]
    assert (logits[:, ruled_out] == -np.inf).all()
    assert np.isfinite(np.delete(logits, ruled_out, axis=1)).all()
    assert (proposals["guess"] != NO_TOKEN).all()
    assert not np.isin(proposals["token"], ruled_out).any()


def test_proposals_follow_the_order_and_settings_of_the_sampled_rows(driver):
    (tokens,) = random_tokens(12)
    (expected,) = driver.logits([tokens])
    sampling = make_sampling(
        2, key=[5, 6], position=[12, 4], temperature=[0.8, 1.5], top_k=[0, 40], top_p=[0.9, 1]
    )
    step = make_step([(tokens, 0, [3])], [11, 3], sampling)
    assert driver.run(step)[0].tobytes() == propose(expected[[11, 3]], sampling).tobytes()


@pytest.mark.parametrize("tokens", [1, 15, 16, 5003])
def test_the_native_screen_changes_no_proposal(tokens, instructions):
    random = np.random.default_rng(0)
    logits = random.normal(0, np.geomspace(0.01, 30, 60)[:, None], (60, tokens)).astype("f4")
    keys = random.integers(0, 2**64, 60, np.uint64)
    sampling = make_sampling(60, key=keys, temperature=0.8, top_p=np.resize([1, 0.9, 0.2], 60))
    with closing(Pool(1, instructions)) as pool:
        screen = Proposer(pool, instructions).screen
    assert propose(logits, sampling, screen=screen).tobytes() == propose(logits, sampling).tobytes()
    weights = np.ones(tokens, np.float32)
    assert (
        screen(keys[0], weights, 2.0**25).tolist()
        == screen_tokens(keys[0], weights, 2.0**25).tolist()
    )


def test_a_step_can_be_submitted_before_the_last_is_read(poisoned):
    a, b = random_tokens(5, 3)
    backend = poisoned.backend
    backend.submit(make_step([(a, 0, [0]), ([POISON], 0, [1]), (b, 0, [2])], [4, 5, 8]))
    backend.submit(make_step([([~2], 3, [2]), ([~0], 5, [0]), ([~1], 0, [3])]))
    guesses = backend.collect()["guess"]
    backend.collect()
    ahead = backend.logits()
    assert guesses[1] == NO_TOKEN
    assert guesses[0] != guesses[2]
    waited = poisoned.logits([[*b, guesses[2]], [*a, guesses[0]], [0]], every_row=False)
    assert_same_bits(ahead, np.array(waited))


def test_weights_take_the_room_they_take_in_the_file(tmp_path):
    path = MODELS["many-tiles"](tmp_path / "model.gguf")
    with drive(CpuBackend(), read(path)) as driver:
        assert driver.backend.memory()["weights"] == pytest.approx(path.stat().st_size, rel=0.02)


def test_weights_that_cannot_fit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "available_memory", lambda: 1 << 20)
    with (
        pytest.raises(DeviceError, match=r"weights need 1 MiB.*choose a smaller file"),
        drive(CpuBackend(), read(MODELS["many-tiles"](tmp_path / "model.gguf"))),
    ):
        pass


def test_progress_changes_with_work_and_only_then(driver):
    before = driver.backend.progress()
    assert driver.backend.progress() == before
    driver.logits([[1]])
    assert driver.backend.progress() != before


@pytest.mark.parametrize(
    ("room", "pages"),
    [
        pytest.param(100_000, 4 * 32, id="no more than could be used"),
        pytest.param(200, 50, id="a quarter of the room"),
        pytest.param(40, 32, id="more for one whole context"),
        pytest.param(20, 20, id="no more than fits"),
    ],
)
def test_the_default_cache_size(driver, tiny_model, monkeypatch, room, pages):
    allowed = driver.backend.memory()["weights"] + (room + 0.5) * PAGE_BYTES
    monkeypatch.setattr(cpu, "available_memory", lambda: allowed / 0.9)
    with drive(CpuBackend(), read(tiny_model), sequences=4, kv_tokens=None) as driver:
        assert driver.layout.blocks == pages
        assert driver.backend.memory()["kv_cache"] == pages * PAGE_BYTES
    assert not any(driver.backend.memory().values())


def test_a_cache_that_cannot_fit_is_refused(tiny_model):
    with (
        pytest.raises(DeviceError, match=r"needs 268435456 MiB.*lower --kv-tokens"),
        drive(CpuBackend(), read(tiny_model), kv_tokens=1 << 40),
    ):
        pass


def test_an_allocation_that_fails_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(cpu, "available_memory", lambda: 1 << 62)
    with (
        pytest.raises(DeviceError, match="out of memory for the KV cache"),
        drive(CpuBackend(), read(tiny_model), kv_tokens=1 << 52),  # beyond any address space
    ):
        pass


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_LIMIT_FILES", [tmp_path / "absent", limit])
    limit.write_text("max\n")
    assert memory.available_memory() > 1 << 20
    limit.write_text(f"{1 << 20}\n")  # less than this process already holds
    assert memory.available_memory() == 0
