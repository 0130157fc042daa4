"""Reads a chat's turns from standard input, with editing, pasting and history at a terminal."""

import json
import logging
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click
import platformdirs

log = logging.getLogger(__name__)

_HISTORY_TURNS = 1000
_PASTE_SECONDS = 0.05
"""Nobody types a key this soon after Enter, so what comes by then is the rest of a paste."""


def read_turns(*, keep_history: bool) -> Iterator[str]:
    """Yield a turn for each line, or at a terminal for each pasted block."""
    at_terminal = sys.stdin.isatty()
    editor = None
    if at_terminal and sys.stdout.isatty():
        with suppress(ImportError):  # Some builds of Python have no readline.
            editor = _Editor(keep_history)
    while True:
        if at_terminal and not editor:  # input() would write its prompt among the answers.
            click.echo("> ", err=True, nl=False)
        try:
            lines = [input("> " if editor else "")]
            # A terminal without bracketed paste sends the lines of a block as if they were typed.
            while at_terminal and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                try:
                    lines.append(input())
                except EOFError:
                    yield "\n".join(lines)
                    raise
        except UnicodeDecodeError:
            click.echo(f"refused: the line is not {sys.stdin.encoding} text", err=True)
            continue
        except EOFError:
            if at_terminal:
                click.echo(err=True)
            return
        turn = "\n".join(lines)
        if editor and turn.strip():
            editor.remember(turn)
        yield turn


class _Editor:
    """Sets up readline, which input() then uses.

    The history file has a JSON string a line, because readline's own would split a pasted turn.
    """

    def __init__(self, keep_history: bool) -> None:
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
            readline.parse_and_bind("tab: self-insert")
        readline.set_auto_history(False)
        self._recall = readline.add_history
        self._path: Path | None = None
        if keep_history:
            self._path = platformdirs.user_state_path("ggufleet") / "history.jsonl"
            with suppress(OSError):
                for line in self._path.read_bytes().splitlines()[-_HISTORY_TURNS:]:
                    with suppress(ValueError, TypeError):  # A crash may have cut the line short.
                        self._recall(json.loads(line))

    def remember(self, turn: str) -> None:
        self._recall(turn)
        if not self._path:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(
                self._path, "a", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                print(json.dumps(turn), file=file)
        except OSError as error:
            log.warning("cannot keep the history in %s: %s", self._path, error.strerror)
            self._path = None
