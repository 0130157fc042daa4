"""Adds up what a model will take on a GPU, and sizes the KV cache from the rest. Needs no GPU."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ggufleet.errors import DeviceError
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.layout import ceil_div, matrix_bytes, round_up
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import Purpose
from ggufleet_kernels.weights import Matrix

# The driver's share, as measured on an H100.
CONTEXT_BYTES = 526 << 20
_BYTES_PER_LAUNCH = 4096  # in a graph
_GRAIN = 2 << 20  # to which it rounds up a large allocation

# Bits that a weight takes on the device, in llama.cpp's usual mixes.
_QUANTIZATIONS = {
    "Q8_0": 8.5,
    "Q6_K": 6.75,
    "Q5_K_M": 5.95,
    "Q4_K_M": 5.15,
    "Q3_K_M": 4.3,
    "Q2_K": 3.4,
}


@dataclass(frozen=True)
class Budget:
    """Bytes by purpose."""

    weights: int
    workspace: int
    graphs: int
    page: int  # of the KV cache, over all layers
    matrices: tuple[Matrix, ...]
    capacity: Capacity

    @classmethod
    def of(cls, plan: Plan) -> "Budget":
        storage = plan.storage

        def total(purpose: Purpose) -> int:
            return sum(buffer.nbytes for buffer in storage.buffers(purpose))

        rounded = [
            round_up(b.nbytes, _GRAIN)
            for b in storage.buffers("workspace")
            if b.nbytes > _GRAIN // 2
        ]
        sources = [buffer.source for buffer in storage.buffers("weights")]
        return cls(
            weights=total("weights"),
            workspace=sum(rounded) + _GRAIN,
            graphs=_BYTES_PER_LAUNCH * sum(map(len, plan.launches.values())),
            page=sum(storage.page_bytes.values()),
            matrices=tuple(source for source in sources if isinstance(source, Matrix)),
            capacity=storage.capacity,
        )

    @property
    def fixed(self) -> int:
        return self.weights + self.workspace + self.graphs

    def pages(self, free: int) -> int:
        """The KV cache's size when `free` bytes are free, or a DeviceError that says what fits."""
        capacity = self.capacity
        least = ceil_div(capacity.kv_tokens or capacity.least_kv_tokens, PAGE_TOKENS)
        fit = (int(free * capacity.memory_fraction) - self.fixed) // self.page
        if fit < least:
            raise DeviceError(self._refusal(free, least, fit))
        usable = capacity.sequences * ceil_div(capacity.context, PAGE_TOKENS)
        return least if capacity.kv_tokens else min(fit, usable)

    def _refusal(self, free: int, pages: int, fit: int) -> str:
        cache = pages * self.page
        needed, allowed = self.fixed + cache, int(free * self.capacity.memory_fraction)
        parts = {"weights": self.weights, "KV cache": cache, "workspace": self.workspace}
        listed = ", ".join(f"{name} {size(n)}" for name, n in Counter(parts).most_common())
        cures = ", or ".join(self._cures(free, cache, fit, needed - allowed)) or "a larger GPU"
        return (
            f"the model needs {size(needed)} ({listed}), but {size(free)} is free and "
            f"{size(allowed)} of that may be used; it would fit with {cures}"
        )

    def _cures(self, free: int, cache: int, fit: int, excess: int) -> Iterator[str]:
        if fit > 0:
            yield f"{'--kv-tokens' if self.capacity.kv_tokens else '--context'} {fit * PAGE_TOKENS}"
        if self.capacity.kv_type == "f16" and cache * (1 - 34 / 64) >= excess:
            yield "--kv-type q8_0"
        if (percent := ceil_div(100 * (self.fixed + cache), max(free, 1))) < 100:
            yield f"--memory-fraction {percent / 100}"
        if self.workspace / 2 >= excess:
            yield "a lower --max-sequences and --max-batch-tokens"
        for name, bits in _QUANTIZATIONS.items():
            if (
                sum(matrix_bytes(m) - m.rows * m.columns * bits / 8 for m in self.matrices)
                >= excess
            ):
                yield f"a {name} file"
                break


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
