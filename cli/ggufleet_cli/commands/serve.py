import contextlib
import logging
import signal
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet, describe
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_kernels.devices import find_devices
from ggufleet_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


@click.command()
@model_argument()
@flag(
    "--workers",
    type=click.IntRange(min=1),
    help="How many workers, dealt out over the devices. Default: one for each.",
)
@settings.listening_flags(CoordinatorSettings)
@flag(
    "--worker-http-port",
    type=settings.PORT,
    default=0,
    help="For the first worker's /metrics; the others count up. 0 is any free ports.",
)
@settings.access_flags
@settings.name_flag
@settings.template_flag
@settings.device_flags
@settings.batch_flags
@settings.run_ahead_flag
@settings.patience_flags
@settings.sessions_flag
@log_flag(server=True, expose=True)
def serve(
    model: str, workers: int | None, worker_http_port: int, logs: LogStyle, **flags: Any
) -> None:
    """Serve MODEL from this machine, and start any worker that dies again.

    SIGTERM or Ctrl-C lets running calls finish. A second one does not.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        source = click.get_current_context().get_parameter_source("silence_seconds")
        if source is ParameterSource.DEFAULT:
            del flags["silence_seconds"]  # so that it rises with --step-stall-seconds
        coordinator_flags, worker_flags = settings.split(flags)
        common = WorkerSettings(find_model(model), port=0, **worker_flags)
        devices = find_devices(common.device)  # This asks the driver, but makes no context.
        each = [
            replace(
                common,
                device=devices[index % len(devices)],
                http_port=worker_http_port and worker_http_port + index,
            )
            for index in range(workers or len(devices))
        ]
        with LocalFleet(each, logs, **coordinator_flags) as fleet:
            log.info("ready: %s", describe(fleet.wait_ready()))
            fleet.supervise()
