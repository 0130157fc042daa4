"""The operations of an MTP block on a GPU."""

from typing import Any

from ggufleet.step import STATE_RING
from ggufleet_kernels.cuda.builder import Value
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.program import Define, Kernel, Within
from ggufleet_kernels.cuda.recorder import Recorder
from ggufleet_kernels.drafter import Pairing
from ggufleet_kernels.weights import Norm


class DraftRecorder(Recorder):
    """DraftOps. After `logits`, `last_stream` is the residual stream that it read."""

    def logits(self, x: Value, *arguments: Any, **options: Any) -> Value:
        self.last_stream = x
        return super().logits(x, *arguments, **options)

    def embed_pair(self, pairing: Pairing, next_norm: Norm, x: Value | None = None) -> Value:
        graph, storage = self.graph, self._storage
        zeros, _ = graph.residual(next_norm, x)
        pairs = Value(storage.activations("pairs", 2 * storage.width, 2), 2 * storage.width)
        kernel = Kernel.of(
            "embed_pair",
            FORMAT=pairing.table.type.name,
            TOKEN_EPSILON=pairing.token_norm.epsilon,
            HIDDEN_EPSILON=pairing.hidden_norm.epsilon,
            **self._hidden(x or zeros),
        )
        arguments = (
            *self._tokens(),
            storage.matrix(pairing.table),
            *map(graph.gain, (pairing.token_norm, pairing.hidden_norm)),
            *((x.buffer, x.stats) if x else (None, None)),
            *(self._lanes(), pairs.buffer, storage.residual, zeros.stats),
        )
        graph.launch("embed_pair", kernel, (graph.rows, 1, 1), 1024, arguments)
        if x:  # before the projection overwrites it
            self.keep_hidden(x, own=False)
        return self.project(zeros, pairs, pairing.projection, next_norm)

    def keep_hidden(self, x: Value, *, own: bool = True) -> None:
        kernel = Kernel.of("keep_hidden", OWN=own, **self._hidden(x))
        arguments = x.buffer, x.stats, self._lanes()
        self.graph.launch("keep_hidden", kernel, (self.graph.rows, 1, 1), 1024, arguments)

    def _hidden(self, x: Value) -> dict[str, Define]:
        """The macros of src/hidden.cuh."""
        return {"EPSILON": x.epsilon or 0.0, "RING": STATE_RING, **self.graph.activations}

    def _lanes(self) -> Within:
        """Returns lane 0. The block's own lanes lie before it."""
        storage = self._storage
        half = storage.capacity.sequences * STATE_RING * round_up(storage.width, TILE) * 2
        return Within(storage.scratch("hidden states", 2 * half), half)
