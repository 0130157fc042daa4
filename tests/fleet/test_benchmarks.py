"""Short runs of the fleet's benchmarks, as their users start them."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.chaos import FAULTS
from tests.tiny import write_tiny_model


def run(benchmark, flags):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", *flags.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def table(output):
    _, *rows = (line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| "))
    return rows


def test_a_stream_outlives_its_worker(tmp_path):
    model = write_tiny_model(tmp_path / "tiny.gguf", context=4096)
    lines = run("failover", f"--device cpu --file {model} --kill-at 100 --then 2000").splitlines()
    assert lines[-2:] == ["tokens: identical, of 2,100", "log-probabilities: identical, of 2,100"]


def test_no_stream_is_lost_or_changed_by_any_kind_of_fault():
    output = run("chaos", "--streams 40 --faults 8 --processes 2 --seed 0")
    moved = {kind: int(streams) for kind, _, streams, *_ in table(output)}
    assert list(moved) == list(FAULTS)
    assert min(moved.values()) > 0
    assert re.search(r"ends: \d+ end_of_turn, \d+ length, \d+ stop\n", output)
    assert re.search(r"in rollouts: [1-9]\d* streams on the old file", output)
    assert output.endswith("\n0 lost, 0 different\n")


def test_simulated_workers_are_labelled_and_serve_both_protocols():
    output = run("scaling", "grpc:2x8 http:2x8 --vocabulary= --clients 2 --seconds 0.5")
    assert output.startswith("SIMULATED")
    rows = table(output)
    assert [row[0] for row in rows] == ["grpc:2x8", "http:2x8"]
    assert all(int(row[1].replace(",", "")) > 0 for row in rows)
