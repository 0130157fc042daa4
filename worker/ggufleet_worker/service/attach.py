"""Carries the worker protocol between coordinators' streams and the engine."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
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
_RETURN_SECONDS = 10.0
"""A worker that drains waits this long for a coordinator whose stream broke. It may be the only one
left with the file that the coordinator's sequences began on."""


class WorkerService(WorkerServiceServicer):
    """Refuses coordinators until it is given an engine. Each then has a reader and a writer."""

    def __init__(self, token: str | None) -> None:
        self.engine: BaseEngine | None = None
        self.draining = False
        """Once this is set, only streams that may finish begin, and only in the grace period."""
        self._grace_ends = 0.0
        self._keys = Keys({"coordinator": token}) if token else None
        self._outboxes: dict[Outbox, bool] = {}
        """For each stream, whether its coordinator can let a draining worker finish."""
        self._awaited: list[float] = []
        """For each stream that broke and has had no successor, when the wait for one ends."""
        self._counting = threading.Lock()

    def drain(self, grace_seconds: float) -> None:
        """Tell every coordinator at once. The streams that may not finish end now."""
        self._grace_ends, self.draining = time.monotonic() + grace_seconds, True
        for outbox, may_finish in self._outboxes.copy().items():
            if self.engine and may_finish and grace_seconds:
                outbox.put(self._heartbeat(self.engine))
            else:
                outbox.put(None)

    def finishing(self) -> bool:
        """Whether a coordinator may still need this draining worker, within its grace period.

        Being idle says nothing: a coordinator may hold a sequence that is preempted or on its way.
        """
        now = time.monotonic()
        with self._counting:
            needed = any(self._outboxes.values()) or now < max(self._awaited, default=0)
        return needed and now < self._grace_ends

    def Attach(
        self, requests: Iterator[AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[AttachResponse]:
        if self._keys and not self._keys.identify(authorization(context.invocation_metadata())):
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                "the token is missing or wrong; give both sides one --worker-token-file",
            )
        peer, offers = context.peer(), set(map(tuple, context.invocation_metadata()))
        may_finish = FINISH_ON_DRAIN in offers
        if not self._serves(may_finish):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is stopping")
        engine = self.engine
        if engine is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is still loading its model")
        if engine.hello.HasField("pooling") and KNOWS_POOLING not in offers:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                "this worker embeds or reranks, and the coordinator is too old for it; upgrade it",
            )
        read, events = self.open(peer, may_finish=may_finish)
        threading.Thread(target=read, args=[requests], name="commands", daemon=True).start()
        return events

    def open(
        self, peer: str, *, may_finish: bool
    ) -> tuple[Callable[[Iterator[AttachRequest]], None], Iterator[AttachResponse]]:
        """Attach a coordinator. Returns the reader of its commands, and the events to send it.

        Each needs a thread of its own.
        """
        engine = self.engine
        assert engine
        # Run-ahead bounds this queue: a coordinator that reads nothing can commit nothing.
        outbox = Outbox()
        with self._counting:
            self._outboxes[outbox] = may_finish
            del self._awaited[-1:]
        stream = engine.attach(outbox.put)

        # The reader cleans up, since it sees every kind of end and the writer may be stuck.
        def read(requests: Iterator[AttachRequest]) -> None:
            log.info("a coordinator attached from %s", peer)
            dismissed = False
            try:
                with suppress(grpc.RpcError):
                    for request in requests:
                        if dismissed := request.dismiss:
                            break
                        outbox.follow(request)
                        engine.command(stream, request)
            finally:
                engine.detach(stream)
                with self._counting:
                    del self._outboxes[outbox]
                    if may_finish and not dismissed:
                        self._awaited.append(time.monotonic() + _RETURN_SECONDS)
                outbox.put(None)
                log.info("the coordinator at %s left", peer)

        return read, self._write(engine, outbox, may_finish)

    def _serves(self, may_finish: bool) -> bool:
        return not self.draining or (may_finish and time.monotonic() < self._grace_ends)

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
                if not self._serves(may_finish):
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
