"""Times a short piece of work, without its waits for a core or for the GIL."""

import time

_TICK_SECONDS = 0.01
"""The step of a thread's clock where the kernel only samples what runs, as gVisor does."""


def _uncounted_seconds() -> float:
    """What a thread's clock may have yet to count. Such a kernel still claims nanoseconds."""
    return 0.0 if len({time.thread_time() for _ in range(100)}) > 2 else _TICK_SECONDS


_UNCOUNTED_SECONDS = _uncounted_seconds()


class Stopwatch:
    """Starts when it is made, and is read on the same thread.

    A clock that ticks would charge most work nothing, and now and then a whole tick. There this
    goes by the time that has passed, and so counts a wait too, but for no more than a tick or two.
    """

    def __init__(self) -> None:
        self._began, self._used = time.perf_counter(), time.thread_time()

    def seconds(self) -> float:
        used = time.thread_time() - self._used
        return min(used + _UNCOUNTED_SECONDS, time.perf_counter() - self._began)
