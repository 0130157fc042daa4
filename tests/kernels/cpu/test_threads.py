"""How many threads there are, and how they share work."""

import os
import threading
import time
import weakref
from contextlib import closing

import numpy as np
import pytest

from ggufleet import cores
from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cpu.background import Background
from ggufleet_kernels.cpu.native.instructions import choose_instruction_set
from ggufleet_kernels.cpu.native.ir import I64
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Call, Job, Program, dispatching, load
from ggufleet_kernels.cpu.threads import count_threads
from tests.coordinator.processes import eventually
from tests.driver import drive, read


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Writes files of a host whose 8 cores have two threads each, in a group called pod/box."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({f"cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)})
    write({"cgroup": "1:name=systemd:/\n0::/pod/box"})
    monkeypatch.delenv("GGUFLEET_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_GROUP", tmp_path / "cgroup")
    return write


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "500000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_the_default_is_the_cores_that_a_container_may_use(host, files, expected):
    host(files)
    assert count_threads(None) == expected


def test_only_cores_in_the_affinity_mask_count(host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8})
    assert count_threads(None) == 2


def test_the_argument_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("GGUFLEET_THREADS", "3")
    assert CpuBackend(instructions="portable").description == "cpu (portable, 3 threads)"
    assert CpuBackend(1, "portable").description == "cpu (portable, 1 thread)"


@pytest.mark.parametrize("setting", ["0", "-1", "1.5", "many", "1025", "9" * 5000])
def test_a_count_that_makes_no_sense_is_refused(monkeypatch, setting):
    monkeypatch.setenv("GGUFLEET_THREADS", setting)
    with pytest.raises(DeviceError, match="GGUFLEET_THREADS to a number from 1 to 1024"):
        CpuBackend()


def add_mirrored(task, *, source, target):
    """Each task reads what another wrote in the phase before."""
    index = task.part * task.rows + task.row
    mirrored = source.load(I64, task.rows * 3 - 1 - index)
    target.store(target.load(I64, index) + mirrored, index)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_every_task_runs_once_and_after_the_phase_before(count, own_cache):
    instructions = choose_instruction_set(None)
    a, b = found = np.arange(600).reshape(2, 300)
    expected = found.copy()
    phases = [[Job(Call(add_mirrored, source=x, target=y), 3)] for x, y in [(a, b), (b, a)] * 100]
    program = Program(phases, instructions)
    with closing(Pool(count, instructions)) as pool:
        for rows in [0, 1, 100, 33] * 25:
            pool.run(program, rows)
            x, y = expected[:, : 3 * rows]
            for _ in range(100):
                y += x[::-1]
                x += y[::-1]
            np.testing.assert_array_equal(found, expected)


def count_visit(task, *, visits):
    visits.store(visits.load(I64, task.index) + 1, task.index)


@pytest.mark.parametrize("rows", [1, 5, 100])
def test_one_thread_does_the_stretches_of_those_that_never_come(rows):
    instructions = choose_instruction_set(None)
    parts = [[1], [3, 0, 20], [2, 1], [50]]  # of each job of each phase
    visits = [[np.zeros(count * rows, np.int64) for count in phase] for phase in parts]
    phases = [[Job(Call(count_visit, visits=v), len(v) // rows) for v in each] for each in visits]
    program = Program(phases, instructions)
    call, _ = dispatching(program.table(rows), threads=16)
    load(call.kernel, instructions)(call.slots.ctypes.data, 0, rows, 0)
    assert all((each == 1).all() for phase in visits for each in phase)


def test_runs_that_are_started_ahead_go_in_order_and_are_then_let_go():
    instructions = choose_instruction_set(None)
    a, b = found = np.arange(60).reshape(2, 30)
    x, y = expected = found.copy()
    programs = [
        Program([[Job(Call(add_mirrored, source=source, target=target), 3)]], instructions)
        for source, target in [(a, b), (b, a)]
    ]
    with closing(Background(3, instructions)) as threads:
        call, counters = dispatching(programs[0].table(0), 3)
        threads.post(call, counters, 0)
        first = weakref.ref(call)
        del call
        for _ in range(500):
            for program in programs:
                threads.start(program, 10)
            y += x[::-1]
            x += y[::-1]
        eventually(lambda: threads.start(programs[0], 0) or first() is None)
    np.testing.assert_array_equal(found, expected)


def test_an_idle_back_end_uses_no_cpu_and_a_closed_one_has_no_threads(tiny_model):
    before = set(threading.enumerate())
    with drive(CpuBackend(3), read(tiny_model)) as driver:
        driver.logits([range(100)])
        helpers = set(threading.enumerate()) - before  # two for kernels, and up to two for NumPy
        clocks = [time.pthread_getcpuclockid(helper.ident) for helper in helpers]
        used = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert 2 <= len(helpers) <= 4
        assert sum(map(time.clock_gettime, clocks)) - used < 0.01
    assert not any(helper.is_alive() for helper in helpers)
