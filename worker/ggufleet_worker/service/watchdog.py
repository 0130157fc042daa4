"""Ends a worker whose engine hangs, so that its sequences go on elsewhere.

It counts looks and not seconds, so the time for which the whole process is stopped is no stall.
"""

import ctypes
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ggufleet_worker.engine.base import BaseEngine
from ggufleet_worker.service import gil_watchdog

log = logging.getLogger(__name__)

_LOOKS = 25  # in the time allowed
_CLOSING_SECONDS = 5
_STDERR = 2


@contextmanager
def watched(engine: BaseEngine, patience: float, close: Callable[[], None]) -> Iterator[None]:
    """If the engine has work but makes no progress for `patience` s, call `close` and exit with 1.

    The engine's thread is stuck by then, so nothing can be raised in it or cleaned up after it.
    """
    done = threading.Event()

    def watch(beat: Callable[[], None]) -> None:
        seen, looks = None, 0
        while looks < _LOOKS - 1:  # the stall began before the last look that saw progress
            beat()
            if done.wait(patience / _LOOKS):
                return
            progress = engine.progress()
            looks = 0 if engine.idle or progress != seen else looks + 1
            seen, engine.stalled_seconds = progress, looks * patience / _LOOKS
        log.error(
            "a step has made no progress for %g s; check the device, or raise --step-stall-seconds",
            patience,
        )
        close()
        os._exit(1)

    with _gil_watched(patience + _CLOSING_SECONDS) as beat:
        thread = threading.Thread(target=watch, args=[beat], name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextmanager
def _gil_watched(seconds: float) -> Iterator[Callable[[], None]]:
    """Print every thread's stack and exit unless what this yields is called every `seconds`.

    A call that hangs with the GIL stops every Python thread, so another process keeps the time.
    The timer of faulthandler would not do, since it runs on while the process is stopped.
    """
    # The signal's handlers need no GIL: faulthandler's, and then libc's _exit, which takes the
    # signal's number for its status. That is 1 for SIGHUP, which must stay ignored under nohup.
    previous = signal.getsignal(signal.SIGHUP)
    number = signal.SIGHUP if previous is signal.SIG_DFL else signal.SIGUSR2
    libc = ctypes.CDLL(None)
    libc.signal(number, libc._exit)
    faulthandler.register(number, file=_STDERR, chain=True)
    arguments = map(str, (os.getpid(), int(number), seconds))
    watchdog = subprocess.Popen(
        [sys.executable, "-I", "-S", gil_watchdog.__file__, *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the worker alone.
    )
    assert watchdog.stdin
    pipe = watchdog.stdin.fileno()
    os.set_blocking(pipe, False)

    def beat() -> None:
        with suppress(OSError):  # A worker serves on without a watchdog that was killed.
            os.write(pipe, b".")

    with watchdog:
        try:
            yield beat
        finally:
            watchdog.kill()
            faulthandler.unregister(number)
            signal.signal(number, signal.SIG_DFL)
