import json
import subprocess
import sys
from pathlib import Path


def test_each_kind_of_case_is_timed_and_a_refused_one_says_why(served):
    flags = "--vocabulary", "256", "--cases", "16+1x1,16+8x2s,16+8x2j,600+8x1"
    command = [sys.executable, "-m", "benchmarks.http_bench", served.url.rpartition(":")[2], *flags]
    row = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert all(row[case] > 0 for case in ("16+1x1", "16+8x2s", "16+8x2j"))
    assert row["600+8x1"].count("400: ") == 1
