"""The operations that join a GPU to the other stages of a split model."""

from ggufleet_kernels.crossing import Crossing
from ggufleet_kernels.cuda.builder import Value
from ggufleet_kernels.cuda.drafting import DraftRecorder
from ggufleet_kernels.cuda.inputs import step_words
from ggufleet_kernels.cuda.program import Buffer, Kernel
from ggufleet_kernels.cuda.storage import Storage


def crossing_rows(storage: Storage, crossing: Crossing) -> Buffer:
    """The step's records of Crossing.row: as they were received, and then as they are sent."""
    return storage.scratch("crossing", storage.capacity.batch_tokens * crossing.row.itemsize)


class CrossingRecorder(DraftRecorder):
    """StageOps. The stage copies `crossing_rows` in before the graph, and out after it."""

    def receive(self, crossing: Crossing) -> tuple[Value, Value | None]:
        x, residual = self.graph.residual(crossing.norm, None)
        embeddings = None
        if crossing.embeddings:
            columns = crossing.embeddings.projection.rows
            embeddings = Value(self._storage.activations("layer embeddings", columns, 4), columns)
        self._launch("receive", crossing, embeddings, *residual)
        return x, embeddings

    def send(self, crossing: Crossing, x: Value, embeddings: Value | None) -> None:
        storage = self._storage
        storage.scratch("step", 4 * step_words(storage.cache_shape, 0))  # as `select` would
        self._launch("send", crossing, embeddings, storage.residual, x.stats)

    def _launch(
        self, name: str, crossing: Crossing, embeddings: Value | None, *stream: Buffer | None
    ) -> None:
        graph, (_, tokens) = self.graph, self._tokens()
        (columns,) = crossing.row["embeddings"].shape
        kernel = Kernel.of(name, EMBEDDINGS=columns, **graph.activations)
        rows = crossing_rows(self._storage, crossing)
        arguments = rows, tokens, embeddings.buffer if embeddings else None, *stream
        graph.launch(name, kernel, (graph.rows, 1, 1), 1024, arguments)
