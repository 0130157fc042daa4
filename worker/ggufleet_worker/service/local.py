"""Serves the coordinator that was started beside this worker, over a Unix socket."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

from ggufleet.rpc.local import Frames, frame, is_own
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse
from ggufleet_worker.service.attach import WorkerService

log = logging.getLogger(__name__)

_READ_BYTES = 2**16


class LocalServer:
    """Serves one stream at a time. Start it once the service has its engine."""

    def __init__(self, service: WorkerService) -> None:
        self._service = service
        self._sockets: list[socket.socket] = []
        """The listener, and any stream."""
        self._thread = threading.Thread(target=self._accept, name="local", daemon=True)

    def start(self, name: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(name)
            listener.listen()
        except OSError as error:
            listener.close()
            log.warning("cannot open a local socket, so requests take gRPC's longer way: %s", error)
            return
        self._sockets.append(listener)
        self._thread.start()

    def stop(self, seconds: float) -> None:
        """Take no more streams. Give the present one so long to end, and then cut it."""
        if self._thread.is_alive():
            _shut(self._sockets[0], socket.SHUT_RDWR)
            self._thread.join(seconds)
            for connected in self._sockets[1:]:
                _shut(connected, socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._sockets[0] as listener, suppress(OSError):
            while True:
                with listener.accept()[0] as connected:
                    if is_own(connected):
                        self._sockets[1:] = [connected]
                        self._serve(connected)

    def _serve(self, connected: socket.socket) -> None:
        read, events = self._service.open("a local socket", may_finish=True)
        writer = threading.Thread(target=_write, args=[connected, events], daemon=True)
        writer.start()
        read(_requests(connected))
        writer.join()


def _requests(connected: socket.socket) -> Iterator[AttachRequest]:
    frames = Frames()
    with suppress(OSError):
        while data := connected.recv(_READ_BYTES):
            yield from map(AttachRequest.FromString, frames.feed(data))


def _write(connected: socket.socket, events: Iterator[AttachResponse]) -> None:
    try:
        with suppress(OSError):
            for event in events:
                connected.sendall(frame(event.SerializeToString()))
    finally:
        # The coordinator hangs up next. If its writes failed, it would drop our last events unread.
        _shut(connected, socket.SHUT_WR)


def _shut(each: socket.socket, how: int) -> None:
    with suppress(OSError):  # It may be closed already.
        each.shutdown(how)
