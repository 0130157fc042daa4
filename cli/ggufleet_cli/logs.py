"""Formats the logs, which go to standard error.

A line about one request is logged with `extra={"request_id": ...}`, and a line of data with a dict
as `extra={"fields": ...}`. Whatever a user wrote, there or in a message, is escaped,
so it can neither begin a line nor command a terminal.
"""

import json
import logging
import sys
import textwrap
from dataclasses import dataclass
from datetime import UTC, datetime

log = logging.getLogger(__name__)

_PACKAGES = (
    "ggufleet",
    "ggufleet_cli",
    "ggufleet_coordinator",
    "ggufleet_kernels",
    "ggufleet_worker",
)


@dataclass(frozen=True)
class LogStyle:
    """How a command and the processes that it starts write their logs."""

    level: str = "warning"
    stamped: bool = False
    """Whether lines begin with the time, the level and the process, as a server's should."""
    format: str = "text"
    """"text", or "json" for an object a line, which is always stamped."""

    def apply(self, process: str) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(
            _Json(process) if self.format == "json" else _Text(process if self.stamped else None)
        )
        logging.basicConfig(handlers=[handler])
        logging.captureWarnings(True)
        for package in _PACKAGES:
            logging.getLogger(package).setLevel(self.level.upper())
        if self.level == "warning":  # Whoever expected a GPU must learn why it was passed over.
            logging.getLogger("ggufleet_kernels.devices").setLevel(logging.INFO)


class _Text(logging.Formatter):
    def __init__(self, process: str | None) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = escape(record.getMessage())
        if self._process:
            line = f"{self.formatTime(record)} {record.levelname} {self._process}: {line}"
        for name, value in vars(record).get("fields", {}).items():
            line += f" {name}={json.dumps(value)}"
        if request_id := vars(record).get("request_id"):
            line += f" request_id={json.dumps(request_id)}"
        if trace := _trace(self, record):
            line += "\n" + textwrap.indent("\n".join(map(escape, trace.split("\n"))), "  ")
        return line


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
            **vars(record).get("fields", {}),
        }
        if request_id := vars(record).get("request_id"):
            entry["request_id"] = request_id
        if trace := _trace(self, record):
            entry["exception"] = trace
        return json.dumps(entry)


def _trace(formatter: logging.Formatter, record: logging.LogRecord) -> str | None:
    """A record from another process has its traceback only as text."""
    return formatter.formatException(record.exc_info) if record.exc_info else record.exc_text


def explain(error: Exception) -> str:
    """Describe a fault in our own code in one line, and log its traceback for debugging."""
    log.debug("internal error", exc_info=error)
    return f"internal error: {error!r}; --log-level debug shows where"


def log_failure(message: str) -> None:
    """Write the one line with which a failed command ends."""
    message = " ".join(message.splitlines())
    if any(isinstance(handler.formatter, _Json) for handler in logging.root.handlers):
        log.error("%s", message)
    else:
        print(f"ggufleet: {escape(message)}", file=sys.stderr)


def escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
