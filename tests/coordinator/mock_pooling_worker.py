"""A worker for an embedding model or a reranker, whose results follow from its inputs' ids."""

import string
from itertools import pairwise

import numpy as np

from ggufleet.v1 import worker_pb2 as wire
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from tests.coordinator.mock_worker import DIE, MockWorker

LETTERS = string.ascii_lowercase
TOKENS = ["[UNK]", "[CLS]", "[SEP]", *(f"\u2581{each}" for each in LETTERS), *LETTERS]
CLS, SEP, A = 1, 2, 3
WIDTH, CONTEXT, STEP_TOKENS = 4, 32, 64


def ids_of(text):
    """For words of one letter."""
    return [CLS, *(A + LETTERS.index(word) for word in text.split()), SEP]


def row_of(ids, mark=1):
    return [len(ids), sum(ids), ids[-1], mark]


def vector_of(ids, mark=1, dimensions=WIDTH):
    row = np.array(row_of(ids, mark)[:dimensions])
    return row / np.linalg.norm(row)


class MockPoolingWorker(MockWorker):
    """A reranker's logit is the number of a's in the document, less that of its other words."""

    def __init__(self, *, ranks=False, mark=1, width=WIDTH, **hello):
        kind = wire.POOLING_TYPE_RANK if ranks else wire.POOLING_TYPE_MEAN
        model = {"type": kind, "width": 1 if ranks else width, "batch_tokens": STEP_TOKENS}
        frame = {"bos_id": CLS, "closing_id": SEP, "unknown_id": 0, "add_bos": True}
        types = [3] * 3 + [1] * (len(TOKENS) - 3)
        self._ranks, self._mark = ranks, mark
        self.batches, self.released = [], []
        self.held = None
        """While this is a list, batches wait in it for `answer`."""
        self.poison = None
        """It dies of a batch that has this token."""
        fields = {
            "model": "reranker" if ranks else "embedder",
            "fingerprint": f"file {ranks} {mark}",
            "architecture": "bert",
            "context_length": CONTEXT,
            "pooling": model,
            "vocabulary": Vocabulary(
                kind="bert", tokens=TOKENS, token_types=types, lowercase=True, **frame
            ),
        }
        super().__init__(**fields | hello)

    def answer(self, count=None):
        """Answers the oldest of `held`, or all of them and every later batch."""
        with self._changed:
            ready, self.held = self.held[:count], None if count is None else self.held[count:]
            for batch in ready:
                self.tell(self._pooled(batch))

    def _obey(self, request, live):
        if request.starts:
            self.breaches.append(request)
        self.batches += request.batches
        self.released += request.releases
        if self.held is None:
            self._told += map(self._pooled, request.batches)
        else:
            waiting = [*self.held, *request.batches]
            self.held = [batch for batch in waiting if batch.id not in request.releases]

    def _pooled(self, batch):
        tokens = np.frombuffer(batch.tokens, "<i4").tolist()
        if self.poison in tokens:
            return DIE
        inputs = [tokens[a:b] for a, b in pairwise(np.cumsum([0, *batch.lengths]))]
        if self._ranks:
            pairs = zip(inputs, batch.first_segment_lengths, strict=True)
            rows = [sum(1 if id == A else -1 for id in ids[first:-1]) for ids, first in pairs]
        else:
            rows = [row_of(ids, self._mark) for ids in inputs]
        values = np.array(rows, "<f4").tobytes()
        return wire.AttachResponse(pooled=wire.Pooled(id=batch.id, values=values))
