"""Reads a batch's requests, and keeps the file of results, which is also its record of progress."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufleet.errors import GgufleetError

_ROUTE = re.compile(r"/v1/[\w/-]+", re.ASCII)
_RESULT_START = b'{"id": "batch_req_'


@dataclass(frozen=True)
class Request:
    """One line of the input. If the line is bad, `fault` says why and it is not sent."""

    line: int
    custom_id: str | None = None
    route: str = ""
    body: bytes = b""
    fault: str | None = None

    @property
    def id(self) -> str:
        """It follows from the request, so that a later run can tell whether the line changed."""
        key = [self.custom_id, self.line if self.fault else self.route]
        return "batch_req_" + hashlib.sha256(json.dumps(key).encode() + self.body).hexdigest()[:32]


@dataclass(frozen=True)
class Result:
    """An HTTP response, an error's code and message, or both."""

    request: Request
    response: dict[str, Any] | None = None
    code: str | None = None
    message: str | None = None

    def encode(self) -> bytes:
        request, error = self.request, None
        if self.message:
            message = f"line {request.line}: {self.message}"
            error = {"code": self.code, "message": message, "line": request.line}
        fields = {"custom_id": request.custom_id, "response": self.response, "error": error}
        return json.dumps({"id": request.id, **fields}).encode() + b"\n"


def read_requests(lines: Iterable[bytes]) -> list[Request]:
    requests: list[Request] = []
    first_lines: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            requests.append(_parse(number, line, first_lines))
    return requests


def _parse(number: int, line: bytes, first_lines: dict[str, int]) -> Request:
    try:
        fields = json.loads(line.decode("utf-8-sig").rstrip())
    except json.JSONDecodeError as error:
        return Request(number, fault=f"not valid JSON at column {error.colno}: {error.msg}")
    except (ValueError, RecursionError) as error:
        return Request(number, fault=f"not JSON in UTF-8: {error}")
    if not isinstance(fields, dict):
        return Request(number, fault="not an object with custom_id, method, url and body")
    custom_id, route, body = (fields.get(key) for key in ("custom_id", "url", "body"))
    if not isinstance(custom_id, str):
        return Request(number, fault="custom_id must be a string that no other line has")
    if (first := first_lines.setdefault(custom_id, number)) != number:
        fault = f"custom_id is that of line {first}; give each line its own"
    elif fields.get("method", "POST") != "POST":
        fault = "method must be POST"
    elif not (isinstance(route, str) and _ROUTE.fullmatch(route)):
        fault = "url must be a route such as /v1/chat/completions"
    elif not isinstance(body, dict):
        fault = "body must be an object"
    elif body.get("stream"):
        fault = "body.stream must be false in a batch"
    else:
        return Request(number, custom_id, route, json.dumps(body).encode())
    return Request(number, custom_id, fault=fault)


def resume(output: Path, requests: list[Request]) -> list[Request]:
    """Return the requests that `output` has no answer to, and drop its failed and torn lines.

    Raises GgufleetError, and leaves the file alone, if it holds anything but this batch's results.
    """
    if not output.exists():
        return requests
    ids = {request.custom_id: request.id for request in requests if not request.fault}
    lines = output.read_bytes().splitlines(keepends=True)
    answers: dict[str, bytes] = {}
    for number, line in enumerate(lines, 1):
        torn = not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)])
        match _result_in(line):
            case None if torn:
                pass  # The last run was killed as it wrote this.
            case {"id": str(), "custom_id": _, "error": {"line": int()}}:
                pass
            case {"id": str(id), "custom_id": str(custom_id), "response": dict(), "error": None}:
                if ids.get(custom_id, id) != id:
                    raise GgufleetError(
                        f"line {number} of {output} answers another request with the custom_id "
                        f"{custom_id!r}; delete that line, or choose another --output"
                    )
                answers[id] = line.rstrip() + b"\n"
            case _ if line.strip():
                raise GgufleetError(
                    f"line {number} of {output} is not a batch's result; choose another --output"
                )
    if list(answers.values()) != lines:
        _rewrite(output.resolve(), answers.values())
    return [request for request in requests if request.id not in answers]


def _rewrite(path: Path, lines: Iterable[bytes]) -> None:
    """A crash or a power cut leaves either the old file or the whole new one."""
    partial = Path(f"{path}.partial")
    with partial.open("wb") as file:
        shutil.copymode(path, partial)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _result_in(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
