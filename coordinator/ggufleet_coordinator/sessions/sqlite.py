"""Sessions in a SQLite file, which the coordinators of one machine may share."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import platformdirs

from ggufleet_coordinator.sessions.store import (
    TIMEOUT_SECONDS,
    Stored,
    StoreError,
    StoreTimeoutError,
)

_APPLICATION_ID = int.from_bytes(b"ggfs")
_VERSION = 1
_SCHEMA = (
    "CREATE TABLE lists (key TEXT PRIMARY KEY, length INTEGER NOT NULL, expires REAL NOT NULL)",
    "CREATE INDEX lists_by_expiry ON lists (expires)",
    """CREATE TABLE entries (
        key TEXT NOT NULL REFERENCES lists ON DELETE CASCADE,
        place INTEGER NOT NULL,
        entry BLOB NOT NULL,
        PRIMARY KEY (key, place))""",
    "CREATE TABLE leases (key TEXT PRIMARY KEY, holder TEXT NOT NULL, expires REAL NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)

_SWEEP_SECONDS = 60.0
_SWEEP_LISTS = 64
"""One transaction removes at most this many expired lists, so that other work can run."""
_BUSY_SECONDS = 0.05
"""How long the thread waits for another process's lock before it goes on to other work."""

_Result = TypeVar("_Result")


class SqliteStore:
    """A Store. The file is made on first use, and only ever touched from one thread of its own."""

    def __init__(self, path: Path | None) -> None:
        """With no path, the file is in the user's data folder."""
        self._chosen_path = path
        self._thread = ThreadPoolExecutor(1, "sessions")
        self._db: sqlite3.Connection | None = None
        self._sweeper = asyncio.create_task(self._keep_sweeping())

    async def read(self, key: str, start: int = 0) -> Stored | None:
        def read(db: sqlite3.Connection) -> Stored | None:
            _begin(db, "DEFERRED")
            row = db.execute("SELECT expires FROM lists WHERE key = ?", [key]).fetchone()
            if row is None or (seconds_left := row[0] - time.time()) <= 0:
                return None
            rows = db.execute(
                "SELECT entry FROM entries WHERE key = ? AND place >= ? ORDER BY place",
                [key, start],
            )
            return Stored([entry for (entry,) in rows], seconds_left)

        return await self._run(read)

    async def append(self, key: str, length: int, entries: list[bytes], seconds: float) -> bool:
        def append(db: sqlite3.Connection) -> bool:
            _begin(db)
            now = time.time()
            db.execute("DELETE FROM lists WHERE key = ? AND expires <= ?", [key, now])
            row = db.execute("SELECT length FROM lists WHERE key = ?", [key]).fetchone()
            if length != (row[0] if row else 0):
                return False
            db.execute(
                """INSERT INTO lists VALUES (?, ?, ?) ON CONFLICT (key)
                DO UPDATE SET length = excluded.length, expires = excluded.expires""",
                [key, length + len(entries), now + seconds],
            )
            rows = [(key, place, entry) for place, entry in enumerate(entries, length)]
            db.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
            return True

        return await self._run(append)

    async def keep(self, key: str, seconds: float) -> None:
        def keep(db: sqlite3.Connection) -> None:
            _begin(db, durable=False)
            now = time.time()
            db.execute(
                "UPDATE lists SET expires = max(expires, ?) WHERE key = ? AND expires > ?",
                [now + seconds, key, now],
            )

        await self._run(keep)

    async def delete(self, key: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            _begin(db)
            db.execute("DELETE FROM lists WHERE key = ?", [key])

        await self._run(delete)

    async def lease(self, key: str, holder: str, seconds: float) -> bool:
        def lease(db: sqlite3.Connection) -> bool:
            _begin(db, durable=False)
            now = time.time()
            changed = db.execute(
                """INSERT INTO leases VALUES (?, ?, ?) ON CONFLICT (key)
                DO UPDATE SET holder = excluded.holder, expires = excluded.expires
                WHERE holder = excluded.holder OR expires <= ?""",
                [key, holder, now + seconds, now],
            )
            return changed.rowcount > 0

        return await self._run(lease)

    async def close(self) -> None:
        self._sweeper.cancel()
        await asyncio.wait([self._sweeper])
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    @cached_property
    def _path(self) -> Path:
        try:
            return self._chosen_path or platformdirs.user_data_path("ggufleet") / "sessions.db"
        except RuntimeError:
            raise StoreError("the coordinator's user has no home folder to keep it in") from None

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with contextlib.suppress(StoreError, OSError):  # The next call reports what is wrong.
                if await asyncio.to_thread(self._path.exists):
                    while await self._run(_sweep) == _SWEEP_LISTS:
                        pass
                    # The log would keep old copies of what was removed.
                    await self._run(
                        lambda db: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").close()
                    )

    async def _run(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        commit = partial(self._commit, work, time.monotonic() + TIMEOUT_SECONDS)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while True:
                    try:
                        return await asyncio.wrap_future(self._thread.submit(commit))
                    except sqlite3.OperationalError as error:
                        if not _is_busy(error):
                            raise
        except TimeoutError:
            raise StoreTimeoutError(
                f"{self._path} was locked or slow for {TIMEOUT_SECONDS:g} s"
            ) from None
        except OSError as error:
            raise StoreError(f"{self._path} cannot be opened ({error.strerror})") from None
        except sqlite3.Error as error:
            raise StoreError(f"{self._path}: {error}") from None

    def _commit(self, work: Callable[[sqlite3.Connection], _Result], deadline: float) -> _Result:
        try:
            if self._db is None:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    self._path.touch(0o600, exist_ok=False)
                self._db = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)
                _prepare(self._db)
            with self._db:
                result = work(self._db)
                if time.monotonic() > deadline:  # The caller has heard that it failed.
                    raise TimeoutError
                return result
        except (sqlite3.Error, StoreError):
            self._disconnect()  # The cure may be another file in this one's place.
            raise

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _prepare(db: sqlite3.Connection) -> None:
    """Give an empty file its tables. One that is not ours is refused before any write."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if db.execute("PRAGMA schema_version").fetchone() == (0,):
            for statement in _SCHEMA:
                db.execute(statement)
        if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise StoreError("the file is another program's database, and was left as it is")
        _check_version(db)
    for setting in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
        db.execute(f"PRAGMA {setting}")


def _begin(db: sqlite3.Connection, mode: str = "IMMEDIATE", *, durable: bool = True) -> None:
    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
    db.execute(f"BEGIN {mode}")
    _check_version(db)  # A newer coordinator may upgrade the file at any time.


def _check_version(db: sqlite3.Connection) -> None:
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version > _VERSION:
        raise StoreError(
            f"the file has format version {version} and this release reads up to {_VERSION}, "
            "so ggufleet needs an upgrade"
        )


def _sweep(db: sqlite3.Connection) -> int:
    _begin(db, durable=False)
    now = time.time()
    db.execute("DELETE FROM leases WHERE expires <= ?", [now])
    return db.execute(
        "DELETE FROM lists WHERE key IN (SELECT key FROM lists WHERE expires <= ? LIMIT ?)",
        [now, _SWEEP_LISTS],
    ).rowcount


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
