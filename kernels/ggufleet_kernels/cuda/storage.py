"""Every buffer that a model needs, known before any is allocated."""

import copy
from collections.abc import Callable, Hashable

import numpy as np

from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import PROPOSAL
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.layout import TILE, matrix_bytes, round_up
from ggufleet_kernels.cuda.program import Buffer, Purpose
from ggufleet_kernels.draft_passes import guess_places
from ggufleet_kernels.mailbox import Mailbox
from ggufleet_kernels.weights import Attention, DeltaNet, Floats, Matrix, Norm


class Storage:
    """Asking twice for a thing gives one buffer, so all layers and all graphs share workspace."""

    def __init__(self, cache_shape: CacheShape, width: int) -> None:
        self.cache_shape = cache_shape
        self.capacity = capacity = cache_shape.capacity
        self.rows = round_up(capacity.batch_tokens, TILE)  # in every activation buffer
        self._buffers: dict[Hashable, Buffer] = {}
        self._start_stream(width)
        self.step = self.scratch("step", 0)  # sized with the logits
        # These two are host memory that the device writes to. Proposals has room for every step in
        # flight, each with its drafts.
        proposal_bytes = capacity.flights * guess_places(capacity) * PROPOSAL.itemsize
        self.proposals = Buffer("proposals", "workspace", proposal_bytes)
        self.progress = Buffer("progress", "workspace", 8)
        self.mailbox: Mailbox | None = None  # if the CPU runs experts
        self.mailbox_memory = Buffer("mailbox", "workspace", 0)  # the host's too

    def for_drafter(self, width: int) -> "Storage":
        """The same buffers, as a drafter sees them. It never runs while the model does."""
        view = copy.copy(self)
        view.cache_shape = self.cache_shape.for_drafter()
        view._start_stream(width)
        return view

    def buffers(self, purpose: Purpose) -> list[Buffer]:
        return [buffer for buffer in self._buffers.values() if buffer.purpose == purpose]

    def matrix(self, matrix: Matrix) -> Buffer:
        new = Buffer(matrix.name, "weights", matrix_bytes(matrix), matrix)
        return self._buffers.setdefault(matrix, new)

    def constant(self, name: str, owner: Hashable, make: Callable[[], Floats]) -> Buffer:
        """Floats that belong to `owner`, padded with zeros to a whole tile."""
        if (name, owner) not in self._buffers:
            values = make().astype(np.float32, copy=False).ravel()
            values = np.pad(values, (0, -len(values) % TILE))
            self._buffers[name, owner] = Buffer(name, "weights", values.nbytes, values)
        return self._buffers[name, owner]

    def deferred(
        self, name: str, owner: Hashable, count: int, make: Callable[[], Floats]
    ) -> Buffer:
        """A constant of `count` floats that is too slow to make for a plan. The upload makes it."""
        new = Buffer(name, "weights", 4 * round_up(count, TILE), make)
        return self._buffers.setdefault((name, owner), new)

    def scratch(self, name: str, nbytes: int) -> Buffer:
        buffer = self._buffers.setdefault(name, Buffer(name, "workspace", 0))
        buffer.nbytes = max(buffer.nbytes, nbytes)
        return buffer

    def activations(self, name: str, columns: int, itemsize: int) -> Buffer:
        """Each width gets its own, so that its padding stays zero."""
        return self.scratch(f"{name} [{columns}]", self.rows * round_up(columns, TILE) * itemsize)

    def cache(self, attention: Attention) -> Buffer:
        """A layer's first page. It has no size of its own, and no address until `place_caches`."""
        owner = attention.kv_source or attention
        return self._buffers.setdefault(owner, Buffer("KV cache", "kv_cache", 0))

    def state(self, layer: DeltaNet, slot_bytes: int) -> Buffer:
        """A layer's slots of recurrent state. Its size is that of one, until they are allocated."""
        return self._buffers.setdefault(layer, Buffer("state", "recurrent_state", slot_bytes))

    def place_caches(self, address: int, layout: CacheLayout) -> None:
        for layer, buffer in self._buffers.items():
            if isinstance(layer, Attention):
                buffer.address = address + self.cache_shape.offset(layer, layout.blocks)

    def _start_stream(self, width: int) -> None:
        self.width = width  # of the residual stream
        self.unit_norm = Norm(np.ones(width, np.float32), 0.0)
        self.residual = self.activations("residual", width, 4)
