"""The servers' settings as flags, which take their names and defaults from the settings."""

import dataclasses
from pathlib import Path
from typing import Any, get_args

import click

from ggufleet_cli.flags import Decorator, find_model, flag, together
from ggufleet_coordinator.settings import CoordinatorSettings, Routing, SamplingSource
from ggufleet_kernels.backend import KvType
from ggufleet_worker.settings import Speculate, WorkerSettings

PORT = click.IntRange(0, 65535)


def _setting(
    settings: type[WorkerSettings | CoordinatorSettings], field: str, kind: Any, help: str
) -> Decorator:
    name = field.replace("_", "-")
    names = f"--{name}/--no-{name}" if kind is bool else f"--{name}"
    return flag(names, type=kind, default=getattr(settings, field), help=help)


def _worker(field: str, kind: Any, help: str) -> Decorator:
    return _setting(WorkerSettings, field, kind, help)


def _coordinator(field: str, kind: Any, help: str) -> Decorator:
    return _setting(CoordinatorSettings, field, kind, help)


def _read_text(_: click.Context, __: click.Parameter, path: Path | None) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path else None
    except OSError as error:
        raise click.BadParameter(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise click.BadParameter(f"{path} is not UTF-8 text") from None


def split_lists(_: click.Context, __: click.Parameter, lists: tuple[str, ...]) -> tuple[str, ...]:
    """Let each value of a repeatable flag be a list, joined with commas or spaces."""
    return tuple(" ".join(lists).replace(",", " ").split())


def listening_flags(settings: type[WorkerSettings | CoordinatorSettings]) -> Decorator:
    served = "the HTTP API, probes" if settings is CoordinatorSettings else "probes"
    http = f"For {served} and /metrics. 0 is any free port. Default: none."
    return together(
        _setting(settings, "host", str, "The address to listen on. 0.0.0.0 is every network."),
        _setting(settings, "port", PORT, "For gRPC. 0 is any free port."),
        _setting(settings, "http_port", PORT, http),
    )


memory_flags = together(
    _worker("context", int, "The longest sequence. Default: the model's, or what fits."),
    _worker("kv_tokens", int, "The size of the KV cache. Default: what memory allows."),
    _worker(
        "state_slots", int, "Copies of a hybrid's recurrent state. Default: what memory allows."
    ),
    _worker("kv_type", click.Choice(get_args(KvType)), "How the KV cache stores its values."),
    _worker("memory_fraction", float, "The share of the device's free memory to use."),
    _worker("gpu_layers", int, "How many layers run on GPUs. The CPU has the rest. Default: all."),
    _worker("cpu_experts", bool, "Run the experts on the CPU, and all else on GPUs."),
)
device_flags = together(
    _worker(
        "device", str, "cpu, cuda, cuda:N, cuda:N,M to split the model, or auto: a GPU if any."
    ),
    memory_flags,
    _worker(
        "step_stall_seconds",
        float,
        "A worker exits if a step, or on a CPU a layer, takes longer.",
    ),
    _worker("threads", int, "For each worker that uses the CPU. Default: its share of the cores."),
)
size_flags = together(
    _worker("max_sequences", int, "How many sequences a worker runs at once. More wait."),
    _worker("max_batch_tokens", int, "The most tokens in a step."),
)
batch_flags = together(
    size_flags,
    _worker("mixed_batch_tokens", int, "The same while any sequence decodes. Lower is smoother."),
    _worker("prefix_cache", bool, "Reuse the KV cache of prompts that begin alike."),
)
speculation_flags = together(
    _worker(
        "speculate",
        click.Choice(get_args(Speculate)),
        "Where draft tokens come from. It changes only speed; auto drafts where that pays.",
    ),
    flag(
        "--draft-model",
        metavar="MODEL",
        callback=lambda _, __, model: None if model is None else find_model(model),
        help="A smaller model with the same vocabulary, to draft tokens with.",
    ),
)
worker_access_flags = together(
    _worker("worker_token_file", Path, "A file with the token that coordinators must present."),
    _worker("tls_cert", Path, "A PEM certificate chain, to serve gRPC over TLS."),
    _worker("tls_key", Path, "Its private key."),
    _worker("tls_ca", Path, "Coordinators must present a certificate that this authority signed."),
    _worker("insecure", bool, "Listen beyond loopback with neither a token nor --tls-ca."),
)
worker_grace_flag = _worker(
    "grace_seconds", float, "How long after SIGTERM it finishes what no other worker can take."
)
name_flag = _worker("name", str, "The name that requests use. Default: the file's.")
template_flag = flag(
    "--chat-template",
    type=Path,
    metavar="FILE",
    callback=_read_text,
    help="A Jinja template to use in place of the model's.",
)

run_ahead_flag = _coordinator(
    "run_ahead", int, "How many tokens a worker may guess ahead. It changes only speed."
)
processes_flag = _coordinator(
    "processes", int, "Of the coordinator. Default: 1 for up to four workers, else by the cores."
)
patience_flags = together(
    _coordinator("max_waiting", int, "How many requests may wait for a model. More are refused."),
    _coordinator("max_waiting_mib", int, "The size that waiting requests may have together."),
    _coordinator("max_calls", int, "How many calls of any kind may be under way."),
    _coordinator("worker_wait_seconds", float, "How long a request waits with no worker."),
    _coordinator("silence_seconds", float, "How long a worker may be silent or stuck."),
    _coordinator("stall_seconds", float, "How long a stream waits for a client to read."),
    _coordinator("grace_seconds", float, "How long calls get to finish after SIGTERM."),
)
sampling_flag = _coordinator(
    "sampling_defaults",
    click.Choice(get_args(SamplingSource)),
    "model takes the sampling options that a request leaves out from the model's file.",
)
cors_flag = flag(
    "--cors-origin",
    "cors_origins",
    metavar="ORIGIN",
    multiple=True,
    callback=split_lists,
    help="A web origin whose pages may call the HTTP API, or *. Repeat it, or join with commas.",
)
sessions_flag = _coordinator(
    "sessions", str, "A SQLite file, or a valkey:// or redis:// URL. Default: a file of the user's."
)
access_flags = together(
    _coordinator("api_keys_file", Path, "A file of `NAME KEY` lines. Callers must present a key."),
    _coordinator("tls_cert", Path, "A PEM certificate chain, to serve gRPC and HTTP over TLS."),
    _coordinator("tls_key", Path, "Its private key."),
    _coordinator("share_prefixes", bool, "Let different keys reuse each other's cached prompts."),
    _coordinator("insecure", bool, "Listen beyond loopback with no API keys."),
    _coordinator("access_log", bool, "Log a line for each call, with no prompt in it."),
    _coordinator("otlp_traces_endpoint", str, "Send OpenTelemetry traces to this OTLP/HTTP URL."),
)
routing_flag = _coordinator(
    "routing", click.Choice(get_args(Routing)), "affinity prefers the worker that has the prefix."
)
alias_flag = flag(
    "--alias",
    "aliases",
    metavar="NAME=MODEL[@WEIGHT]",
    multiple=True,
    callback=split_lists,
    help="Another name for a model. Repeat a NAME to share its requests by weight.",
)
dns_flag = _coordinator("dns_seconds", float, "How often --worker-dns is looked up.")
dialling_flags = together(
    _coordinator("worker_token_file", Path, "A file with the token to present to workers."),
    _coordinator("worker_tls_ca", Path, "Dial workers over TLS, and trust this authority."),
    _coordinator("worker_tls_cert", Path, "A PEM certificate chain to present to workers."),
    _coordinator("worker_tls_key", Path, "Its private key."),
)
startup_flag = _coordinator(
    "startup_seconds", float, "How long to wait for workers at the start, their loading aside."
)


def split(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the coordinator's flags and the workers', for a command that starts both."""
    names = {field.name for field in dataclasses.fields(CoordinatorSettings)}
    return (
        {name: value for name, value in flags.items() if name in names},
        {name: value for name, value in flags.items() if name not in names},
    )
