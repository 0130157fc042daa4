"""How many threads this process can keep busy."""

import os

from ggufleet.cores import usable_cores
from ggufleet.errors import DeviceError

MAX_THREADS = 1024


def count_threads(chosen: int | None) -> int:
    """Returns `chosen`, or else GGUFLEET_THREADS, or else the cores that a container may use."""
    setting = os.environ.get("GGUFLEET_THREADS", "") if chosen is None else str(chosen)
    if not setting:
        return usable_cores()
    if not (setting.isdecimal() and len(setting) < 10 and 1 <= int(setting) <= MAX_THREADS):
        raise DeviceError(
            f"cannot run {setting!r:.40} threads; "
            f"set --threads or GGUFLEET_THREADS to a number from 1 to {MAX_THREADS}"
        )
    return int(setting)
