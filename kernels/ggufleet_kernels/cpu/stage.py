"""The CPU as a stage of a split model."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.cores import Cores
from ggufleet_kernels.cpu.crossing import CrossingRecorder
from ggufleet_kernels.cpu.native.rows import Form
from ggufleet_kernels.cpu.packing import pack_all, packed_bytes
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Program
from ggufleet_kernels.cpu.proposals import Proposer
from ggufleet_kernels.cpu.recorder import state_bytes
from ggufleet_kernels.cpu.storage import Storage, out_of_memory
from ggufleet_kernels.host_memory import available_memory
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.split.parts import Part
from ggufleet_kernels.split.placement import Needs
from ggufleet_kernels.split.stage import Inbox, Ports, Signal
from ggufleet_kernels.weights import Floats, Matrix


def cpu_needs(part: Part, capacity: Capacity) -> Needs:
    """`capacity` is a stage's."""
    matrices, shape = _survey(part, capacity)
    return Needs(sum(map(packed_bytes, matrices)), shape.block_bytes, shape.state_bytes)


class CpuStage:
    """A Stage, with the arguments of CpuBackend. Only another like it may come before it.

    Unlike that, it rounds activations to 15 bits and not 8, to be as accurate as the GPUs are.
    """

    device = "cpu"
    gpu_uuid = None
    target = None

    def __init__(self, threads: int | None = None, instructions: str | None = None) -> None:
        self._cores = cores = Cores.choose(threads, instructions)
        self.description, self.processors = cores.description, [(0, cores.processor)]
        self._pool = Pool(cores.threads, cores.instructions)
        self._storage = Storage(Form.TWO_BYTES)
        self._proposals: dict[int, NDArray[np.void]] = {}  # by flight
        self._samples = 0

    def free_memory(self) -> int:
        return available_memory()

    def prepare(self, part: Part, capacity: Capacity) -> Needs:
        self._part, self._capacity = part, capacity
        return cpu_needs(part, capacity)

    def allowance(self, needs: Needs, whole: CacheShape) -> int:
        """As in CpuBackend, the cache leaves most of the host's memory to others by default."""
        room = int(self.free_memory() * self._capacity.memory_fraction) - needs.fixed
        one_sequence = needs.total(whole.holding(self._capacity.context)) - needs.fixed
        least = needs.total(whole.least()) - needs.fixed
        return needs.fixed + min(max(room // 4, least, 2 * one_sequence), room)

    def compile(self, layout: CacheLayout) -> None:
        matrices, shape = _survey(self._part, self._capacity)
        self._storage.reserve_weights(matrices)
        self._recorder = CrossingRecorder(self._storage, shape, layout)
        self._logits: Floats = self._part(self._recorder)
        self._layers = Program(self._recorder.layers.phases, self._cores.instructions)
        if not self._part.sends:
            self._head = Program(self._recorder.head.phases, self._cores.instructions)
            self._proposer = Proposer(self._pool, self._cores.instructions)

    def upload(self) -> None:
        pack_all(self._storage.weights, self._cores.threads)

    def connect(self, sender: str | None, following: Ports | None) -> Ports:
        capacity, inbox = self._capacity, None
        self._inbox = self._outbox = None
        if crossing := self._part.receives:
            shape = capacity.flights, capacity.batch_tokens
            self._inbox = self._storage.array("inbox", crossing.row, *shape)
            inbox = Inbox(self._inbox.ctypes.data, self._inbox)
        if following and following.inbox:
            self._guesses, self._outbox = following.guesses, following.inbox.rows
        else:
            self._guesses = np.zeros(capacity.flights * capacity.samples, np.int32)
        return Ports(inbox, self._guesses)

    def start(self, step: Step, flight: int, after: Signal | None) -> None:
        if after:
            after.wait()
        if self._inbox is None:
            tokens, guessed = step.tokens.copy(), step.tokens < 0
            tokens[guessed] = np.maximum(self._guesses[~tokens[guessed]], 0)
        else:
            tokens = self._inbox["token"][flight, : len(step.tokens)]
        try:
            self._run_layers(step, flight, tokens)
            if self._outbox is None:
                self._propose(step, flight, tokens)
        except MemoryError:
            raise out_of_memory("workspace") from None

    def finish(self, flight: int) -> None:
        """`start` has done it all."""

    def proposals(self, flight: int, count: int) -> NDArray[np.void]:
        return self._proposals.pop(flight)

    def progress(self) -> object:
        return self._pool.progress()

    def logits(self) -> Floats:
        return self._logits[: self._samples].copy()

    def memory(self) -> dict[str, int]:
        return self._storage.sizes.copy()

    def close(self) -> None:
        self._pool.close()
        self._storage = Storage()
        for name in ("_recorder", "_logits", "_layers", "_head", "_inbox", "_outbox", "_guesses"):
            vars(self).pop(name, None)

    def _run_layers(self, step: Step, flight: int, tokens: NDArray[np.int32]) -> None:
        recorder, sampled = self._recorder, step.sampled_rows
        for rows in recorder.inputs.passes(step, tokens):
            own = slice(rows.start, rows.stop)
            if self._inbox is not None:
                recorder.unpack(self._inbox[flight, own])
            self._pool.run(self._layers, len(rows))
            if self._outbox is not None:
                recorder.pack(self._outbox[flight, own])
            else:
                (here,) = np.nonzero((sampled >= rows.start) & (sampled < rows.stop))
                recorder.sampled[here] = recorder.residual[sampled[here] - rows.start]

    def _propose(self, step: Step, flight: int, tokens: NDArray[np.int32]) -> None:
        self._samples = len(step.sampled_rows)
        self._pool.run(self._head, self._samples)
        proposals = self._proposals[flight] = self._proposer.propose(self._logits, step, tokens)
        self._guesses[step.first_guess :][: self._samples] = proposals["guess"]


def _survey(part: Part, capacity: Capacity) -> tuple[list[Matrix], CacheShape]:
    inventory = Inventory()
    part(inventory)
    shape = CacheShape(inventory.attentions, state_bytes(inventory.delta_nets), capacity)
    return inventory.tables + inventory.matrices, shape
