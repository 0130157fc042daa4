"""A loopback TCP proxy whose link can be cut, for tests and benchmarks of faults."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Leads to the first of `targets` that takes a connection. With none it hangs up."""

    def __init__(self, *targets: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self.targets = list(targets)
        self.silent = False
        """While this is set, bytes and hang-ups vanish."""
        self.dials = 0
        self._ends: list[socket.socket] = []
        self._listener = socket.create_server((host, port))
        self.port: int = self._listener.getsockname()[1]
        self.address = f"{host}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self) -> None:
        """Hang up on both ends of every connection."""
        ends, self._ends = self._ends, []
        for end in ends:
            _hang_up(end)
            end.close()

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()
        self.reset()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.dials += 1
                if not (far := self._dial()):
                    near.close()
                    continue
                self._ends += near, far
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _dial(self) -> socket.socket | None:
        for target in self.targets:
            host, _, port = target.rpartition(":")
            with suppress(OSError):
                return socket.create_connection((host, int(port)))
        return None

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                if not self.silent:
                    sink.sendall(data)
        if not self.silent:
            _hang_up(sink)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
