"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from ggufleet.errors import DeviceError

MAX_THREADS = 1024

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


def count_threads(chosen: int | None) -> int:
    """Returns `chosen`, or else GGUFLEET_THREADS, or else the cores that a container may use."""
    setting = os.environ.get("GGUFLEET_THREADS", "") if chosen is None else str(chosen)
    if not setting:
        # It is rounded down because, past its quota, every thread of the process is stopped.
        return max(math.floor(min([_cores(), *_quotas()])), 1)
    if not (setting.isdecimal() and len(setting) < 10 and 1 <= int(setting) <= MAX_THREADS):
        raise DeviceError(
            f"cannot run {setting!r:.40} threads; "
            f"set --threads or GGUFLEET_THREADS to a number from 1 to {MAX_THREADS}"
        )
    return int(setting)


def _cores() -> int:
    """Counts the physical cores that this process may use, since siblings share vector units."""
    if not _PROCESSORS.is_dir():
        return psutil.cpu_count(logical=False) or 1
    siblings = "cpu{}/topology/thread_siblings_list"
    return len({_read(_PROCESSORS / siblings.format(i)) or i for i in os.sched_getaffinity(0)})


def _quotas() -> Iterator[float]:
    """Yields the CPU quotas, in cores, of this process's cgroup and its parents, v2 then v1."""
    lines = _read(_OWN_GROUP).splitlines()
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    limits = [_read(_GROUPS / group / "cpu.max").split() for group in (own, *own.parents)]
    limits.append([_read(_GROUPS / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    for limit in limits:
        if len(limit) == 2 and all(map(str.isdecimal, limit)):  # no limit is "max" or -1
            yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
