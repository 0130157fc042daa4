import json
import logging
import time
from typing import Any

import click

from ggufleet.client.clients import Client
from ggufleet.client.replies import Model
from ggufleet.errors import GgufleetError
from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.measure import Case, measure, parse_case
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

DEFAULT_CASES = "pp512,pp2048,tg1,tg1@8192,tg8,tg32,tg128"
POOLED_CASES = "emb1@16,emb1@256,emb32@256"


@click.command()
@model_argument()
@flag("--cases", default=DEFAULT_CASES, help="Joined with commas.")
@flag("--repeats", type=click.IntRange(min=1), default=3, help="Runs of a case after its warm-up.")
@flag("--json", "as_json", is_flag=True, help="Print one line of JSON instead of a table.")
@settings.device_flags
@settings.batch_flags
@settings.run_ahead_flag
@log_flag(expose=True)
def bench(
    model: str, cases: str, repeats: int, as_json: bool, logs: LogStyle, **flags: Any
) -> None:
    """Measure MODEL on one worker, at a gRPC client of its coordinator.

    Figures are tokens a second, the median of the repeats, at temperature 0.8 and top-p 0.95.
    Speculation is off, since its gain depends on the text.

    \b
    ppN     a prompt of N tokens, from the send to the first token
    tgB     B streams decoding at least 128 tokens together, after prompts of 128
    tgB@N   the same after prompts of N
    embB@N  one request of B inputs of N tokens, for an embedder or a reranker,
            whose default cases are emb1@16,emb1@256,emb32@256
    """
    chosen = [parse_case(name.strip()) for name in cases.split(",")]
    coordinator_flags, worker_flags = settings.split(flags)
    worker = WorkerSettings(find_model(model), port=0, speculate="off", **worker_flags).resolved()

    began = time.perf_counter()
    with LocalFleet([worker], logs, port=0, worker_wait_seconds=0, **coordinator_flags) as fleet:
        address = fleet.wait_ready().grpc
        load_seconds = round(time.perf_counter() - began, 2)
        with Client(address) as client:
            [served] = client.models()
        [device] = served.devices
        if cases == DEFAULT_CASES and served.task != "generate":
            chosen = list(map(parse_case, POOLED_CASES.split(",")))
        obstacles = {case: _obstacle(case, served, worker) for case in chosen}
        for reason in filter(None, obstacles.values()):
            if cases != DEFAULT_CASES:
                raise GgufleetError(reason)
            log.warning("leaving a case out: %s", reason)

        if not as_json:
            click.echo(f"{worker.model.name} on {device}, ready in {load_seconds} s")
            click.echo(f"{'case':<12}{'tokens/s':>12}")
        rates = {}
        for case, obstacle in obstacles.items():
            rate = rates[case.name] = None if obstacle else measure(address, case, repeats)
            if not as_json:
                click.echo(f"{case.name:<12}{'-' if rate is None else f'{rate:,.1f}':>12}")
    if as_json:
        gpu = worker.device != "cpu"
        click.echo(
            json.dumps({"file": worker.model.name, "gpu": gpu, "load_s": load_seconds} | rates)
        )


def _obstacle(case: Case, model: Model, worker: WorkerSettings) -> str | None:
    if case.pooled == (model.task == "generate"):
        suited = "ppN or tgB" if case.pooled else "embB@N"
        return f"{case.name} is no case for a model that can only {model.task}; give {suited}"
    if case.least_context > (context := model.context_length):
        return (
            f"{case.name} needs a context of {case.least_context} tokens, "
            f"and the model's holds {context}"
        )
    if case.decoding and case.streams > worker.max_sequences:
        return f"{case.name} needs --max-sequences {case.streams}"
    return None
