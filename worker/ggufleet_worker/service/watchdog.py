"""Ends a worker whose engine hangs, so that its sequences go on elsewhere."""

import faulthandler
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ggufleet_worker.engine.engine import Engine

log = logging.getLogger(__name__)

_LOOKS = 25  # in the time allowed
_CLOSING_SECONDS = 5
_STDERR = 2


@contextmanager
def watched(engine: Engine, patience: float, close: Callable[[], None]) -> Iterator[None]:
    """If the engine has work but makes no progress for `patience` s, call `close` and exit with 1.

    The engine's thread is stuck by then, so nothing can be raised in it or cleaned up after it.
    """
    done = threading.Event()

    def watch() -> None:
        seen, looks = None, 0
        while looks < _LOOKS - 1:  # the stall began before the last look that saw progress
            # A call that hangs with the GIL stops this thread too, but not faulthandler's.
            faulthandler.dump_traceback_later(patience + _CLOSING_SECONDS, exit=True, file=_STDERR)
            if done.wait(patience / _LOOKS):
                faulthandler.cancel_dump_traceback_later()
                return
            progress = engine.rounds, engine.backend.progress()
            looks = 0 if engine.idle or progress != seen else looks + 1
            seen, engine.stalled_seconds = progress, looks * patience / _LOOKS
        log.error(
            "a step has made no progress for %g s; check the device, or raise --step-stall-seconds",
            patience,
        )
        close()
        os._exit(1)

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
