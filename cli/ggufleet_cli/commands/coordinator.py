import logging
from typing import Any

import click

from ggufleet_cli.flags import flag, log_flag
from ggufleet_cli.settings import (
    access_flags,
    dialling_flags,
    dns_flag,
    listening_flags,
    patience_flags,
    routing_flag,
    run_ahead_flag,
    sessions_flag,
    startup_flag,
)
from ggufleet_cli.supervisor.local_fleet import describe
from ggufleet_coordinator.settings import CoordinatorSettings

log = logging.getLogger(__name__)


@click.command()
@flag(
    "--worker",
    "workers",
    metavar="HOST:PORT",
    multiple=True,
    help="A worker's address. Repeat it for more, or join them with commas.",
)
@flag(
    "--worker-dns",
    metavar="NAME:PORT",
    multiple=True,
    help="A name whose every address is a worker. They join and leave as it changes.",
)
@dns_flag
@dialling_flags
@listening_flags(CoordinatorSettings)
@access_flags
@routing_flag
@run_ahead_flag
@startup_flag
@patience_flags
@sessions_flag
@log_flag(server=True)
def coordinator(workers: tuple[str, ...], worker_dns: tuple[str, ...], **flags: Any) -> None:
    """Serve the public API from workers that run elsewhere. It needs no model file or GPU."""
    settings = CoordinatorSettings(_split(workers), worker_dns=_split(worker_dns), **flags)
    from ggufleet_coordinator.server import run_coordinator

    run_coordinator(settings, lambda addresses: log.info("ready: %s", describe(addresses)))


def _split(lists: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(lists).replace(",", " ").split())
