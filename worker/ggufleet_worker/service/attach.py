"""Carries the worker protocol between gRPC streams and the engine."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import grpc

from ggufleet.rpc.credentials import Keys, authorization
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse
from ggufleet.v1.worker_pb2_grpc import WorkerServiceServicer
from ggufleet_worker.engine.engine import Engine

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2

_Outbox = SimpleQueue[AttachResponse | None]


class WorkerService(WorkerServiceServicer):
    """Refuses coordinators until it is given an engine. Each then has a reader and a writer."""

    def __init__(self, token: str | None) -> None:
        self.engine: Engine | None = None
        self.draining = False
        """Once this is set, every stream ends at its next heartbeat, and no more begin."""
        self._keys = Keys({"coordinator": token}) if token else None
        self._outboxes: set[_Outbox] = set()

    def drain(self) -> None:
        """Tell every coordinator at once."""
        self.draining = True
        for outbox in self._outboxes.copy():
            outbox.put(None)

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
        peer = context.peer()
        # Run-ahead bounds this queue: a coordinator that reads nothing can commit nothing.
        outbox: _Outbox = SimpleQueue()
        self._outboxes.add(outbox)
        stream = engine.attach(outbox.put)

        # The reader cleans up, since it sees every kind of end and the writer may be stuck.
        def read() -> None:
            log.info("a coordinator attached from %s", peer)
            try:
                with suppress(grpc.RpcError):
                    for request in requests:
                        engine.command(stream, request)
            finally:
                engine.detach(stream)
                self._outboxes.remove(outbox)
                outbox.put(None)
                log.info("the coordinator at %s left", peer)

        threading.Thread(target=read, name=f"commands-{stream}", daemon=True).start()
        return self._write(engine, outbox)

    def _write(self, engine: Engine, outbox: _Outbox) -> Iterator[AttachResponse]:
        """The Hello and the heartbeat come from this thread, so no step can hold them up."""
        yield AttachResponse(hello=engine.hello)
        due = 0.0
        while True:
            if (left := due - time.monotonic()) <= 0:
                if self.draining:
                    break
                yield AttachResponse(status=engine.status())
                due = time.monotonic() + _BEAT_SECONDS
                continue
            try:
                response = outbox.get(timeout=left)
            except Empty:
                continue
            if response is None:
                break
            yield response
        if self.draining:
            farewell = engine.status()
            farewell.draining = True
            yield AttachResponse(status=farewell)
