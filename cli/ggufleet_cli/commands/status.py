import json
from typing import Any

import click
import grpc

from ggufleet.client.coordinators import Attempts, Coordinators, sender
from ggufleet.v1 import fleet_pb2 as api
from ggufleet.v1.fleet_pb2_grpc import FleetServiceStub
from ggufleet_cli.flags import connection_flags, flag, log_flag
from ggufleet_cli.logs import escape

_TIMEOUT_SECONDS = 10
_HEADINGS = "WORKER", "HEALTH", "MODEL", "RUNNING", "WAITING", "KV CACHE", "MEMORY", "DEVICE"
_FILE_HEADINGS = "MODEL", "FILE", "STATE", "WORKERS", "QUEUED", "TASK"
_OWN_MEMORY = "weights", "kv_cache", "workspace", "recurrent_state"


@click.command()
@click.argument("address", envvar="GGUFLEET_ADDRESS", default="127.0.0.1:50051")
@flag("--json", "as_json", is_flag=True, help="Print a JSON array, with sizes in bytes.")
@flag("--files", "only_files", is_flag=True, help="Print only the models' files and their queues.")
@connection_flags
@log_flag()
def status(address: str, as_json: bool, only_files: bool, **access: Any) -> None:
    """Print the workers of the coordinator at ADDRESS, and each model's files and queue."""
    coordinators = Coordinators(address, grpc, **access)
    send = sender(FleetServiceStub, "ListWorkers", api.ListWorkersRequest())
    fleet = Attempts(coordinators, _TIMEOUT_SECONDS).call(send)
    if as_json:
        listed = fleet.files if only_files else fleet.workers
        click.echo(json.dumps([_fields(each) for each in listed], indent=2))
        return
    files = [_FILE_HEADINGS, *map(_file_row, fleet.files)]
    if only_files:
        _print_table(files)
        return
    _print_table([_HEADINGS, *map(_row, fleet.workers)])
    for worker in fleet.workers:
        if worker.problem:
            click.echo(escape(f"{worker.address} {worker.problem}"))
    if fleet.files:
        click.echo()
        _print_table(files)


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _fields(message: api.Worker | api.ModelFile) -> dict[str, Any]:
    """Make a plain dict, because protobuf's own JSON would turn the sizes into strings."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    if isinstance(message, api.Worker):
        fields["memory"] = dict(sorted(message.memory.items()))
    return fields


def _file_row(file: api.ModelFile) -> tuple[str, ...]:
    state = "serving" if file.serving else "standby"
    task = file.task or "generate"  # A coordinator of release 0.1.0 names none.
    cells = file.model, file.fingerprint, state, str(file.workers), str(file.queued), task
    return tuple(map(escape, cells))


def _row(worker: api.Worker) -> tuple[str, ...]:
    details = ["-"] * (len(_HEADINGS) - 2)
    if not worker.problem:
        memory = f"{sum(worker.memory.get(each, 0) for each in _OWN_MEMORY) / 2**20:,.0f} MiB"
        if "free" in worker.memory:
            memory += f", {worker.memory['free'] / 2**20:,.0f} free"
        details = [
            worker.model,
            f"{worker.running}/{worker.max_sequences}",
            str(worker.waiting),
            f"{worker.kv_tokens_used:,}/{worker.kv_tokens:,}",
            memory,
            worker.device,
        ]
    return tuple(map(escape, (worker.address, worker.health, *details)))
