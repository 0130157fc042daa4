import contextlib
import json
import logging
import shlex
import signal
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, is_default, log_flag, model_argument
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet, describe, spread_over_devices
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.rpc.server import Addresses

log = logging.getLogger(__name__)

_FIRST_CALL_TOKENS = 64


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
@settings.cors_flag
@settings.sampling_flag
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
        if is_default("silence_seconds"):
            del flags["silence_seconds"]  # so that it rises with --step-stall-seconds
        coordinator_flags, worker_flags = settings.split(flags)
        common = WorkerSettings(find_model(model), port=0, **worker_flags)
        each = [
            replace(worker, http_port=worker_http_port and worker_http_port + index)
            for index, worker in enumerate(spread_over_devices(common, workers))
        ]
        with LocalFleet(each, logs, **coordinator_flags) as fleet:
            chats = _has_template(common)  # This is read while the workers load.
            addresses = fleet.wait_ready()
            log.info("ready: %s", describe(addresses))
            if log.isEnabledFor(logging.INFO):
                advice, command = first_call(
                    addresses, chats=chats, keyed=bool(flags["api_keys_file"])
                )
                if logs.format == "json":
                    log.info("%s %s", advice, command)
                else:  # With no time stamp, the whole line can be pasted.
                    click.echo(f"\n{advice}\n\n  {command}\n", err=True)
            fleet.supervise()


def first_call(addresses: "Addresses", *, chats: bool, keyed: bool) -> tuple[str, str]:
    """Return a sentence, and a shell command that gets an answer from the server."""
    advice = "Set GGUFLEET_API_KEY to one of the keys, and try it:" if keyed else "Try it:"
    secure = addresses.scheme == "https"
    if not addresses.http:
        words = ["ggufleet", "run", "--address", _dialled(addresses.grpc), "-p", "Hello"]
        words += [
            "--max-tokens",
            str(_FIRST_CALL_TOKENS),
            *["--tls"] * secure,
            *["--raw"] * (not chats),
        ]
        return f"HTTP is off; add --http-port 8080 for the HTTP API. {advice}", shlex.join(words)
    route, asked = "completions", dict[str, object](prompt="Hello")
    if chats:
        route, asked = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    words = ["curl", f"{addresses.scheme}://{_dialled(addresses.http)}/v1/{route}"]
    words += ["--insecure"] * secure  # The certificate is for a name, not for this address.
    words += ["-H", "Content-Type: application/json"]
    words += ["-d", json.dumps(asked | {"max_tokens": _FIRST_CALL_TOKENS})]
    return advice, shlex.join(words) + ' -H "Authorization: Bearer $GGUFLEET_API_KEY"' * keyed


def _has_template(worker: WorkerSettings) -> bool:
    from ggufleet.modelfile import read_model

    return bool(
        worker.chat_template or read_model(worker.model).metadata.get("tokenizer.chat_template")
    )


def _dialled(address: str) -> str:
    """A server that listens on every network is reached on loopback."""
    host, _, port = address.rpartition(":")
    return f"{'127.0.0.1' if host in ('0.0.0.0', '[::]', '') else host}:{port}"
