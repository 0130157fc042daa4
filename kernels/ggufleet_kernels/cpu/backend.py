"""The back end for machines with no GPU."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import DeviceError
from ggufleet.sampling import PROPOSAL, make_sampling, propose
from ggufleet.step import PAGE_TOKENS, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cpu.memory import available_memory
from ggufleet_kernels.cpu.native.instructions import choose_instruction_set
from ggufleet_kernels.cpu.packing import pack
from ggufleet_kernels.cpu.pool import Pool, Program
from ggufleet_kernels.cpu.recorder import PASS_ROWS, Recorder, heads_of
from ggufleet_kernels.cpu.storage import Storage, out_of_memory
from ggufleet_kernels.cpu.threads import count_threads
from ggufleet_kernels.dense_only import DenseOnly
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.reference.kv_cache import check_kv_type
from ggufleet_kernels.weights import Floats


class CpuBackend:
    """Runs compiled kernels on a pool of threads.

    `threads` is by default GGUFLEET_THREADS, or the cores that the process may use. `instructions`
    names an instruction set, and is by default the fastest that the processor has.

    A step is computed when it is collected. Computing it on `submit` would hold back each step's
    tokens until the next step was done too.
    """

    gpu_uuid = None

    def __init__(self, threads: int | None = None, instructions: str | None = None) -> None:
        threads = count_threads(threads)
        self._instructions = choose_instruction_set(instructions)
        plural = "s" * (threads > 1)
        self.description = f"cpu ({self._instructions.name}, {threads} thread{plural})"
        self._pool = Pool(threads, self._instructions)
        self._storage = Storage()
        self._pending: deque[Step] = deque()
        self._guesses = np.empty(0, np.int32)

    def compile(self, forward: Forward, capacity: Capacity) -> None:
        inventory = Inventory()
        forward(inventory)
        check_kv_type(inventory.attentions, capacity.kv_type)
        storage = self._storage
        storage.reserve_weights(inventory.tables + inventory.matrices)
        page_bytes = {layer: heads_of(layer, capacity).page_bytes for layer in inventory.attentions}
        self._pages = _count_pages(capacity, storage.sizes["weights"], sum(page_bytes.values()))
        caches = {
            layer: storage.allocate("kv_cache", self._pages * size)
            for layer, size in page_bytes.items()
        }
        self._plan = Recorder(storage, caches, capacity)
        self._logits: Floats = forward(DenseOnly(self._plan)).values
        self._layers = Program(self._plan.layers, self._instructions)
        self._head = Program(self._plan.head, self._instructions)

    def upload(self) -> None:
        weights = list(self._storage.weights.items())
        self._pool.map(lambda index: pack(*weights[index]), len(weights))

    def warm_up(self) -> int:
        zero = np.zeros(1, np.int32)
        self.submit(Step(zero, zero + 1, zero, zero, zero, zero, make_sampling()))
        self.collect()
        return self._pages

    def submit(self, step: Step) -> None:
        self._pending.append(step)

    def collect(self) -> NDArray[np.void]:
        step = self._pending.popleft()
        tokens = step.tokens.copy()
        guessed = tokens < 0
        tokens[guessed] = np.maximum(self._guesses[~tokens[guessed]], 0)
        try:
            self._run_layers(step, tokens)
            self._pool.run(self._head, len(step.sampled_rows))
            proposals = self._propose(step, tokens[step.sampled_rows])
        except MemoryError:
            raise out_of_memory("workspace") from None
        self._guesses = proposals["guess"].copy()
        return proposals

    def progress(self) -> object:
        return self._pool.progress()

    def logits(self) -> Floats:
        return self._logits[: len(self._guesses)].copy()

    def memory(self) -> dict[str, int]:
        return self._storage.sizes.copy()

    def close(self) -> None:
        self._pool.close()
        self._storage = Storage()
        for name in ("_plan", "_logits", "_layers", "_head"):
            vars(self).pop(name, None)

    def _run_layers(self, step: Step, tokens: NDArray[np.int32]) -> None:
        plan = self._plan
        first_rows = step.counts.cumsum() - step.counts
        positions = np.arange(len(tokens)) + np.repeat(step.starts - first_rows, step.counts)
        tables = np.repeat(step.page_offsets, step.counts)
        plan.pages[: len(step.pages)] = step.pages

        for first in range(0, len(tokens), PASS_ROWS):
            count = min(len(tokens) - first, PASS_ROWS)
            rows = slice(first, first + count)
            plan.tokens[:count], plan.tables[:count] = tokens[rows], tables[rows]
            plan.positions[:count] = positions[rows]
            for (rope, head_size), rotations in plan.rotations.items():
                rotations[:count] = rope.table(plan.positions[:count], head_size)
            self._pool.run(self._layers, count)
            (here,) = np.nonzero(step.sampled_rows // PASS_ROWS == first // PASS_ROWS)
            plan.sampled[here] = plan.residual[step.sampled_rows[here] - first]

    def _propose(self, step: Step, inputs: NDArray[np.int32]) -> NDArray[np.void]:
        proposals = np.empty(len(step.sampled_rows), PROPOSAL)

        def propose_row(index: int) -> None:
            row = slice(index, index + 1)
            with np.errstate(all="ignore"):  # a row that stops being finite is reported as NO_TOKEN
                proposals[row] = propose(
                    self._logits[row], step.sampling[row], inputs[row], step.adjustments, step.masks
                )

        self._pool.map(propose_row, len(proposals))
        return proposals


def _count_pages(capacity: Capacity, weight_bytes: int, page_bytes: int) -> int:
    allowed = int(available_memory() * capacity.memory_fraction)
    if weight_bytes > allowed:
        raise DeviceError(
            f"the weights need {weight_bytes >> 20} MiB, but {allowed >> 20} MiB may be used; "
            "choose a smaller file, raise --memory-fraction or free some memory"
        )
    room = allowed - weight_bytes
    fit = room // page_bytes
    if capacity.kv_tokens is None:
        # Unlike a GPU's, this memory is shared, so by default most of it is left to others.
        one_sequence = -(-capacity.context // PAGE_TOKENS)
        wanted = min(one_sequence * capacity.sequences, max(fit // 4, one_sequence))
        pages = max(min(wanted, fit), 1)
    else:
        pages = -(-capacity.kv_tokens // PAGE_TOKENS)
    if pages > fit:
        raise DeviceError(
            f"a KV cache of {pages * PAGE_TOKENS} tokens needs {pages * page_bytes >> 20} MiB, "
            f"but {room >> 20} MiB may be used, which holds {fit * PAGE_TOKENS}; "
            "lower --kv-tokens, raise --memory-fraction or free some memory"
        )
    return pages
