"""Keeps what was read from files of secrets as new as those files."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from ggufleet.errors import GgufleetError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_SETTLE_SECONDS = 0.2
"""A file that changed more recently than this may be half written."""

_Value = TypeVar("_Value")


class Reloading(Generic[_Value]):
    """The result of `load`, which reads `paths` and may raise GgufleetError.

    The first load raises. After a later one fails, the old value stays and the log says why. Files
    are looked at when the value is asked for, at most once a second. Any thread may ask.
    """

    def __init__(self, load: Callable[[], _Value], *paths: Path | None) -> None:
        self._load = load
        self._paths = [path for path in paths if path]
        self._lock = threading.Lock()
        self._stamps = list(map(_stamp, self._paths))
        self._value = load()
        self._due = time.monotonic() + _CHECK_SECONDS

    def get(self) -> _Value:
        if time.monotonic() >= self._due:
            with self._lock:
                self._due = time.monotonic() + _CHECK_SECONDS
                self.reload()
        return self._value

    def reload(self) -> None:
        """Look at the files now. Call this only where no other thread asks for the value."""
        stamps = list(map(_stamp, self._paths))
        if stamps == self._stamps:
            return
        if any(abs(time.time() - changed) < _SETTLE_SECONDS for changed, *_ in stamps):
            self._due = time.monotonic() + _SETTLE_SECONDS
            return
        self._stamps = stamps
        try:
            self._value = self._load()
        except GgufleetError as error:
            log.warning("%s. What was read before stays in use", error)
        else:
            log.info("read %s again", " and ".join(map(str, self._paths)))


def _stamp(path: Path) -> tuple[float, int, int]:
    """This follows links, since Kubernetes renews a secret by pointing one at a new folder."""
    try:
        status = path.stat()
    except OSError:
        return 0.0, 0, 0
    return status.st_ctime, status.st_ino, status.st_size
