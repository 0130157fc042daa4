"""The reference notices a STATE record that the kernels would follow into wrong results."""

import numpy as np
import pytest

from ggufleet.step import NO_SLOT, STATE
from tests.driver import drive, make_step, read
from tests.families import write_variant
from tests.kernels.cpu.oracle import ReferenceBackend


@pytest.fixture
def run(tmp_path):
    """Runs the positions from `start` to `end`, after 20 tokens that have settled 18 in slot 0."""
    model = read(write_variant(tmp_path / "model.gguf", "qwen3.5"))
    with drive(ReferenceBackend(), model, state_slots=3) as driver:

        def run(start, end, source, position, slot, settle, snapshot=(0, NO_SLOT)):
            record = source, position, slot, settle, [snapshot, (0, NO_SLOT), (0, NO_SLOT)]
            runs = [(range(start, end), start, range(4))]
            return driver.run(make_step(runs, states=np.array([record], STATE)))[1]

        run(0, 20, NO_SLOT, 0, 0, 18, snapshot=(16, 1))
        yield run


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ((20, 21, NO_SLOT, 18, 0, 18), "without a source"),
        ((20, 21, 0, 18, NO_SLOT, 18), "needs a slot"),
        ((17, 19, 0, 18, 0, 18), "starts at its position or later"),
        ((20, 21, 0, 18, 0, 17), "settles between"),
        ((20, 32, 0, 18, 0, 18), "must fit the ring"),
        ((20, 24, 0, 18, 0, 22, (23, 2)), "snapshots lie"),
    ],
)
def test_a_record_that_breaks_a_rule_is_an_error(run, arguments, rule):
    with pytest.raises(ValueError, match=rule):
        run(*arguments)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_inputs_that_a_slot_does_not_promise_are_nan(run):
    assert np.isfinite(run(16, 18, 1, 16, 2, 16)).all()
    assert np.isnan(run(17, 18, 1, 16, 2, 16)).all()
