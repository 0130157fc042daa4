"""The processes that a benchmark starts beside its coordinators."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ggufleet.errors import GgufleetError

PATIENCE_SECONDS = 120

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.loads", "benchmarks.simulated"])


class Helper:
    """A process that runs `main(pipe, *arguments)`, and ends when this one does."""

    def __init__(self, stack: ExitStack, main: Callable[..., None], *arguments: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        process = _CONTEXT.Process(target=_help, args=[main, theirs, *arguments])
        process.start()
        theirs.close()
        stack.callback(self._pipe.close)
        stack.callback(process.join)
        stack.callback(process.kill)
        assert process.pid
        self.pid = process.pid

    def send(self, command: object) -> None:
        self._pipe.send(command)

    def receive(self) -> Any:
        try:
            if self._pipe.poll(PATIENCE_SECONDS):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise GgufleetError("a worker or a client failed; the cause is above") from None
        raise GgufleetError(f"a worker or a client was silent for {PATIENCE_SECONDS} s")


def _help(main: Callable[..., None], *arguments: object) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    main(*arguments)
