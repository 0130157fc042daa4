"""The back end for machines with no GPU."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity, warm_up_step
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.cores import Cores
from ggufleet_kernels.cpu.drafting import DraftRecorder
from ggufleet_kernels.cpu.packing import pack_all
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.proposals import Proposer
from ggufleet_kernels.cpu.recorder import state_bytes
from ggufleet_kernels.cpu.runner import Runner
from ggufleet_kernels.cpu.storage import Storage, out_of_memory
from ggufleet_kernels.draft_passes import NO_DRAFTS, DraftPasses, guess_places, needs_passes
from ggufleet_kernels.draft_states import DraftStates
from ggufleet_kernels.drafter import Drafter, DraftInventory
from ggufleet_kernels.host_memory import available_memory
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.weights import Floats


class CpuBackend:
    """Runs compiled kernels on a pool of threads.

    `threads` is by default GGUFLEET_THREADS, or the cores that the process may use. `instructions`
    names an instruction set, and is by default GGUFLEET_INSTRUCTIONS, or the fastest there is.

    A step is computed when it is collected. Computing it on `submit` would hold back each step's
    tokens until the next step was done too.
    """

    gpu_uuid = None

    def __init__(self, threads: int | None = None, instructions: str | None = None) -> None:
        self._cores = cores = Cores.choose(threads, instructions)
        self.description, self.processors = cores.description, [(0, cores.processor)]
        self._pool = Pool(cores.threads, cores.instructions)
        self._proposer = Proposer(self._pool, self._cores.instructions)
        self._storage = Storage()
        self._pending: deque[Step] = deque()
        self._samples = 0
        self._drafts = NO_DRAFTS

    def compile(self, forward: Forward, capacity: Capacity, drafter: Drafter | None = None) -> None:
        inventory, drafting = Inventory(), DraftInventory(drafter)
        forward(inventory)
        storage, instructions = self._storage, self._cores.instructions
        states = state_bytes(inventory.delta_nets + drafting.delta_nets)
        shape = CacheShape(inventory.attentions, states, capacity, drafting.attentions)
        storage.reserve_weights(
            inventory.tables + inventory.matrices + drafting.tables + drafting.matrices
        )
        self._layout = _size_cache(shape, storage.sizes["weights"])
        self._drafter, self._first_draft = drafter, capacity.samples
        self._draft_states = DraftStates(self._layout.state_slots)
        self._guesses = np.zeros(guess_places(capacity), np.int32)
        recorder = DraftRecorder(storage, shape, self._layout)
        self._model = Runner(recorder, instructions, forward, drafter.follow if drafter else None)
        if drafter:
            recorder = DraftRecorder(storage, shape.for_drafter(), self._layout)
            self._draft_pass = Runner(recorder, instructions, drafter.forward)

    def upload(self) -> None:
        pack_all(self._storage.weights, self._cores.threads)

    def warm_up(self) -> CacheLayout:
        self.submit(warm_up_step(self._layout))
        self.collect()
        return self._layout

    def submit(self, step: Step) -> None:
        self._pending.append(step)

    def collect(self) -> NDArray[np.void]:
        step = self._pending.popleft()
        self._drafts = NO_DRAFTS
        if needs_passes(step):
            passes = DraftPasses(step, self._drafter, self._first_draft, self._draft_states)
            for each, first_guess in passes:
                self._propose(self._draft_pass, each, first_guess)
            step, places = passes.drafted_step()
            self._drafts = self._guesses[places]
        self._samples = len(step.sampled_rows)
        return self._propose(self._model, step, 0)

    def drafts(self) -> NDArray[np.int32]:
        return self._drafts

    def progress(self) -> object:
        return self._pool.progress()

    def logits(self) -> Floats:
        return self._model.logits[: self._samples].copy()

    def memory(self) -> dict[str, int]:
        return self._storage.sizes.copy()

    def close(self) -> None:
        self._pool.close()
        self._storage = Storage()
        for name in ("_model", "_draft_pass"):
            vars(self).pop(name, None)

    def _propose(self, runner: Runner, step: Step, first_guess: int) -> NDArray[np.void]:
        tokens = step.tokens.copy()
        guessed = tokens < 0
        tokens[guessed] = self._guesses[~tokens[guessed]]
        try:
            runner.run(self._pool, step, tokens)
            proposals = self._proposer.propose(runner.logits, step, tokens)
        except MemoryError:
            raise out_of_memory("workspace") from None
        self._guesses[first_guess:][: len(proposals)] = np.maximum(proposals["guess"], 0)
        return proposals


def _size_cache(shape: CacheShape, weight_bytes: int) -> CacheLayout:
    capacity = shape.capacity
    allowed = int(available_memory() * capacity.memory_fraction)
    if weight_bytes > allowed:
        raise DeviceError(
            f"the weights need {weight_bytes >> 20} MiB, but {allowed >> 20} MiB may be used; "
            "choose a smaller file, raise --memory-fraction or free some memory"
        )
    room = allowed - weight_bytes
    least = shape.least() if capacity.kv_tokens else shape.holding(1)
    if (states := least.state_slots * shape.state_bytes) > room:
        raise DeviceError(
            f"{least.state_slots} slots of recurrent state need {states >> 20} MiB, but "
            f"{room >> 20} MiB may be used; lower --state-slots, raise --memory-fraction or free "
            "some memory"
        )
    if (needed := shape.total_bytes(least)) > room:
        raise DeviceError(
            f"a KV cache of {least.tokens} tokens needs {needed >> 20} MiB, but {room >> 20} MiB "
            f"may be used, which holds {max(shape.within(room).tokens, 0)}; "
            "lower --kv-tokens, raise --memory-fraction or free some memory"
        )
    # Unlike a GPU's, this memory is shared, so by default most of it is left to others.
    one_sequence = shape.total_bytes(shape.holding(capacity.context))
    if shape.state_bytes and not capacity.state_slots:
        one_sequence *= 2  # `within` gives half of the room to recurrent state
    return shape.within(min(max(room // 4, needed, one_sequence), room))
