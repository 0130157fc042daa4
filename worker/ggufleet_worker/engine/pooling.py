"""The loop that turns coordinators' batches of inputs into steps, and steps into vectors."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.v1.worker_pb2 import (
    AttachRequest,
    AttachResponse,
    Failure,
    Hello,
    InputBatch,
    Pooled,
    Status,
)
from ggufleet_kernels.pooling_backend import PackedStep, PoolingBackend
from ggufleet_kernels.weights import Floats
from ggufleet_worker.engine.base import LOGGED_ID_LENGTH, BaseEngine, Send
from ggufleet_worker.engine.commands import read_batch
from ggufleet_worker.scheduler.packer import Packer, Piece, PoolingJob
from ggufleet_worker.telemetry.sensors import Sensors
from ggufleet_worker.telemetry.step_meter import StepTimer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stream:
    send: Send
    jobs: dict[int, PoolingJob] = field(default_factory=dict)  # by the coordinator's ids


class PoolingEngine(BaseEngine):
    """Serves an embedding or reranking model. `open_pooling_engine` makes one."""

    def __init__(
        self,
        backend: PoolingBackend,
        hello: Hello,
        sensors: Sensors,
        load_seconds: dict[str, float],
    ) -> None:
        super().__init__(hello, sensors, load_seconds)
        self.meter = StepTimer(hello.model)
        self._backend = backend
        self._packer = Packer(hello.pooling.batch_tokens, hello.max_sequences)
        self._streams: dict[int, _Stream] = {}
        self._in_flight: deque[tuple[PackedStep, list[Piece]]] = deque()

    def status(self) -> Status:
        steps = [step for step, _ in self._in_flight.copy()]
        return Status(
            running=sum(len(step.lengths) for step in steps),
            waiting=self._packer.waiting,
            kv_tokens_used=sum(len(step.tokens) for step in steps),
            kv_tokens=2 * max(self.hello.pooling.batch_tokens, self.hello.context_length),
            memory=self.sensors.recent_memory,
            stalled_seconds=self.stalled_seconds,
        )

    def progress(self) -> object:
        return self.rounds, self._backend.progress()

    def run(self) -> None:
        self.idle = False
        while not self._stopped:
            self.rounds += 1
            # The next step is on the device before the last is read, so the device never waits.
            unread = bool(self._in_flight)
            if pieces := self._packer.pack():
                self._submit(pieces)
            if unread:
                self._finish()
            elif not pieces:
                self.idle = True
                call = self._inbox.get()
                self.idle = False
                call()
            self._apply_commands()

    def _submit(self, pieces: list[Piece]) -> None:
        step = PackedStep(*map(np.concatenate, zip(*(each.arrays for each in pieces), strict=True)))
        if not self._in_flight:
            self.meter.restart()
        self._backend.submit(step)
        self._in_flight.append((step, pieces))

    def _finish(self) -> None:
        results = self._backend.collect()
        step, pieces = self._in_flight.popleft()
        self.meter.count_rows(len(step.tokens))
        self.meter.end_step(time.perf_counter())
        self.prompt_tokens += len(step.tokens)
        self.pooled_inputs += len(step.lengths)
        first = 0
        for piece in pieces:
            self._deliver(piece, results[first : first + piece.inputs])
            first += piece.inputs

    def _deliver(self, piece: Piece, results: Floats) -> None:
        job = piece.job
        stream = self._streams.get(job.stream)
        if not stream or stream.jobs.get(job.id) is not job:  # It has been released or has failed.
            return
        if not np.isfinite(results).all():
            message = "the model's result for an input is not finite; its weights may be damaged"
            self._fail(stream, job.request_id, Failure(id=job.id, message=message))
            return
        job.results.append(results.tobytes())
        if piece.end == job.inputs:
            del stream.jobs[job.id]
            stream.send(AttachResponse(pooled=Pooled(id=job.id, values=b"".join(job.results))))

    def _open(self, number: int, send: Send) -> None:
        self._streams[number] = _Stream(send)

    def _close(self, number: int) -> None:
        for job in self._streams.pop(number).jobs.values():
            self._packer.remove(job)

    def _apply(self, number: int, request: AttachRequest, arrival: float) -> None:
        if not (stream := self._streams.get(number)):
            return
        for start in request.starts:
            message = f"{self.hello.model} embeds or reranks, and cannot generate"
            self._fail(
                stream, start.request_id, Failure(id=start.id, invalid=True, message=message)
            )
        for batch in request.batches:
            self._add(number, stream, batch)
        for id in request.releases:
            self._free(stream, id)

    def _add(self, number: int, stream: _Stream, batch: InputBatch) -> None:
        try:
            if batch.id in stream.jobs:
                raise RequestError(f"batch {batch.id} was sent twice")
            job = read_batch(batch, number, self._vocabulary_size, self.hello.context_length)
        except RequestError as error:
            failure = Failure(id=batch.id, invalid=True, message=str(error))
            self._fail(stream, batch.request_id, failure)
            return
        stream.jobs[job.id] = job
        self._packer.add(job)

    def _free(self, stream: _Stream, id: int) -> None:
        if job := stream.jobs.pop(id, None):
            self._packer.remove(job)

    def _fail(self, stream: _Stream, request_id: str, failure: Failure) -> None:
        extra = {"request_id": request_id[:LOGGED_ID_LENGTH]}
        log.warning("batch %d failed: %s", failure.id, failure.message, extra=extra)
        self._free(stream, failure.id)
        stream.send(AttachResponse(failure=failure))
