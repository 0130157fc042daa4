"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """The physical cores of the affinity mask, or a container's quota if that is less."""
    # It is rounded down because, past its quota, every thread of the process is stopped.
    return max(math.floor(min([_cores(), *_quotas()])), 1)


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
