"""A CUDA context belongs to one thread, and does not survive a fork."""

import os

import psutil

from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_worker.settings import WorkerSettings
from tests.coordinator.conftest import Launcher

SPY = """
import sys, threading
from ggufleet_kernels.backend import Backend
from ggufleet_kernels.cpu.backend import CpuBackend
def spy(name, method):
    def call(*arguments, **more):
        if threading.current_thread() is threading.main_thread():
            print("owner calls", name, file=sys.stderr)
        else:
            print("stranger calls", name, file=sys.stderr)
        return method(*arguments, **more)
    setattr(CpuBackend, name, call)
for name, member in vars(Backend).items():
    if callable(member) and not name.startswith("_") and name != "progress":
        spy(name, getattr(CpuBackend, name))
"""
"""`progress` is for the watchdog's thread, and so leaves the device alone."""


def test_only_the_main_thread_calls_the_back_end(tiny_model):
    with Launcher() as launch:
        worker = launch.worker(tiny_model, prelude=SPY)
        launch.coordinator(worker).client.generate("x", max_tokens=4)
        assert worker.metric("prompt_tokens_total") == 1
        worker.process.terminate()
        assert worker.process.wait(20) == 0
        log = worker.log()
    assert all(f"owner calls {name}" in log for name in ("upload", "submit", "memory", "close"))
    assert "stranger" not in log


def test_a_worker_is_a_new_program_and_no_fork(tiny_model):
    child = Child("worker", WorkerSettings(tiny_model, "cpu", port=0), LogStyle())
    try:
        child.receive()
        assert psutil.Process(child.pid).cmdline() != psutil.Process(os.getpid()).cmdline()
    finally:
        child.stop()
