import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_each_kind_of_case_is_timed_and_a_refused_one_says_why(served):
    flags = "--vocabulary", "256", "--cases", "16+1x1,16+8x2s,16+8x2j,600+8x1"
    command = [sys.executable, "-m", "benchmarks.http_bench", served.url.rpartition(":")[2], *flags]
    row = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert all(row[case] > 0 for case in ("16+1x1", "16+8x2s", "16+8x2j"))
    assert row["600+8x1"].count("400: ") == 1


def test_the_way_is_a_request_less_a_step(served):
    port = served.url.rpartition(":")[2]
    command = [sys.executable, "-m", "benchmarks.round_trip", port, "--rounds", "1"]
    row = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert row["port"] == int(port)
    assert row["request_ms"] > 0
    assert row["way_ms"] == pytest.approx(row["request_ms"] - row["step_ms"], abs=0.02)
