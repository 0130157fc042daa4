"""Turns SIGTERM and SIGINT into a drain and a prompt exit, whatever the main thread is doing."""

import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

_SIGNALS = signal.SIGTERM, signal.SIGINT
_ANNOUNCE_SECONDS = 1.0
_EXIT_SECONDS = 3.5
_POLL_SECONDS = 0.05


class _Stop(BaseException):
    """Not an Exception, so that ordinary handlers let it through."""


@contextmanager
def until_signalled(
    announce: Callable[[], None], finishing: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """At the first signal call `announce`, and leave the block once `finishing` returns False.

    A second signal ends that wait, and none disturbs the clean-up. The process exits if the block
    has not been left, clean-up and all, within a few seconds after the wait.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        if not isinstance(sys.exception(), _Stop):
            announced.wait(_ANNOUNCE_SECONDS)
            if waiting.is_set():  # The listening thread signals again when the wait is over.
                return
            # A finalizer or a callback from C swallows what it is interrupted by, so insist.
            previous.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, stop))
            signal.alarm(1)
            raise _Stop

    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    waiting = threading.Event()
    with _listening(announce, finishing, waiting) as announced:
        try:
            for number in _SIGNALS:
                signal.signal(number, stop)
            yield
        except _Stop:
            pass
        finally:
            if signal.SIGALRM in previous:
                signal.alarm(0)
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def _listening(
    announce: Callable[[], None], finishing: Callable[[], bool], waiting: threading.Event
) -> Iterator[threading.Event]:
    """Hear signals on a thread: Python runs no handler while the main one is in native code."""
    announced, left = threading.Event(), threading.Event()
    reader, writer = socket.socketpair()
    main_thread = threading.get_ident()

    def interrupted() -> bool:
        """Wait a moment for another signal, or for the block to be left."""
        if not select.select([reader], [], [], _POLL_SECONDS)[0]:
            return False
        byte = reader.recv(1)
        return not byte or byte[0] in _SIGNALS

    def listen() -> None:
        with reader:
            if not any(byte[0] in _SIGNALS for byte in iter(lambda: reader.recv(1), b"")):
                return
            announce()
            if finishing():
                waiting.set()
            announced.set()
            log.info("stopping: coordinators have been told to send no more requests")
            if waiting.is_set():
                while finishing() and not interrupted():
                    pass
                waiting.clear()
                if not left.is_set():
                    signal.pthread_kill(main_thread, signal.SIGTERM)
            if not left.wait(_EXIT_SECONDS):
                log.warning("the device is still busy; exiting without waiting for it")
                os._exit(0)

    with writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=listen, name="signals", daemon=True).start()
        try:
            yield announced
        finally:
            signal.set_wakeup_fd(previous)
            left.set()
