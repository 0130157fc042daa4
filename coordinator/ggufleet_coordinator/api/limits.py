"""Sets the limits of a process, and divides the files that it may open between its two ports."""

import contextlib
import resource
import sys

_MOST_FILES = 2**16

_GRPC_IDLE_SECONDS = 300
_GRPC_HANDSHAKE_SECONDS = 20
_NO_LIMIT = 2**30

_SWITCH_SECONDS = 0.0002
"""A thread that renders a long chat would otherwise keep the GIL for 5 ms at each write."""


def prepare_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The usual soft limit of 1,024 is for programs that call select(), and this does not.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def http_connections() -> int:
    return _files() // 2


def grpc_options() -> tuple[tuple[str, int], ...]:
    """The options of the public gRPC server, beyond those that workers have too."""
    return (
        # The last quarter of the files is for workers, the session store and helper processes.
        ("grpc.max_allowed_incoming_connections", _files() // 4),
        ("grpc.max_connection_idle_ms", _GRPC_IDLE_SECONDS * 1000),
        ("grpc.server_handshake_timeout_ms", _GRPC_HANDSHAKE_SECONDS * 1000),
        # gRPC would cancel a burst of over 1,000 calls unseen. Gate refuses and counts instead.
        ("grpc.server.max_pending_requests", _NO_LIMIT),
        ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
        ("grpc.server_max_unrequested_time_in_server", _GRPC_IDLE_SECONDS),
        # Probing widens the window of every call, until gRPC buffers whole requests that may
        # then be refused. Without it, a call that is not being read holds 64 KiB.
        ("grpc.http2.bdp_probe", 0),
    )


def _files() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_FILES if soft == resource.RLIM_INFINITY else min(soft, _MOST_FILES)
