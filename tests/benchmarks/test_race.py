import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.contender import run_cases
from benchmarks.scoreboard import draw_chart

ROOT = Path(__file__).parents[2]

# Stands in for the peer, at 100 tokens a second. It dies in tg2 and hangs in tg3.
PEER = f"""#!{sys.executable}
import sys, time
print("a.gguf on cpu (peer 1.0), ready in 0.1 s", flush=True)
for case in sys.argv[-1].split(","):
    if case == "tg2":
        sys.exit(1)
    if case == "tg3":
        time.sleep(60)
    print(case, "100.0", flush=True)
"""


@pytest.fixture
def peer(tmp_path):
    path = tmp_path / "peer"
    path.write_text(PEER)
    path.chmod(0o755)
    return str(path)


def race(*arguments):
    command = [sys.executable, "-m", "benchmarks.race", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def test_a_race_goes_on_past_failures_and_can_be_redrawn(tiny_model, peer, tmp_path):
    shutil.copy(tiny_model, tmp_path / "8b-Q8_0.gguf")
    (tmp_path / "1b-Q8_0.gguf").write_text("damaged")
    saved = tmp_path / "out" / "race.json"
    flags = "--device cpu --repeats 1 --files 1b-Q8_0,8b-Q8_0 --cases tg2,tg1"
    raced = race(*flags.split(), "--folder", tmp_path, "--peer-python", peer, "--json", saved)

    assert raced.returncode == 1
    results = json.loads(saved.read_text())
    assert results["peer"] == "peer 1.0"
    assert [(bool(row["ours"]), row["peer"], row["bar"]) for row in results["rows"]] == [
        (False, None, None),
        (False, None, 1.6),
        (True, None, None),
        (True, 100, 1.3),
    ]
    ours = results["rows"][-1]["ours"]
    assert f"| 8b Q8_0 | tg1 | {ours:,.0f} | 100 | {ours / 100:.2f} | 1.3 |" in raced.stdout
    assert race("--redraw", saved).stdout == raced.stdout


def test_a_case_that_hangs_is_given_up(peer):
    assert run_cases("peer", [peer], ["tg3", "tg1"], "cpu", 2).rates == {"tg3": None, "tg1": 100}


def test_a_peer_on_the_cpu_is_no_match_for_a_gpu(peer):
    assert run_cases("peer", [peer], ["tg1"], "cuda", 60).rates == {"tg1": None}


def test_the_chart_shows_each_ratio(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [
        {"file": "8b-F16", "case": "tg1", "ours": 123.0, "peer": 100.0, "bar": 1.05},
        {"file": "8b-F16", "case": "tg8", "ours": None, "peer": None, "bar": None},
    ]
    results = dict.fromkeys(["date", "gpu", "driver", "version", "peer"], "x") | {"rows": rows}
    path = tmp_path / "race.svg"
    draw_chart(results, path)
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert all(text in path.read_text() for text in ("8b F16", "1.23", "failed"))


def test_llama_cpp_is_timed(tiny_model):
    pytest.importorskip("llama_cpp")
    command = [sys.executable, "-m", "benchmarks.peer", str(tiny_model), "--repeats", "1"]
    assert all(run_cases("peer", command, ["pp16", "tg2"], "cpu", 60).rates.values())
