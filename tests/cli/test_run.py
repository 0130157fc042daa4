import json
import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from ggufleet import Client
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings
from tests.cli.command import COMMAND, environment, ggufleet, gone, running
from tests.coordinator.processes import eventually

SPEED = r"\[(\d+) tokens in, .*; (\d+) out"


def press_ctrl_c(command):
    os.killpg(command.process.pid, signal.SIGINT)


def test_stdout_holds_the_answer_alone_and_a_seed_repeats_it(endless_model):
    arguments = "run", endless_model, "-p", "abc", "--max-tokens", 20
    out, err = ggufleet(*arguments, "--seed", 0)
    assert out.removesuffix("\n").isalpha()
    device, speed = err.splitlines()
    assert device.startswith("endless on cpu")
    assert "20 out at" in speed
    assert speed.endswith("seed 0; stopped by --max-tokens]")
    # This model's template adds nothing to a message.
    assert ggufleet(*arguments, "--raw", GGUFLEET_SEED="0")[0] == out


def test_a_template_from_a_file_replaces_the_models(endless_model, tmp_path):
    (tmp_path / "thrice.jinja").write_text("{{ messages[0]['content'] * 3 }}")
    arguments = "-p", "QQ", "--max-tokens", 1, "--chat-template", tmp_path / "thrice.jinja"
    assert "[6 tokens in" in ggufleet("run", endless_model, *arguments)[1]


def test_a_chat_keeps_its_history_past_a_refusal_until_cleared(endless_model):
    arguments = "--max-tokens", 3, "--context", 64, "--system", "ZZ", "--temperature", 0
    with running("run", endless_model, *arguments) as chat:
        for line in ("Q", "X" * 100, "", "QQ", "/clear", "Q"):
            chat.type(line)
        out, _ = chat.process.communicate()
        first, _, again = out.decode().splitlines()
        assert first == again
        counts = [int(chat.logged(SPEED, turn)[0]) for turn in (1, 2, 3)]
        assert counts[0] == counts[2] == len("ZZQ")
        assert len("ZZQQQ") < counts[1] <= len(f"ZZQ{first}QQ")
        assert chat.log().count("refused: the prompt has") == 1
        assert chat.process.returncode == 0


def test_ctrl_c_stops_an_answer_in_a_chat_and_leaves_at_the_prompt(endless_model):
    with running("run", endless_model) as chat:
        # A few presses in a hundred come while gRPC holds a lock, which must not stay held.
        for turn in range(100):
            chat.type("Q" if turn % 2 else "/clear\nQ")
            assert chat.process.stdout.read(1).isalpha()
            press_ctrl_c(chat)
            assert chat.process.stdout.readline().endswith(b"\n")
        chat.type("X" * 40_000)
        assert int(chat.logged(r"refused: the prompt has (\d+)")) >= 40_004  # both turns are kept
        children = chat.children()
        press_ctrl_c(chat)
        assert chat.process.wait() == 130
        assert gone(children)
        assert len(chat.log().strip().splitlines()) == 2


def test_ctrl_c_ends_the_answer_to_a_prompt_and_says_so_in_the_status(endless_model):
    with running("run", endless_model, "-p", "Q") as run:
        assert run.process.stdout.read(1).isalpha()
        press_ctrl_c(run)
        assert run.process.stdout.read().endswith(b"\n")
        assert run.process.wait() == 130
        assert len(run.log().strip().splitlines()) == 1


