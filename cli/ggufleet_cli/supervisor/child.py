"""A worker or a coordinator in a process of its own, which cannot outlive its parent.

The two share one socket. The parent sends the settings and nothing more, so the child's next read
ends only when the parent does. The child sends its addresses when it is ready, and its error if it
fails.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ggufleet.errors import GgufleetError
from ggufleet_cli.logs import LogStyle, explain
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.rpc.server import Addresses

_EXIT_SECONDS = 5.0
_INSIST_SECONDS = 0.5


class Child:
    """The parent's handle on a child. `select` finds it readable when `receive` would not block."""

    def __init__(
        self, name: str, settings: WorkerSettings | CoordinatorSettings, logs: LogStyle
    ) -> None:
        self.name = name
        self.addresses: Addresses | None = None
        """It is set once the child has reported that it is ready."""
        self._socket, theirs = Pipe()
        with theirs:
            # A new interpreter, because neither CUDA nor gRPC survives a fork. It gets a session
            # of its own, so that Ctrl-C reaches the parent alone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._socket.send((name, settings, logs))

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> None:
        """Wait for the child's next message. If it ended, raise the cause as a GgufleetError."""
        try:
            message = self._socket.recv()
        except (EOFError, ConnectionError):
            raise GgufleetError(f"{self.name} {_ending(self._process.wait())}") from None
        if isinstance(message, GgufleetError):
            raise message
        self.addresses = message

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Ask the child to end, and kill it if it takes too long or the wait is interrupted.

        It is asked again after `grace_seconds`, or a worker might wait for a coordinator to return.
        """
        try:
            for seconds in (grace_seconds + _INSIST_SECONDS, _EXIT_SECONDS - _INSIST_SECONDS):
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(seconds)
        finally:
            self._process.kill()
            self._process.wait()
            self._socket.close()


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = "; the machine may have run out of memory" if status == -signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"


def _end_with(parent: Connection) -> None:
    parent.poll(None)
    os._exit(1)


def _serve(parent: Connection) -> None:
    name, settings, logs = parent.recv()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    logs.apply(name)
    try:
        if isinstance(settings, WorkerSettings):
            from ggufleet_worker.server import run_worker

            run_worker(settings, parent.send)
        else:
            from ggufleet_coordinator.server import run_coordinator

            run_coordinator(settings, parent.send)
    except GgufleetError as error:
        parent.send(error)
    except Exception as error:
        parent.send(GgufleetError(explain(error)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        _serve(Connection(os.dup(0)))
