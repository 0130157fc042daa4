"""How much of the host's memory this process may count on."""

from pathlib import Path

import psutil

# Inside a container these are its own limits, under version 2 and version 1 of control groups.
_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def available_memory() -> int:
    """Bytes that can be taken without swapping, and without passing a container's limit."""
    available: int = psutil.virtual_memory().available
    for path in _LIMIT_FILES:
        try:
            limit = int(path.read_text())
        except (OSError, ValueError):  # no such group, or its limit is "max"
            continue
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)
