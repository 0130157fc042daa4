import logging
from typing import Any

import click

from ggufleet_cli.flags import find_model, log_flag, model_argument
from ggufleet_cli.settings import (
    batch_flags,
    device_flags,
    listening_flags,
    name_flag,
    speculation_flags,
    template_flag,
    worker_access_flags,
    worker_grace_flag,
)
from ggufleet_cli.supervisor.local_fleet import describe
from ggufleet_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


@click.command()
@model_argument()
@listening_flags(WorkerSettings)
@worker_access_flags
@name_flag
@template_flag
@device_flags
@batch_flags
@speculation_flags
@worker_grace_flag
@log_flag(server=True)
def worker(model: str, **flags: Any) -> None:
    """Run MODEL as one worker, for the coordinators that connect to it."""
    settings = WorkerSettings(find_model(model), **flags)
    from ggufleet_worker.server import run_worker

    run_worker(settings, lambda addresses: log.info("ready: %s", describe(addresses)))
