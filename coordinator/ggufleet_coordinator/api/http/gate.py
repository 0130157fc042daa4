"""What every HTTP request goes through."""

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import REQUEST_ID
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.api.openai import failures

_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})


class Gated:
    """`app`, for those whom `gate` lets in. Probes and scrapes need no key, and are not counted."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["path"] in _OPEN_PATHS and scope["method"] in ("GET", "HEAD")
        if is_open:
            await self._app(scope, receive, send)
            return

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = REQUEST_ID.encode(), call.request_id.encode()
                message["headers"] = [*message["headers"], header]
            elif not message.get("more_body") and call.status is StatusCode.CANCELLED:
                call.status = StatusCode.OK
            await send(message)

        headers, app = Headers(scope=scope), self._app
        peer = scope["client"][0] if scope["client"] else ""
        with self._gate.receive("an HTTP request", peer) as call:
            try:
                self._gate.check(call, headers.get("authorization"), headers.get(REQUEST_ID))
            except GgufleetError as refusal:
                app = failures.respond(refusal)
            await app(scope, receive, answer)
