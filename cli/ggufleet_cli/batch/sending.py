"""Sends a batch's requests to a coordinator's HTTP API, many at a time."""

import json
import queue
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import BadStatusLine, HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from ggufleet.errors import GgufleetError
from ggufleet.rpc.credentials import bearer, is_secret
from ggufleet.rpc.status import REQUEST_ID, RETRY_AFTER
from ggufleet_cli.batch.files import Request, Result

_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4)
"""The pauses while a coordinator is unreachable or has no worker."""
_IDLE_SECONDS = 0.2


class Endpoint:
    """A coordinator's HTTP API. Any number of threads may share one."""

    def __init__(self, url: str, api_key: str | None = None, tls_ca: Path | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
            self._host, self._port = parts.hostname, parts.port
        except ValueError:
            raise GgufleetError(
                "--url must be as in http://HOST:8080, with the HTTP port"
            ) from None
        key = (api_key or "").strip()
        if key and not is_secret(key):
            raise GgufleetError("the API key must be one word of up to 1024 ASCII characters")
        self._url = url
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"content-type": "application/json", **dict(bearer(key))}
        try:
            self._tls = (
                ssl.create_default_context(cafile=tls_ca) if parts.scheme == "https" else None
            )
        except OSError as error:
            raise GgufleetError(f"cannot read --tls-ca {tls_ca}: {error.strerror}") from None

    def answer(self, request: Request) -> Result:
        """Wait out overload. Raise GgufleetError for a fault that would fail every other line."""
        if request.fault:
            return Result(request, code="invalid_line", message=request.fault)
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                response, body = self._post(request)
            except (OSError, HTTPException) as error:
                if type(error) is BadStatusLine:  # Its subclass stands for a lost connection.
                    raise GgufleetError(
                        f"{self._url} does not speak HTTP; give --url the --http-port, not gRPC's"
                    ) from None
                problem = f"{self._url} does not answer over HTTP ({error})"
            else:
                if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                    delay = response.getheader(RETRY_AFTER, "")
                    time.sleep(int(delay) / 1000 if delay.isdecimal() else 1)
                    continue
                result = _read(request, response, body)
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise GgufleetError(f"{self._url} refuses the key; set GGUFLEET_API_KEY")
                if response.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    return result
                problem = f"{self._url} is unavailable ({result.message})"
            if (pause := next(pauses, None)) is None:
                raise GgufleetError(f"{problem}; the same command goes on from line {request.line}")
            time.sleep(pause)

    def _post(self, request: Request) -> tuple[HTTPResponse, bytes]:
        connection = (
            HTTPSConnection(self._host, self._port, context=self._tls)
            if self._tls
            else HTTPConnection(self._host, self._port)
        )
        headers = self._headers | {REQUEST_ID: request.id}
        with closing(connection):
            connection.request("POST", self._prefix + request.route, request.body, headers)
            response = connection.getresponse()
            return response, response.read()


def _read(request: Request, response: HTTPResponse, payload: bytes) -> Result:
    body = None
    with suppress(ValueError):  # A proxy's page is not JSON.
        body = json.loads(payload)
    fields = {"status_code": response.status, "request_id": request.id, "body": body}
    match body:
        case dict() if response.status == HTTPStatus.OK:
            return Result(request, fields)
        case {"error": {"message": str(message)} as error} if message:
            return Result(request, fields, error.get("code") or error.get("type"), message)
    return Result(request, fields, "server_error", f"status {response.status}: {payload[:100]!r}")


def answer_all(
    endpoint: Endpoint, requests: list[Request], concurrency: int, tend: Callable[[], None]
) -> Generator[Result, None, None]:
    """Yield each result as it comes, and call `tend` a few times a second."""
    waiting, finished = deque(requests), queue.SimpleQueue[Result | Exception]()

    def work() -> None:
        try:
            while True:
                try:
                    request = waiting.popleft()
                except IndexError:
                    return
                finished.put(endpoint.answer(request))
        except Exception as error:
            finished.put(error)

    # An executor's threads would make Ctrl-C wait for every reply that is under way.
    for _ in range(min(concurrency, len(requests))):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in requests:
            outcome = None
            while outcome is None:
                tend()
                with suppress(queue.Empty):
                    outcome = finished.get(timeout=_IDLE_SECONDS)
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
    finally:
        waiting.clear()