@contextmanager
def terminal_chat(address, **variables):
    """Yields a function that types keys, and returns what is shown up to the next prompt."""
    ours, terminal = pty.openpty()
    command = [COMMAND, "run", "--address", address, "--max-tokens", "1"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with (
        open(ours, "r+b", buffering=0) as screen,
        subprocess.Popen(command, env=environment(TERM="xterm", **variables), **streams) as chat,
    ):
        os.close(terminal)

        def press(keys):
            screen.write(keys)
            seen = b""
            while not re.search(rb"(tokens in|/help|/exit).*> $", seen, re.DOTALL):
                seen += screen.read(1)
            return seen

        try:
            press(b"")
            yield press
            screen.write(b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()


def test_a_terminal_edits_pastes_and_remembers(served, tmp_path):
    with terminal_chat(served.grpc, XDG_STATE_HOME=str(tmp_path)) as press:
        press(b"QQ\x01\x04\r")  # Go to the start, and delete a letter.
        assert b"forget the conversation" in press(b"/help\r")
        press(b"A\r\tB\rC\r")
        press(b"\x1b[200~D\r\rE\x1b[201~\r")
    history = tmp_path / "ggufleet/history.jsonl"
    turns = ["Q", "/help", "A\n\tB\nC", "D\n\nE"]
    assert list(map(json.loads, history.read_text().splitlines())) == turns
    assert history.stat().st_mode & 0o077 == 0

    with terminal_chat(served.grpc, XDG_STATE_HOME=str(tmp_path)) as press:
        press(b"\x1b[A\r")
    with terminal_chat(served.grpc, XDG_STATE_HOME=str(tmp_path), GGUFLEET_HISTORY="0") as press:
        press(b"secret\r")
    assert list(map(json.loads, history.read_text().splitlines())) == [*turns, turns[-1]]


def test_a_fleet_answers_a_whole_file_or_pipe(served, tmp_path):
    with Client(served.grpc) as client:
        reply = client.chat("Two\nlines\n", temperature=0, max_tokens=9)
    (tmp_path / "prompt").write_bytes(b"\xef\xbb\xbfTwo\r\nlines\r\n")
    flags = "--temperature", 0, "--max-tokens", 9, "--prompt-file"
    for out, err in (
        ggufleet("run", "--address", served.grpc, *flags, tmp_path / "prompt"),
        ggufleet("run", "tiny", *flags, "-", input=b"Two\nlines\n", GGUFLEET_ADDRESS=served.grpc),
    ):
        assert out == reply.text + "\n"
        assert f"[{reply.finish.prompt_tokens} tokens in" in err
    _, err = ggufleet("run", "other", "--address", served.grpc, "-p", "Q", status=1)
    assert "serves tiny; give one of those names" in err


def test_a_file_runs_here_although_the_variable_names_a_fleet(served, endless_model):
    _, err = ggufleet(
        "run", endless_model, "-p", "Q", "--max-tokens", 1, GGUFLEET_ADDRESS=served.grpc
    )
    assert err.startswith("endless on cpu")


def test_the_default_model_runs_here_although_the_variable_names_a_fleet(served, tmp_path):
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    _, err = ggufleet("run", "-p", "Q", status=1, GGUFLEET_ADDRESS=served.grpc, **offline)
    assert "SmolLM2" in err


def test_a_closed_pipe_is_quiet(endless_model):
    with running("run", endless_model, "-p", "Q") as run:
        run.process.stdout.read(1)
        children = run.children()
        run.process.stdout.close()
        assert run.process.wait() == 1
        assert gone(children)
        assert len(run.log().splitlines()) == 1


def test_ctrl_c_while_starting_is_quiet(endless_model):
    with running("run", endless_model, "-p", "Q") as run:
        eventually(lambda: len(run.children()) >= 2)
        children = run.children()
        press_ctrl_c(run)
        assert run.process.wait() == 130
        assert gone(children)
        assert len(run.log().strip().splitlines()) <= 1


@pytest.mark.parametrize("count", [1, 2], ids=["worker", "coordinator"])
def test_ctrl_c_as_a_child_is_spawned_leaves_none_behind(endless_model, monkeypatch, count):
    spawned, spawn = [], subprocess.Popen

    def interrupted(*arguments, **options):
        spawned.append(spawn(*arguments, **options))
        if len(spawned) == count:
            signal.raise_signal(signal.SIGINT)
        return spawned[-1]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    workers = [WorkerSettings(endless_model, "cpu", port=0)]
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it.
    try:
        with pytest.raises(KeyboardInterrupt), LocalFleet(workers, LogStyle("error"), port=0):
            pass
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert [child.returncode for child in spawned] == [-signal.SIGTERM] * count


def test_a_worker_that_dies_is_named(endless_model):
    with running("run", endless_model, "-p", "Q") as run:
        run.process.stdout.read(1)
        [worker] = [child for child in run.children() if child.cmdline()[-1] == "worker 0"]
        worker.kill()
        assert run.process.wait() == 1
        assert run.log().splitlines()[-1].startswith("ggufleet: worker 0 died of signal 9")
