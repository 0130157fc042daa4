"""Lets web pages from the origins that the operator lists call the HTTP API."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ggufleet.rpc.status import REQUEST_ID, RETRY_AFTER

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Wrap `app`, API keys included: a browser sends no key with its preflight request."""
    if not origins:
        return app
    cors = CORSMiddleware(
        app,
        allow_origins=[_as_browsers_send_it(origin) for origin in origins],
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=[REQUEST_ID, "request-id", RETRY_AFTER, "retry-after"],
    )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """The middleware would send some of its headers to an origin that is not listed, too."""
        listed = cors.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (cors if listed else app)(scope, receive, send)

    return dispatch


def _as_browsers_send_it(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))
