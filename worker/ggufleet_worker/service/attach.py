"""Carries the worker protocol between gRPC streams and the engine."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty

import grpc

from ggufleet.rpc.channel import FINISH_ON_DRAIN, KNOWS_POOLING
from ggufleet.rpc.credentials import Keys, authorization
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse
from ggufleet.v1.worker_pb2_grpc import WorkerServiceServicer
from ggufleet_worker.engine.base import BaseEngine
from ggufleet_worker.service.outbox import Outbox

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2
_HANG_UP_SECONDS = 1.0
"""An idle worker that drains waits this long for a frozen coordinator, or a Start on its way."""


class WorkerService(WorkerServiceServicer):
    """Refuses coordinators until it is given an engine. Each then has a reader and a writer."""

    def __init__(self, token: str | None) -> None:
        self.engine: BaseEngine | None = None
        self.draining = False
        """Once this is set, no more streams begin."""
        self._grace_ends = self._busy_at = 0.0
        self._keys = Keys({"coordinator": token}) if token else None
        self._outboxes: dict[Outbox, bool] = {}
        """For each stream, whether its coordinator can let a draining worker finish."""

    def drain(self, grace_seconds: float) -> None:
        """Tell every coordinator at once. The streams that may not finish end now."""
        self._busy_at = time.monotonic()
        self._grace_ends, self.draining = self._busy_at + grace_seconds, True
        for outbox, may_finish in self._outboxes.copy().items():
            if self.engine and may_finish and grace_seconds:
                outbox.put(self._heartbeat(self.engine))
            else:
                outbox.put(None)

    def finishing(self) -> bool:
        """Whether a coordinator still needs this draining worker, within its grace period."""
        if not (self.engine and any(self._outboxes.copy().values())):
            return False
        status, now = self.engine.status(), time.monotonic()
        if status.running or status.waiting:
            self._busy_at = now
        return now < min(self._grace_ends, self._busy_at + _HANG_UP_SECONDS)

    def Attach(
        self, requests: Iterator[AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[AttachResponse]:
        if self._keys and not self._keys.identify(authorization(context.invocation_metadata())):
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                "the token is missing or wrong; give both sides one --worker-token-file",
            )
        if self.draining:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is stopping")
        engine = self.engine
        if engine is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is still loading its model")
        peer, offers = context.peer(), set(map(tuple, context.invocation_metadata()))
        if engine.hello.HasField("pooling") and KNOWS_POOLING not in offers:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                "this worker embeds or reranks, and the coordinator is too old for it; upgrade it",
            )
        # Run-ahead bounds this queue: a coordinator that reads nothing can commit nothing.
        outbox = Outbox()
        may_finish = FINISH_ON_DRAIN in offers
        self._outboxes[outbox] = may_finish
        stream = engine.attach(outbox.put)

        # The reader cleans up, since it sees every kind of end and the writer may be stuck.
        def read() -> None:
            log.info("a coordinator attached from %s", peer)
            try:
                with suppress(grpc.RpcError):
                    for request in requests:
                        outbox.follow(request)
                        engine.command(stream, request)
            finally:
                engine.detach(stream)
                del self._outboxes[outbox]
                outbox.put(None)
                log.info("the coordinator at %s left", peer)

        threading.Thread(target=read, name=f"commands-{stream}", daemon=True).start()
        return self._write(engine, outbox, may_finish)

    def _heartbeat(self, engine: BaseEngine) -> AttachResponse:
        status = engine.status()
        status.finishing = self.draining
        return AttachResponse(status=status)

    def _write(
        self, engine: BaseEngine, outbox: Outbox, may_finish: bool
    ) -> Iterator[AttachResponse]:
        """The Hello and the heartbeat come from this thread, so no step can hold them up."""
        yield AttachResponse(hello=engine.hello)
        due = 0.0
        while True:
            if (left := due - time.monotonic()) <= 0:
                if self.draining and not (may_finish and time.monotonic() < self._grace_ends):
                    break
                yield self._heartbeat(engine)
                due = time.monotonic() + _BEAT_SECONDS
                continue
            try:
                events = outbox.take(left)
            except Empty:
                continue
            yield from filter(None, events)
            if None in events:
                break
        if self.draining:
            farewell = engine.status()
            farewell.draining = True
            yield AttachResponse(status=farewell)
