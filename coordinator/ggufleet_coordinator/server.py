"""The coordinator as a program: how many processes it takes, its start and its end."""

import contextlib
import sys
from collections.abc import Callable

import uvloop

from ggufleet.cores import usable_cores
from ggufleet.rpc.server import Addresses
from ggufleet_coordinator.api.limits import prepare_process
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.discovery import resolve

__all__ = ["CoordinatorSettings", "run_coordinator"]

_WORKERS_FOR_ONE_PROCESS = 4
"""One process keeps up with this many GPUs, and spares each request two hops."""

_MOST_PROCESSES = 8
"""One dispatcher cannot keep more front ends busy with tokens."""


def run_coordinator(settings: CoordinatorSettings, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until SIGTERM or SIGINT. A second signal cuts the grace period short.

    Call it on the main thread. Raises GgufleetError if a port is busy or no worker comes up.
    """
    prepare_process()
    # Each kind of process imports only what it runs, which keeps its start quick.
    if (processes := count_processes(settings)) == 1:
        from ggufleet_coordinator.processes.lone import serve_alone

        uvloop.run(serve_alone(settings, on_ready))
    else:
        from ggufleet_coordinator.processes.dispatcher import serve_front_ends

        uvloop.run(serve_front_ends(settings, processes - 1, on_ready))


def count_processes(settings: CoordinatorSettings) -> int:
    """Unless the settings say, there is one for each core that today's workers could keep busy."""
    if settings.processes:
        return settings.processes
    addresses = set(settings.workers)
    for name in settings.worker_dns:
        with contextlib.suppress(OSError, UnicodeError):  # Discovery reports it.
            addresses |= resolve(name)
    workers = len(addresses)
    # Only Linux spreads a port's connections over the processes that share it.
    if workers <= _WORKERS_FOR_ONE_PROCESS or sys.platform != "linux":
        return 1
    return min(usable_cores(), 1 + workers // 2, _MOST_PROCESSES)
