"""What work is charged, whether a thread's clock is exact or ticks. The clocks are the test's."""

import pytest

from ggufleet_coordinator import stopwatch
from ggufleet_coordinator.grammar.constraint import Branch, Constraint

TICK = 0.01
READING_SECONDS = 1e-7


class Clocks:
    def __init__(self, monkeypatch, tick):
        self.tick, self.used, self.waited = tick, 0.0, 0.0
        monkeypatch.setattr(stopwatch, "time", self)
        monkeypatch.setattr(stopwatch, "_UNCOUNTED_SECONDS", stopwatch._uncounted_seconds())

    def thread_time(self):
        self.used += READING_SECONDS
        return self.used // self.tick * self.tick

    def perf_counter(self):
        return self.used + self.waited


@pytest.mark.parametrize(("tick", "charged"), [(1e-9, 0.001), (TICK, TICK)])
def test_a_long_wait_is_charged_a_tick_at_most(monkeypatch, tick, charged):
    clocks, watch = Clocks(monkeypatch, tick), stopwatch.Stopwatch()
    clocks.used += 0.001
    clocks.waited += 5
    assert watch.seconds() == pytest.approx(charged, rel=0.01)


@pytest.mark.parametrize("tick", [1e-9, TICK])
@pytest.mark.parametrize(("seconds", "answered"), [(0.00005, 1000), (0.001, 200)])
def test_only_a_slow_grammars_checks_are_cut_short(monkeypatch, tick, seconds, answered):
    class Working(Branch):
        def allows(self, token):
            clocks.used += seconds
            return True

    clocks, constraint = Clocks(monkeypatch, tick), Constraint([Working()], 32)
    assert sum(constraint.allows(0) for _ in range(1000)) == pytest.approx(answered, abs=3)
