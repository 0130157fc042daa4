"""Authenticates, counts and names every HTTP request."""

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import REQUEST_ID
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.api.http.app import OPEN_PATHS, refusal
from ggufleet_coordinator.requests.bounds import Bound

_REQUEST_ID_HEADERS = (REQUEST_ID.encode(), b"request-id")
"""OpenAI's client reads the first, and Anthropic's the second."""


class Gated:
    """ASGI middleware that passes to `app` only the requests that `gate` lets in."""

    def __init__(self, app: ASGIApp, gate: Gate, connections: int) -> None:
        self._app = app
        self._gate = gate
        # A Bound stretches to twice its limit. Some connections must stay free even then, so that
        # probes are answered and the excess is refused.
        self._requests = Bound(connections * 7 // 16, "too many HTTP requests are under way")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["path"] in OPEN_PATHS and scope["method"] in ("GET", "HEAD")
        if is_open:
            await self._app(scope, receive, send)
            return

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name, call.request_id.encode()) for name in _REQUEST_ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            elif not message.get("more_body") and call.status is StatusCode.CANCELLED:
                call.status = StatusCode.OK
            await send(message)

        headers, app = Headers(scope=scope), self._app
        peer = scope["client"][0] if scope["client"] else ""
        with self._gate.receive("an HTTP request", peer) as call:
            try:
                await self._gate.check(call, self._authorization(headers), headers)
                call.draw(self._requests)
            except GgufleetError as error:
                app = refusal(scope, error)
            try:
                await app(scope, receive, answer)
            finally:
                if route := scope.get("route"):  # The path itself is the caller's text.
                    call.method = f"{scope['method']} {route.path}"

    def _authorization(self, headers: Headers) -> str | None:
        """Anthropic's clients send x-api-key, and some a placeholder in the other header too."""
        authorization, key = headers.get("authorization"), headers.get("x-api-key")
        if key and self._gate.identify(authorization) is None:
            return f"Bearer {key}"
        return authorization
