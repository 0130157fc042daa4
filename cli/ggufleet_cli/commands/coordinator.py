import logging
from typing import Any

import click

from ggufleet_cli.flags import flag, log_flag
from ggufleet_cli.settings import (
    access_flags,
    alias_flag,
    cors_flag,
    dialling_flags,
    dns_flag,
    listening_flags,
    patience_flags,
    processes_flag,
    routing_flag,
    run_ahead_flag,
    sampling_flag,
    sessions_flag,
    split_lists,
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
    callback=split_lists,
    help="A worker's address. Repeat it for more, or join them with commas.",
)
@flag(
    "--worker-dns",
    metavar="NAME:PORT",
    multiple=True,
    callback=split_lists,
    help="A name whose every address is a worker. They join and leave as it changes.",
)
@dns_flag
@dialling_flags
@listening_flags(CoordinatorSettings)
@access_flags
@cors_flag
@sampling_flag
@routing_flag
@alias_flag
@processes_flag
@run_ahead_flag
@startup_flag
@patience_flags
@sessions_flag
@log_flag(server=True)
def coordinator(**flags: Any) -> None:
    """Serve the public API from workers that run elsewhere. It needs no model file or GPU."""
    settings = CoordinatorSettings(**flags)
    from ggufleet_coordinator.server import run_coordinator

    run_coordinator(settings, lambda addresses: log.info("ready: %s", describe(addresses)))
