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
_OWN_MEMORY = "weights", "kv_cache", "workspace", "recurrent_state"


@click.command()
@click.argument("address", envvar="GGUFLEET_ADDRESS", default="127.0.0.1:50051")
@flag("--json", "as_json", is_flag=True, help="Print a JSON array, with sizes in bytes.")
@connection_flags
@log_flag()
def status(address: str, as_json: bool, **access: Any) -> None:
    """Print the workers of the coordinator at ADDRESS: their model, health, load and memory."""
    coordinators = Coordinators(address, grpc, **access)
    send = sender(FleetServiceStub, "ListWorkers", api.ListWorkersRequest())
    workers = Attempts(coordinators, _TIMEOUT_SECONDS).call(send).workers
    if as_json:
        click.echo(json.dumps([_fields(worker) for worker in workers], indent=2))
        return
    rows = [_HEADINGS, *map(_row, workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    for worker in workers:
        if worker.problem:
            click.echo(escape(f"{worker.address} {worker.problem}"))


def _fields(worker: api.Worker) -> dict[str, Any]:
    """Make a plain dict, because protobuf's own JSON would turn the sizes into strings."""
    fields = {field.name: getattr(worker, field.name) for field in worker.DESCRIPTOR.fields}
    return fields | {"memory": dict(sorted(worker.memory.items()))}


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
