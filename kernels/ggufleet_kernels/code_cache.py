"""Keeps compiled code on disk. Any number of processes may fill the cache at once."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    chosen = os.environ.get("GGUFLEET_KERNEL_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("ggufleet") / "kernels"


def cached(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which `key` must determine. A damaged entry is built again."""
    folder = cache_folder()
    path = folder / f"{name}-{_digest(key.encode()).hex()[:32]}.bin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    if _digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
        return stored[_DIGEST_BYTES:]
    binary = build()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_digest(binary) + binary)
        os.replace(file.name, path)
    except OSError as error:
        _warn_unwritable(folder, error.strerror)
    return binary


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    log.warning(
        "kernels cannot be cached in %s (%s); set GGUFLEET_KERNEL_CACHE to a writable folder",
        folder,
        reason,
    )
