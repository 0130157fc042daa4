import contextlib
import json
import logging
import shlex
import signal
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ggufleet_cli import settings
from ggufleet_cli.flags import flag, is_default, log_flag, model_argument
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet, describe
from ggufleet_cli.supervisor.placing import place_workers
from ggufleet_cli.supervisor.stack import plan_models
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.rpc.server import Addresses

log = logging.getLogger(__name__)

_FIRST_CALL_TOKENS = 64
_FIRST_BODIES: dict[str, dict[str, object]] = {
    "chat/completions": {
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": _FIRST_CALL_TOKENS,
    },
    "completions": {"prompt": "Hello", "max_tokens": _FIRST_CALL_TOKENS},
    "embeddings": {"input": "Hello"},
    "rerank": {"query": "Hello", "documents": ["Goodbye", "Hi"]},
}


@click.command()
@model_argument()
@click.argument("more_models", metavar="[MODEL]...", nargs=-1)
@flag(
    "--workers",
    type=click.IntRange(min=1),
    help="Workers for each model. Default: one on each GPU, or on as many GPUs as it needs.",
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
@settings.speculation_flags
@settings.processes_flag
@settings.run_ahead_flag
@settings.patience_flags
@settings.sessions_flag
@log_flag(server=True, expose=True)
def serve(
    model: str,
    more_models: tuple[str, ...],
    workers: int | None,
    worker_http_port: int,
    logs: LogStyle,
    **flags: Any,
) -> None:
    """Serve each MODEL from this machine, and start any worker that dies again.

    NAME=MODEL gives a model the name that requests use.
    SIGTERM or Ctrl-C lets running calls finish. A second one does not.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if is_default("silence_seconds"):
            del flags["silence_seconds"]  # so that it rises with --step-stall-seconds
        coordinator_flags, worker_flags = settings.split(flags)
        models, claims = plan_models([model, *more_models], worker_flags)
        spread = place_workers(models, claims, workers)
        each = [
            replace(worker, http_port=worker_http_port and worker_http_port + index)
            for index, worker in enumerate(spread)
        ]
        with LocalFleet(each, logs, claims, **coordinator_flags) as fleet:
            route = _first_route(models[0])  # This is read while the workers load.
            addresses = fleet.wait_ready()
            log.info("ready: %s", describe(addresses))
            if log.isEnabledFor(logging.INFO):
                name = models[0].name if more_models else None
                advice, command = first_call(
                    addresses, route, name, keyed=bool(flags["api_keys_file"])
                )
                if logs.format == "json":
                    log.info("%s %s", advice, command)
                else:  # With no time stamp, the whole line can be pasted.
                    click.echo(f"\n{advice}\n\n  {command}\n", err=True)
            fleet.supervise()


def first_call(
    addresses: "Addresses", route: str, model: str | None, *, keyed: bool
) -> tuple[str, str]:
    """Return a sentence, and a shell command that gets an answer from the server."""
    advice = "Set GGUFLEET_API_KEY to one of the keys, and try it:" if keyed else "Try it:"
    secure = addresses.scheme == "https"
    if not addresses.http:
        words = ["ggufleet", "status", _dialled(addresses.grpc)]
        if route.endswith("completions"):
            words[1:2] = ["run", *filter(None, [model]), "--address"]
            words += ["-p", "Hello", "--max-tokens", str(_FIRST_CALL_TOKENS)]
            words += ["--raw"] * (route == "completions")
        words += ["--tls"] * secure
        return f"HTTP is off; add --http-port 8080 for the HTTP API. {advice}", shlex.join(words)
    words = ["curl", f"{addresses.scheme}://{_dialled(addresses.http)}/v1/{route}"]
    words += ["--insecure"] * secure  # The certificate is for a name, not for this address.
    words += ["-H", "Content-Type: application/json"]
    words += ["-d", json.dumps(({"model": model} if model else {}) | _FIRST_BODIES[route])]
    return advice, shlex.join(words) + ' -H "Authorization: Bearer $GGUFLEET_API_KEY"' * keyed


def _first_route(worker: WorkerSettings) -> str:
    from gguf import PoolingType

    from ggufleet.modelfile import read_model
    from ggufleet.modelfile.pooling import pooling_type

    file = read_model(worker.model)
    if pooling := pooling_type(file):
        return "rerank" if pooling == PoolingType.RANK else "embeddings"
    chats = worker.chat_template or file.metadata.get("tokenizer.chat_template")
    return "chat/completions" if chats else "completions"


def _dialled(address: str) -> str:
    """A server that listens on every network is reached on loopback."""
    host, _, port = address.rpartition(":")
    return f"{'127.0.0.1' if host in ('0.0.0.0', '[::]', '') else host}:{port}"
