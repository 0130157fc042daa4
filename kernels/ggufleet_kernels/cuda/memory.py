"""Adds up what a model will take on a GPU, and sizes the KV cache from the rest. Needs no GPU."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.crossing import crossing_rows
from ggufleet_kernels.cuda.layout import ceil_div, matrix_bytes, round_up
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import Launch
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.split.placement import Needs
from ggufleet_kernels.weights import Matrix

# The driver's share, as measured on an H100.
CONTEXT_BYTES = 526 << 20
_BYTES_PER_LAUNCH = 4096  # in a graph
_GRAIN = 2 << 20  # to which it rounds up a large allocation

_SMALL_BATCH = 256  # tokens

_PURPOSE_NAMES = {"kv_cache": "KV cache", "recurrent_state": "state"}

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
    matrices: tuple[Matrix, ...]
    shape: CacheShape
    drafter: int  # of the weights

    @classmethod
    def of(cls, plan: Plan) -> "Budget":
        storage = plan.storage
        sources = [buffer.source for buffer in storage.buffers("weights")]
        return cls(
            **fixed_memory(storage, plan.graphs),
            matrices=tuple(source for source in sources if isinstance(source, Matrix)),
            shape=storage.cache_shape,
            drafter=sum(map(matrix_bytes, plan.draft_matrices)),
        )

    @property
    def fixed(self) -> int:
        return self.weights + self.workspace + self.graphs

    def cache(self, free: int, splits: Iterable[str] = ()) -> CacheLayout:
        """The cache's size when `free` bytes are free, or a DeviceError that says what fits.

        That ends with `splits`, the ways to bring in other devices.
        """
        allowed = int(free * self.shape.capacity.memory_fraction)
        least, fitting = self.shape.least(), self.shape.within(allowed - self.fixed)
        if fitting.blocks >= least.blocks:
            return fitting
        caches = self.shape.nbytes(least)
        needed = self.fixed + sum(caches.values())
        parts = {"weights": self.weights, "workspace": self.workspace}
        parts |= {_PURPOSE_NAMES[purpose]: nbytes for purpose, nbytes in caches.items()}
        listed = ", ".join(f"{name} {size(n)}" for name, n in Counter(parts).most_common())
        cures = [*self._cures(free, caches, fitting, needed - allowed), *splits]
        raise DeviceError(
            f"the model needs {size(needed)} ({listed}), but {size(free)} is free and "
            f"{size(allowed)} of that may be used; it would fit with "
            + (", or ".join(cures) or "a larger GPU")
        )

    def _cures(
        self, free: int, caches: dict[str, int], fitting: CacheLayout, excess: int
    ) -> Iterator[str]:
        capacity = self.shape.capacity
        lookahead = capacity.kv_tokens or capacity.batch_tokens  # --kv-tokens counts every page
        if tokens := fitting.longest(capacity.kv_tokens or capacity.context, lookahead):
            yield f"{'--kv-tokens' if capacity.kv_tokens else '--context'} {tokens}"
        wanted = capacity.least_kv_tokens
        if not capacity.kv_tokens and fitting.longest(wanted, _SMALL_BATCH) == wanted:
            yield f"--max-batch-tokens {_SMALL_BATCH}"  # windowed layers also hold a whole step
        if capacity.kv_type == "f16" and caches["kv_cache"] * (1 - 34 / 64) >= excess:
            yield "--kv-type q8_0"
        if self.drafter >= excess:
            yield "--speculate lookup"
        if capacity.state_slots and caches.get("recurrent_state", 0) > excess:
            yield "a lower --state-slots"
        if (percent := ceil_div(100 * (self.fixed + sum(caches.values())), max(free, 1))) < 100:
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


def fixed_memory(storage: Storage, graphs: Iterable[Sequence[Launch]]) -> dict[str, int]:
    """The bytes of weights, workspace and graphs."""
    large = [b.nbytes for b in storage.buffers("workspace") if b.nbytes > _GRAIN // 2]
    return {
        "weights": sum(buffer.nbytes for buffer in storage.buffers("weights")),
        "workspace": sum(round_up(nbytes, _GRAIN) for nbytes in large) + _GRAIN,
        "graphs": _BYTES_PER_LAUNCH * sum(map(len, graphs)),
    }


def gpu_needs(plan: Plan) -> Needs:
    """Of one stage of a split model, with the inbox that it has where there are peer copies."""
    storage, shape = plan.storage, plan.storage.cache_shape
    fixed = sum(fixed_memory(storage, plan.graphs).values())
    if plan.receives:
        fixed += storage.capacity.flights * crossing_rows(storage, plan.receives).nbytes
    return Needs(fixed, shape.block_bytes, shape.state_bytes)


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
