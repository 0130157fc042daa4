"""A wait on a SimpleQueue that is sure to end."""

from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def get_within(queue: SimpleQueue[T], seconds: float | None) -> T:
    """Returns the next item, or raises Empty after `seconds`. The queue must have one reader.

    CPython's timed `get` first takes the lock that an earlier call left open, and then works out
    the time that remains. If that is negative, it waits for ever. `get_nowait` takes that lock.
    """
    try:
        return queue.get_nowait()
    except Empty:
        pass
    return queue.get(timeout=seconds)
