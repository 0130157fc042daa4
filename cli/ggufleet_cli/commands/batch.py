import logging
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import click
from filelock import FileLock, Timeout
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ggufleet.errors import GgufleetError
from ggufleet_cli import settings
from ggufleet_cli.batch.files import Request, read_requests, resume
from ggufleet_cli.batch.sending import Endpoint, answer_all
from ggufleet_cli.flags import (
    api_key_flag,
    find_model,
    flag,
    is_given,
    log_flag,
    model_argument,
    refuse_given,
    tls_ca_flag,
)
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_cli.supervisor.placing import place_workers
from ggufleet_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_Fleet = tuple[Endpoint, Callable[[], None]]
"""Where requests go, and what to call now and then to keep a local fleet's workers alive."""


@click.command()
@model_argument(required=False)
@flag(
    "--input",
    "-i",
    "source",
    type=click.File("rb"),
    required=True,
    help="A request a line. - is standard input.",
)
@flag("--output", "-o", type=Path, required=True, help="The results. Answers already there stay.")
@flag("--url", help="A fleet's HTTP API, such as http://llm:8080, in place of MODEL.")
@api_key_flag
@tls_ca_flag
@flag(
    "--concurrency", type=click.IntRange(1, 4096), default=256, help="The most requests in flight."
)
@settings.name_flag
@settings.template_flag
@settings.sampling_flag
@settings.device_flags
@settings.batch_flags
@settings.speculation_flags
@log_flag(expose=True)
def batch(
    model: str | None,
    source: BinaryIO,
    output: Path,
    url: str | None,
    api_key: str | None,
    tls_ca: Path | None,
    concurrency: int,
    logs: LogStyle,
    **flags: Any,
) -> None:
    """Answer a JSONL file in OpenAI's batch format, with MODEL on this machine or with a fleet.

    After an interruption, the same command goes on where it stopped, and tries failed lines again.
    A bad line fails alone. If any does, the exit status is 1.
    """
    fleet: AbstractContextManager[_Fleet]
    if url and (is_given("url") or not is_given("model")):
        refuse_given(["model", *flags], "is for a model on this machine, not for --url")
        fleet = nullcontext((Endpoint(url, api_key, tls_ca), lambda: None))
    elif model:
        fleet = _local(model, logs, flags)
    else:
        raise click.UsageError("give a MODEL, or a fleet's --url")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not (requests := read_requests(source)):
        raise GgufleetError(f"--input {source.name} is empty; it must hold a request a line")
    with _locked(output):
        pending = resume(output, requests)
        earlier = len(requests) - len(pending)
        with output.open("ab") as file:
            failed = _answer(fleet, pending, earlier, concurrency, file) if pending else 0
    if failed:
        raise GgufleetError(
            f"{failed} of {len(requests)} lines failed; {output} has the others' answers"
        )
    note = f", {earlier} of them by an earlier run" if earlier else ""
    click.echo(f"{output} answers all {len(requests)} lines{note}", err=True)


def _answer(
    fleet: AbstractContextManager[_Fleet],
    requests: list[Request],
    earlier: int,
    concurrency: int,
    file: BinaryIO,
) -> int:
    """Append each result to the file as it comes, and return how many failed."""
    failed, total = 0, earlier + len(requests)
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal with no size.
    with (
        fleet as (endpoint, tend),
        closing(answer_all(endpoint, requests, concurrency, tend)) as results,
        tqdm(
            total=total, initial=earlier, unit="line", ncols=columns, nrows=rows, disable=None
        ) as bar,
        logging_redirect_tqdm(),
    ):
        for result in results:
            file.write(result.encode())
            file.flush()
            bar.update()
            if result.message:
                failed += 1
                log.warning("line %d: %s", result.request.line, result.message)
    return failed


@contextmanager
def _local(model: str, logs: LogStyle, flags: dict[str, Any]) -> Iterator[_Fleet]:
    coordinator_flags, worker_flags = settings.split(flags)
    workers = place_workers([WorkerSettings(find_model(model), port=0, **worker_flags)])
    # An interrupted batch reads no more replies, so it gives calls no time to finish.
    with LocalFleet(
        workers, logs, port=0, http_port=0, grace_seconds=0, **coordinator_flags
    ) as fleet:
        yield Endpoint(f"http://{fleet.wait_ready().http}"), lambda: fleet.tend(0)


@contextmanager
def _locked(output: Path) -> Iterator[None]:
    """Two runs on one file would answer its lines twice."""
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise GgufleetError(f"--output {output} must be a file in a folder that exists")
    path = Path(f"{output.resolve()}.lock")
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise GgufleetError(f"another batch is writing {output}; wait for it to end") from None
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
