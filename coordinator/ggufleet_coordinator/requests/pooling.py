"""Embedding and reranking, whatever the protocol that asks.

A request is validated, tokenized and cut into batches, which spread over its model's workers. All
of them run on one file: if that is replaced meanwhile, the request begins again on the new one.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import GgufleetError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import InputBatch
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.batch_queue import ReplacedError
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.dispatch import Dispatch
from ggufleet_coordinator.requests.model_text import ModelTexts
from ggufleet_coordinator.requests.usage import Usage
from ggufleet_coordinator.text.pooled_inputs import PooledInputs
from ggufleet_coordinator.workers.catalog import Catalog, ModelFile

_BATCHES_PER_STEP = 2
"""Batches are smaller than a step, so that callers' turns are short and workers fill evenly."""

_CHARACTERS_PER_INPUT = 20
"""Each input costs as much as this many more characters would."""

INLINE_FLOATS = 2**18
"""Normalizing or copying this many holds the loop for about a millisecond."""

RunText = Callable[[Callable[[], PooledInputs], int], Awaitable[PooledInputs]]
"""Runs work that costs as much as tokenizing so many characters, without stalling the loop."""


@dataclass(frozen=True)
class PooledReply:
    values: NDArray[np.float32]
    """A row for each input."""
    model: str
    fingerprint: str
    prompt_tokens: int
    truncated: list[int]


class Pooling:
    """Serves the `current_request`, as Inference does."""

    def __init__(
        self, catalog: Catalog[ModelFile], dispatch: Dispatch, texts: ModelTexts, run: RunText
    ) -> None:
        self._catalog = catalog
        self._dispatch = dispatch
        self._texts = texts
        self._run = run

    async def embed(self, request: api.EmbedRequest) -> PooledReply:
        """Returns vectors of length 1."""
        validation.check_embed(request)

        def encode(file: ModelFile) -> PooledInputs:
            layout, size = self._texts.layout(file), self._texts.tokenizer(file).size
            validation.check_embed_fits(request, file.pooling.width, size)
            limit = min(request.max_tokens or file.context, file.context)
            truncate = request.truncate or request.HasField("max_tokens")
            if request.texts:
                return layout.texts(request.texts, limit, truncate=truncate)
            rows = (row.ids[:] for row in request.tokens)  # Slicing is thrice as fast as iterating.
            return layout.token_ids(rows, limit, truncate=truncate)

        count = len(request.texts) + len(request.tokens)
        characters = request.ByteSize() + count * _CHARACTERS_PER_INPUT
        finish = partial(_normalized, dimensions=request.dimensions or None)
        return await self._answer(request.model, api.TASK_EMBED, encode, characters, finish)

    async def rerank(self, request: api.RerankRequest) -> api.RerankResponse:
        validation.check_rerank(request)

        def encode(file: ModelFile) -> PooledInputs:
            return self._texts.layout(file).pairs(
                request.query,
                request.documents,
                file.context,
                truncate=request.truncate or request.HasField("max_document_tokens"),
                document_limit=request.max_document_tokens or None,
            )

        # The query is tokenized once, and its ids are copied for each document.
        each = _CHARACTERS_PER_INPUT + len(request.query) // 16
        characters = request.ByteSize() + len(request.documents) * each
        reply = await self._answer(request.model, api.TASK_RERANK, encode, characters, np.ravel)
        # Logits are compared, because the scores of the best can all round to 1.
        order = np.argsort(-reply.values, kind="stable")[: request.top_n or None]
        scores = np.exp(-np.logaddexp(0, -reply.values[order].astype(np.float64)))
        return api.RerankResponse(
            results=[
                api.RerankResult(index=index, relevance_score=score)
                for index, score in zip(order.tolist(), scores.tolist(), strict=True)
            ],
            model=reply.model,
            prompt_tokens=reply.prompt_tokens,
            truncated=reply.truncated,
        )

    async def _answer(
        self,
        model: str,
        task: api.Task.ValueType,
        encode: Callable[[ModelFile], PooledInputs],
        characters: int,
        finish: Callable[[NDArray[np.float32]], NDArray[np.float32]],
    ) -> PooledReply:
        file = self._catalog.find(model, current_request.get().request_id, task)
        arrival, held = time.monotonic(), 0
        while True:
            inputs = await self._run(partial(encode, file), characters)
            if (more := _added_bytes(inputs, file) - held) > 0:
                current_request.get().hold_memory(more)
                held += more
            try:
                rows = await self._compute(file, inputs, arrival)
            except ReplacedError:
                file = self._catalog.find(file.name, task=task)
                continue
            slow = rows.size > INLINE_FLOATS
            values = await asyncio.to_thread(finish, rows) if slow else finish(rows)
            tokens = len(inputs.tokens)
            return PooledReply(values, file.name, file.fingerprint, tokens, inputs.truncated)

    async def _compute(
        self, file: ModelFile, inputs: PooledInputs, arrival: float
    ) -> NDArray[np.float32]:
        """Returns the workers' rows, and accounts for them as for one prompt."""
        call, metrics, tokens = current_request.get(), file.metrics, len(inputs.tokens)
        if not tokens:
            return np.empty((0, file.pooling.width), np.float32)
        await call.prepay(tokens)
        call.usages.append(usage := Usage(file.name, arrival))
        size = max(file.pooling.batch_tokens // _BATCHES_PER_STEP, 1)
        batches = list(_batches(inputs, size, call.request_id))
        outcome = "cancelled"
        metrics.waiting.inc()
        try:
            results = await self._dispatch.pool(file, call.sharer, call.policy, batches)
            outcome = "stop"
        except ReplacedError:
            raise
        except GgufleetError:
            outcome = "error"
            raise
        finally:
            metrics.waiting.dec()
            metrics.finished[outcome].inc()
            metrics.latency.observe(time.monotonic() - arrival)
        usage.placed_at, usage.prompt_tokens = results.placed_at, tokens
        metrics.queue_time.observe(results.placed_at - arrival)
        metrics.prompt_tokens.inc(tokens)
        metrics.pooled_inputs.inc(len(inputs.lengths))
        metrics.truncated_inputs.inc(len(inputs.truncated))
        return np.frombuffer(b"".join(results.values), "<f4").reshape(len(inputs.lengths), -1)


def _added_bytes(inputs: PooledInputs, file: ModelFile) -> int:
    """Vectors, and the tokens of pairs, can take far more room than their request did."""
    pairs = inputs.tokens.itemsize * len(inputs.tokens) if inputs.first_segment_lengths else 0
    return pairs + len(inputs.lengths) * file.pooling.width * np.float32().itemsize


def _batches(inputs: PooledInputs, size: int, request_id: str) -> Iterator[InputBatch]:
    """Cuts the inputs into runs of at most `size` tokens, or of one longer input."""
    ends = np.cumsum(inputs.lengths)
    first = start = 0
    while first < len(ends):
        last = max(int(ends.searchsorted(start + size, "right")), first + 1)
        end = int(ends[last - 1])
        yield InputBatch(
            tokens=inputs.tokens[start:end].tobytes(),
            lengths=inputs.lengths[first:last],
            first_segment_lengths=inputs.first_segment_lengths[first:last],
            request_id=request_id,
        )
        first, start = last, end


def _normalized(rows: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    rows = rows[:, :dimensions]
    lengths = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
    return np.asarray(rows / np.maximum(lengths, np.finfo(np.float32).tiny), "<f4")
