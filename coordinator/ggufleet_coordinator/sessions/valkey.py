"""Sessions in Valkey or Redis. Each operation is one script, and the server keeps the time."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import redis
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ggufleet.errors import GgufleetError
from ggufleet_coordinator.sessions.store import (
    TIMEOUT_SECONDS,
    Stored,
    StoreError,
    StoreTimeoutError,
)

_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
_LISTS = "ggufleet:session:"
_LEASES = "ggufleet:lease:"
_PROBE = "ggufleet:probe"

# After a failover, open connections lead to a replica, whose answers may be stale. Each script
# ends by deleting a key that never exists, which only a replica refuses. That comes last,
# because a server checks its memory limit only at a script's first write.
_ON_PRIMARY = """
local result = (function() %s end)()
local refusal = redis.pcall('DEL', KEYS[2])
if type(refusal) == 'table' and refusal.err:find('READONLY') then
    return redis.error_reply('READONLY its server is a replica, and not the primary')
end
return result
"""
_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)"
_READ = "return {redis.call('PTTL', KEYS[1]), redis.call('LRANGE', KEYS[1], ARGV[1], -1)}"
_APPEND = f"""
{_NOW}
if now > tonumber(ARGV[3]) then return redis.error_reply('ERR its server got a write too late') end
if redis.call('LLEN', KEYS[1]) ~= tonumber(ARGV[1]) then return 0 end
for i = 4, #ARGV do redis.call('RPUSH', KEYS[1], ARGV[i]) end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
"""
_KEEP = """
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
"""
_DELETE = "redis.call('DEL', KEYS[1])"
_LEASE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
"""


class ValkeyStore:
    """A Store. A malformed URL raises GgufleetError, which does not quote it."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        try:
            # With a bare "/", "?" or "#" in a password, its start would be taken for the host.
            if rest.count("@") != urlsplit(url).netloc.count("@"):
                raise ValueError
            pool = BlockingConnectionPool.from_url(
                f"{_SCHEMES[scheme]}://{rest}",
                protocol=2,
                # A connection that died while idle, or leads to a replica, is dialled again.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError)),
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # It checks the options.
        except (KeyError, TypeError, ValueError, RedisError):
            raise GgufleetError(
                "sessions is not a valid URL; it must be a path, or SCHEME://[[USER]:PASSWORD@]HOST"
                f"[:PORT][/DB] with the password percent-encoded and one of {', '.join(_SCHEMES)}"
            ) from None
        self._client = Redis.from_pool(pool)

    async def read(self, key: str, start: int = 0) -> Stored | None:
        milliseconds, entries = await self._run(_READ, _LISTS + key, start)
        return None if milliseconds == -2 else Stored(entries, milliseconds / 1000)

    async def append(self, key: str, length: int, entries: list[bytes], seconds: float) -> bool:
        async with self._operation() as timeout:
            # A server that pauses runs what it was sent when it wakes, even if the sender has
            # given up by then. So the script gets this operation's deadline, by the server's clock.
            now = await self._eval(f"{_NOW} return now", _LISTS + key)
            deadline = now + int((timeout - asyncio.get_running_loop().time()) * 1000)
            arguments = length, math.ceil(seconds * 1000), deadline
            return bool(await self._eval(_APPEND, _LISTS + key, *arguments, *entries))

    async def keep(self, key: str, seconds: float) -> None:
        await self._run(_KEEP, _LISTS + key, math.ceil(seconds * 1000))

    async def delete(self, key: str) -> None:
        await self._run(_DELETE, _LISTS + key)

    async def lease(self, key: str, holder: str, seconds: float) -> bool:
        return bool(await self._run(_LEASE, _LEASES + key, holder, math.ceil(seconds * 1000)))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, script: str, key: str, *arguments: bytes | str | int) -> Any:
        async with self._operation():
            return await self._eval(script, key, *arguments)

    async def _eval(self, script: str, key: str, *arguments: bytes | str | int) -> Any:
        return await self._client.eval(_ON_PRIMARY % script, 2, key, _PROBE, *arguments)

    @contextlib.asynccontextmanager
    async def _operation(self) -> AsyncIterator[float]:
        """Raises StoreError for what goes wrong inside. Yields its deadline by the loop's clock."""
        deadline = asyncio.get_running_loop().time() + TIMEOUT_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                yield deadline
        except TimeoutError:
            # If the server's host is gone, each idle connection to it would cost a timeout too.
            with contextlib.suppress(RedisError, OSError):
                await self._client.connection_pool.disconnect(inuse_connections=False)
            raise StoreTimeoutError(f"its server did not answer in {TIMEOUT_SECONDS:g} s") from None
        except (RedisError, OSError) as error:
            # A server that does not know a command quotes its arguments.
            reason = str(error).partition(", with args beginning with")[0].rstrip(".")
            raise StoreError(reason) from None
