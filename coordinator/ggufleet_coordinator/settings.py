"""What an operator can set on a coordinator."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from ggufleet.errors import GgufleetError

Routing = Literal["affinity", "round-robin"]
SamplingSource = Literal["neutral", "model"]

_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+/?", re.ASCII | re.IGNORECASE)
_ALIAS = re.compile(r"([^=]+?)\s*=\s*([^=@]+?)\s*(?:@\s*(\d{1,9}(?:\.\d+)?)%?)?", re.ASCII)
_ROUTE = re.compile(r"https?://[^/\s]+/\S+", re.IGNORECASE)
MAX_PROCESSES = 64
_MAX_RUN_AHEAD = 1024
_MIN_SILENCE_SECONDS = 0.5  # a worker's heartbeats are 0.2 s apart


@dataclass(frozen=True)
class CoordinatorSettings:
    workers: tuple[str, ...]
    """The workers' addresses, each as host:port."""

    host: str = "127.0.0.1"

    port: int = 50051
    """The port for gRPC. 0 is any free port."""

    http_port: int | None = None
    """The port for the HTTP API, probes and /metrics. 0 is any free port, and None is no HTTP."""

    run_ahead: int = 32
    """How many tokens a worker may guess beyond those committed. It changes speed, not tokens."""

    startup_seconds: float = 10.0
    """How long to wait for workers at the start. The time that one spends loading is added."""

    worker_wait_seconds: float = 30.0
    """How long a request waits while its model has no worker."""

    stall_seconds: float = 30.0
    """How long a stream stays paused for a client that does not read it."""

    grace_seconds: float = 25.0
    """How long running calls get to finish after SIGTERM."""

    sessions: str | None = field(default=None, repr=False)
    """A SQLite file's path, or a URL of Valkey or Redis. None is a file in the user's folder."""

    max_waiting: int = 1024
    """How many requests may wait for a model whose workers are full. More are refused."""

    api_keys_file: Path | None = None
    """A file whose lines are `NAME KEY [OPTION=VALUE ...]`. Without it, callers need no key."""

    tls_cert: Path | None = None
    tls_key: Path | None = None
    """With both, gRPC and HTTP are served over TLS."""

    share_prefixes: bool = False
    """Whether a prompt may reuse the KV cache of one that was sent with another key."""

    insecure: bool = False
    """Whether to listen beyond loopback with no API keys."""

    worker_dns: tuple[str, ...] = ()
    """Names to look up, each as name:port. Every address of the name is a worker."""

    dns_seconds: float = 5.0
    """How often the names in `worker_dns` are looked up."""

    silence_seconds: float = 5.0
    """How long a worker may be silent, or its engine stuck, before its requests move."""

    routing: Routing = "affinity"

    worker_token_file: Path | None = None
    """Holds the token to present to workers."""

    worker_tls_ca: Path | None = None
    """The authority that signed the workers' certificates."""

    worker_tls_cert: Path | None = None
    """A certificate to present to workers."""

    worker_tls_key: Path | None = None

    cors_origins: tuple[str, ...] = ()
    """The web origins whose pages may call the HTTP API, each as SCHEME://HOST[:PORT], or `*`."""

    sampling_defaults: SamplingSource = "neutral"
    """With "model", sampling options that a request leaves out are those of the model's file."""

    aliases: tuple[str, ...] = ()
    """Each as NAME=MODEL[@WEIGHT]. A name's requests are shared among its models by weight."""

    max_calls: int = 16384
    """How many calls of any kind may be under way. More are refused."""

    max_waiting_mib: int = 64
    """The size that the requests with no token or answer yet may have together."""

    access_log: bool = False
    """Whether to log a line for each call."""

    otlp_traces_endpoint: str | None = field(default=None, repr=False)
    """The URL of an OTLP/HTTP collector's route for traces. None sends no traces."""

    processes: int | None = None
    """1 does all in one. More are a dispatcher and its front ends. None goes by the cores."""

    socket_prefix: str | None = None
    """Names the Unix sockets of workers that were started with it. It has no flag."""

    def alias_weights(self) -> dict[str, dict[str, float]]:
        """For each alias, the weight of each of its models."""
        aliases: dict[str, dict[str, float]] = {}
        for alias in self.aliases:
            if not (match := _ALIAS.fullmatch(alias.strip())):
                raise GgufleetError(
                    f"alias is {alias!r}; it must be NAME=MODEL or NAME=MODEL@WEIGHT, "
                    "such as chat=qwen@95"
                )
            name, model, weight = match.groups("1")
            if model in aliases.setdefault(name, {}):
                raise GgufleetError(f"alias {name} has the model {model} twice; give it once")
            aliases[name][model] = float(weight)
        for name, weights in aliases.items():
            if not any(weights.values()):
                raise GgufleetError(f"alias {name} has only weights of 0; raise one")
        return aliases

    def __post_init__(self) -> None:
        self.alias_weights()
        if not (self.workers or self.worker_dns):
            raise GgufleetError("a coordinator needs at least one worker; name it as HOST:PORT")
        for worker in (*self.workers, *self.worker_dns):
            host, _, port = worker.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) <= 65535):
                raise GgufleetError(f"worker is {worker!r}; it must be HOST:PORT")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise GgufleetError(
                    f"cors_origin is {origin!r}; it must be * or SCHEME://HOST[:PORT], "
                    "with no path, such as http://localhost:3000"
                )
        if not self.silence_seconds >= _MIN_SILENCE_SECONDS:
            raise GgufleetError(
                f"silence_seconds is {self.silence_seconds:g}; "
                f"it must be at least {_MIN_SILENCE_SECONDS:g}"
            )
        if not self.dns_seconds > 0:
            raise GgufleetError(f"dns_seconds is {self.dns_seconds:g}; it must be above 0")
        if self.routing not in get_args(Routing):
            raise GgufleetError(f"routing is {self.routing!r}; it must be affinity or round-robin")
        if self.sampling_defaults not in get_args(SamplingSource):
            raise GgufleetError(
                f"sampling_defaults is {self.sampling_defaults!r}; it must be neutral or model"
            )
        for name in ("max_waiting", "max_calls", "max_waiting_mib"):
            if (count := getattr(self, name)) < 1:
                raise GgufleetError(f"{name} is {count}; it must be at least 1")
        if self.otlp_traces_endpoint and not _ROUTE.fullmatch(self.otlp_traces_endpoint):
            raise GgufleetError(
                "otlp_traces_endpoint must be the whole URL of a collector's HTTP route, "
                "such as http://localhost:4318/v1/traces"
            )
        if self.processes is not None and not 1 <= self.processes <= MAX_PROCESSES:
            raise GgufleetError(
                f"processes is {self.processes}; it must be from 1 to {MAX_PROCESSES}"
            )
        if not 0 <= self.run_ahead <= _MAX_RUN_AHEAD:
            raise GgufleetError(
                f"run_ahead is {self.run_ahead}; it must be from 0 to {_MAX_RUN_AHEAD}"
            )
        for name in ("startup_seconds", "worker_wait_seconds", "stall_seconds", "grace_seconds"):
            if not (seconds := getattr(self, name)) >= 0:
                raise GgufleetError(f"{name} is {seconds:g}; it must be at least 0")
