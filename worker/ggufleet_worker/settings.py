"""What an operator can set on a worker."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

from ggufleet.errors import GgufleetError
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.devices import first_device

Speculate = Literal["auto", "off", "lookup", "mtp", "draft", "grammar"]

_DAY = 86400
_MOST_BATCH_TOKENS = 65536  # kernels index a step's activations with 32 bits
_LEAST = {
    "context": 2,  # one token in and one out
    "max_sequences": 1,
    "max_batch_tokens": 1,
    "mixed_batch_tokens": 1,
    "kv_tokens": PAGE_TOKENS,
    "threads": 1,
    "gpu_layers": 0,
    "state_slots": 2,  # a sequence's own, and the snapshot that it starts from
}


@dataclass(frozen=True)
class WorkerSettings:
    """A port of 0 is any free one. A value out of range is a GgufleetError."""

    model: Path
    device: str = "auto"
    host: str = "127.0.0.1"
    port: int = 50052
    http_port: int | None = None
    """Where /metrics, /healthz and /readyz are served. None: nowhere."""
    name: str | None = None
    """The name that requests use. None: the file's own."""
    context: int | None = None
    """The longest sequence. None: the model's, or as much of it as the KV cache can hold."""
    max_sequences: int = 256
    """How many sequences run at once, up to `max_batch_tokens`. More wait."""
    max_batch_tokens: int = 2048
    """The most tokens in a step."""
    mixed_batch_tokens: int = 1024
    """The same while any sequence is decoding, down to `max_sequences`. Lower is smoother."""
    kv_tokens: int | None = None
    """The size of the KV cache. None: the back end decides, within `memory_fraction`."""
    memory_fraction: float = 0.9
    """The share of the device's free memory that the worker may take."""
    kv_type: KvType = "f16"
    """How the KV cache stores keys and values."""
    prefix_cache: bool = True
    chat_template: str | None = None
    """Jinja text that coordinators get in place of the file's template."""
    step_stall_seconds: float = 5.0
    """The worker exits if a step, or on a CPU a part of a layer, takes longer."""
    threads: int | None = None
    """For a CPU. None: one for each core that the process may use."""
    worker_token_file: Path | None = None
    """Holds a token that coordinators must present."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    """Coordinators must present a certificate that this authority signed."""
    insecure: bool = False
    """Whether it may listen beyond loopback with neither a token nor `tls_ca`."""
    state_slots: int | None = None
    """Copies of a hybrid model's recurrent state: one for each running sequence, and the rest for
    the prefix cache. None: two for each sequence, within half of the cache's memory."""
    grace_seconds: float = 25.0
    """How long it goes on after SIGTERM with the sequences that no other worker can take."""
    speculate: Speculate = "auto"
    """Which drafter to use in every step. "auto" uses all that there are, where they pay."""
    draft_model: Path | None = None
    """A smaller model with the same vocabulary, which drafts in place of any MTP block."""
    gpu_layers: int | None = None
    """How many of the last layers run on GPUs. The CPU runs the others. None: it runs none."""
    cpu_experts: bool = False
    """Whether the CPU runs the routed experts of the layers that are on GPUs."""
    socket_prefix: str | None = None
    """Names a Unix socket, on which this user's coordinator needs no token. It has no flag."""

    def resolved(self) -> Self:
        """With `device` as "cpu", "cuda:N" or "cuda:N,M", or a DeviceError if it cannot be used."""
        return replace(self, device=first_device(self.device, self.gpu_layers))

    def layers_on_gpus(self, layers: int) -> int | None:
        """`gpu_layers` for a model with so many, or None if that leaves the CPU none."""
        return None if self.gpu_layers is None or self.gpu_layers >= layers else self.gpu_layers

    @property
    def needs_one_device(self) -> bool:
        """Whether they ask for a drafter that a split model cannot run."""
        drafts = self.draft_model is not None and self.speculate in ("auto", "draft")
        return drafts or self.speculate == "mtp"

    def splits(self, layers: int) -> bool:
        """Whether they divide a model with so many layers among several devices."""
        on_gpus = self.layers_on_gpus(layers)
        return self.device != "cpu" and on_gpus != 0 and (bool(on_gpus) or "," in self.device)

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and value < least:
                flag = "--" + name.replace("_", "-")
                raise GgufleetError(f"{flag} is {value}; it must be at least {least}")
        if self.max_batch_tokens > _MOST_BATCH_TOKENS:
            raise GgufleetError(
                f"--max-batch-tokens is {self.max_batch_tokens}; "
                f"it must be at most {_MOST_BATCH_TOKENS}"
            )
        if not 0 < self.memory_fraction <= 1:
            raise GgufleetError(
                f"--memory-fraction is {self.memory_fraction:g}; it must be above 0 and at most 1"
            )
        if self.kv_type not in (types := get_args(KvType)):
            raise GgufleetError(f"--kv-type is {self.kv_type!r}; it must be {' or '.join(types)}")
        if self.speculate not in (modes := get_args(Speculate)):
            raise GgufleetError(
                f"--speculate is {self.speculate!r}; it must be one of {', '.join(modes)}"
            )
        if self.speculate == "draft" and self.draft_model is None:
            raise GgufleetError("--speculate draft needs --draft-model")
        if not self.grace_seconds >= 0:
            raise GgufleetError(f"--grace-seconds is {self.grace_seconds:g}; it must be at least 0")
        if not 0 < self.step_stall_seconds <= _DAY:
            raise GgufleetError(
                f"--step-stall-seconds is {self.step_stall_seconds:g}; "
                f"it must be above 0 and at most {_DAY}"
            )
