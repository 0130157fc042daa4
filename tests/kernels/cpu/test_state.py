"""Slots of recurrent state do what ggufleet.step.STATE says, across passes too."""

import numpy as np
import pytest

from ggufleet.errors import DeviceError
from ggufleet.step import CONV_TAPS, MAX_SNAPSHOTS, NO_SLOT, STATE, STATE_RING
from ggufleet_kernels.cpu import backend as cpu
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cpu.inputs import PASS_ROWS
from tests.driver import drive, make_step
from tests.kernels.cpu.models import MODELS, TOKENS

LENGTH = 2 * PASS_ROWS + 60
LAG = STATE_RING - CONV_TAPS + 1  # the most that a run may end after it settles
SEQUENCE, OTHER = np.random.default_rng(1).integers(0, TOKENS, (2, LENGTH))
OTHERS_SLOT = 7


class Runner:
    """Runs parts of SEQUENCE with any STATE, and checks the logits against one plain run."""

    def __init__(self, driver):
        self._driver = driver
        (self._expected,) = driver.logits([SEQUENCE])
        self._table, self._others_table = driver.page_tables([LENGTH, LENGTH])

    def check(self, start, end, source, position, slot, settle, snapshots=(), behind=0):
        """The run follows `behind` rows of another, which moves the boundaries of its passes."""
        found = self.run(
            SEQUENCE[start:end], start, source, position, slot, settle, snapshots, behind
        )
        assert found.tobytes() == self._expected[start:end].tobytes()

    def run(self, tokens, start, source, position, slot, settle, snapshots=(), behind=0):
        unused = [(NO_SLOT, NO_SLOT)] * MAX_SNAPSHOTS
        runs = [(tokens, start, self._table)]
        states = [(source, position, slot, settle, [*snapshots, *unused][:MAX_SNAPSHOTS])]
        if behind:
            runs.insert(0, (OTHER[:behind], 0, self._others_table))
            states.insert(0, (NO_SLOT, 0, OTHERS_SLOT, behind, unused))
        return self._driver.run(make_step(runs, states=np.array(states, STATE)))[1][behind:]


@pytest.fixture(scope="module", params=["hybrid", "odd-hybrid"])
def runner(request):
    limits = {"batch_tokens": 1024, "sequences": 1024, "state_slots": OTHERS_SLOT + 1}
    with drive(CpuBackend(2), MODELS[request.param](), **limits) as driver:
        yield Runner(driver)


@pytest.mark.parametrize("lag", [0, 1, 5, LAG])
@pytest.mark.parametrize("beyond", [1, 2, 5, LAG, 20])
def test_a_run_may_settle_on_either_side_of_the_end_of_a_pass(runner, lag, beyond):
    end = 30 + beyond
    runner.check(0, end, NO_SLOT, 0, 0, end - lag, behind=PASS_ROWS - 30)
    runner.check(end, end + 9, 0, end - lag, 0, end + 9)


@pytest.mark.parametrize(
    "positions", [(1, 2, 3), (PASS_ROWS - 1, PASS_ROWS, PASS_ROWS + 1), (40, 300, LENGTH - 20)]
)
def test_a_snapshot_starts_many_runs_and_stays_as_it_was(runner, positions):
    snapshots = list(zip(positions, (1, 2, 3), strict=True))
    runner.check(0, LENGTH - 20, NO_SLOT, 0, 0, LENGTH - 20, snapshots)
    for at, slot in snapshots * 2:
        runner.check(at, at + 1, slot, at, 4, at)
        runner.check(at + 1, at + 20, 4, at, 4, at + 20)


def test_tokens_after_the_settled_one_can_be_taken_back(runner):
    runner.check(0, 20, NO_SLOT, 0, 0, 18)
    runner.run(OTHER[:9], 20, 0, 18, 0, 19)
    runner.check(20, 21, 0, 19, 0, 19)
    runner.check(19, 60, 0, 19, 0, 60)


def test_any_lawful_records_give_the_same_bits(runner):
    random = np.random.default_rng(0)
    source, position, start = NO_SLOT, 0, 0
    while start < LENGTH - 30:
        end = start + random.choice([1, 1, 2, 3, 30])
        end = min(end, position + LAG) if end == start + 1 else end
        if end == start:  # the ring is full, so only a longer run may follow
            continue
        settle = random.integers(max(position, end - LAG), end + 1)
        slot = random.choice([0, 1]) if random.random() < 0.3 or source == NO_SLOT else source
        at = random.integers(start + 1, settle + 1) if settle > start else None
        behind = random.choice([0, PASS_ROWS - random.integers(1, 4)])
        runner.check(start, end, source, position, slot, settle, [(at, 2)] * bool(at), behind)
        if at:
            runner.check(at, at + 2, 2, at, 3, at)
        source, position, start = slot, settle, random.integers(max(settle, start), end + 1)


def test_state_is_counted_and_refused_if_it_cannot_fit(monkeypatch):
    model, slot_bytes = MODELS["hybrid"](), 2 * 4 * (4 * 64 * 64 + STATE_RING * (512 + 32 + 32))
    with drive(CpuBackend(1), model, state_slots=5) as driver:
        assert driver.backend.memory()["recurrent_state"] == 5 * slot_bytes
    monkeypatch.setattr(cpu, "available_memory", lambda: 100 * slot_bytes)
    with (
        pytest.raises(DeviceError, match=r"100 slots of recurrent state.*lower --state-slots"),
        drive(CpuBackend(1), model, state_slots=100),
    ):
        pass


def test_state_does_not_take_the_room_that_one_whole_context_needs(monkeypatch):
    model = MODELS["hybrid"]()
    model.context = 1 << 16
    with drive(CpuBackend(1), model, kv_tokens=model.context, state_slots=2) as driver:
        sizes = driver.backend.memory()
    monkeypatch.setattr(cpu, "available_memory", lambda: sizes["weights"] + 3 * sizes["kv_cache"])
    with drive(CpuBackend(1), model, kv_tokens=None) as driver:
        assert driver.layout.tokens >= model.context
