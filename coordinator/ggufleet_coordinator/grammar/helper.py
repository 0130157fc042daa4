"""Runs work whose cost a caller controls in a process of its own.

llguidance's limits do not cover all of compiling: a long chain of rules overflows its stack, and
some small grammars take minutes. Validating against a schema can take as long. A thread can be
neither stopped nor survived, and a process can.
"""

import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

MAX_SECONDS = 1.0
"""This is processor time, so that the verdict does not depend on the load."""

_STACK_BYTES = 2**20
"""The coordinator's threads have at least twice this, so what fits here fits there."""

_MEMORY_BYTES = 2**31


class TooSlowError(Exception):
    """The work took more than MAX_SECONDS."""


class TooLargeError(Exception):
    """The work ran out of stack or memory."""


class Helper:
    """Asks questions of a module that calls `serve` when it is run. Use it from one thread.

    The process starts when it is first needed, and again after it has died.
    """

    def __init__(self, module: str, *setup: object) -> None:
        self._module, self._setup = module, setup
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, *question: object) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It ends with its input, not with a terminal's Ctrl-C.
            )
            _exchange(self._process, self._setup)
        try:
            return _exchange(self._process, question)
        except EOFError:
            timed_out = self._process.wait() == -signal.SIGPROF
            raise (TooSlowError if timed_out else TooLargeError) from None


def serve(start: Callable[..., Callable[..., object]]) -> None:
    """Is the helper's main function. `start` takes the setup and returns what answers questions."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_all, args=[start]).start()


def _answer_all(start: Callable[..., Callable[..., object]]) -> None:
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    answer = start(*pickle.load(questions))
    _send("ready", answers)
    while True:
        try:
            question = pickle.load(questions)
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        result = answer(*question)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(result, answers)


def _exchange(process: "subprocess.Popen[bytes]", message: object) -> Any:
    assert process.stdin
    assert process.stdout
    _send(message, process.stdin)
    return pickle.load(process.stdout)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
