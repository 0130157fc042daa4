"""A small process that signals its worker once that stops writing to this one's standard input.

    python gil_watchdog.py PID SIGNAL SECONDS

It imports little, to start fast and stay small. It ends when the worker does.
"""

import os
import select
import sys

_LOOK_SECONDS = 0.25


def watch(pid: int, number: int, seconds: float) -> None:
    """It counts looks, so a pause of the whole container or machine costs only one."""
    looks = 0
    while looks * _LOOK_SECONDS < seconds:
        if select.select([0], [], [], _LOOK_SECONDS)[0]:
            if not os.read(0, 4096):
                return
            looks = 0
        elif not _is_stopped(pid):
            looks += 1
    os.kill(pid, number)


def _is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. Only Linux tells."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
