"""The contract of a store, and what is peculiar to each."""

import asyncio
import contextlib
import os
import pwd
import sqlite3
import stat
import time

import pytest
import trustme
from prometheus_client import Counter

from benchmarks.relay import Relay
from ggufleet import GgufleetError, OverloadedError, UnavailableError
from ggufleet.v1.stored_session_pb2 import StoredHead, StoredTurn
from ggufleet_coordinator.sessions import monitored, sqlite
from ggufleet_coordinator.sessions import valkey as valkey_store
from ggufleet_coordinator.sessions.location import open_store
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.records import Records
from ggufleet_coordinator.sessions.store import StoreError
from tests.coordinator.processes import free_port
from tests.coordinator.sessions.stores import PASSWORD, SqliteFile, ValkeyServer

HOUR = 3600


def run(test, *locations):
    """Await `test` with a store of its own for each location."""

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            stores = [open_store(location) for location in locations]
            for each in stores:
                stack.push_async_callback(each.close)
            async with asyncio.timeout(60):
                await test(*stores)

    asyncio.run(main())


def test_of_racing_appends_one_succeeds_even_on_a_new_store(store):
    async def test(*stores):
        for length in range(5):
            appends = [s.append("race", length, [bytes([i])], HOUR) for i, s in enumerate(stores)]
            outcomes = await asyncio.gather(*appends)
            assert sum(outcomes) == 1
            stored = await stores[0].read("race", length)
            assert stored.entries == [bytes([outcomes.index(True)])]

    run(test, *[store.location] * 4)


def test_a_list_grows_only_from_its_length(store):
    entries = [b"", b"\0\xff", os.urandom(2**20)]

    async def test(lists):
        assert await lists.read("grows") is None
        assert not await lists.append("grows", 1, [b"x"], HOUR)
        assert await lists.append("grows", 0, entries[:2], HOUR)
        for wrong in (0, 1, 3):
            assert not await lists.append("grows", wrong, [b"x"], 5 * HOUR)
        assert 0.9 * HOUR < (await lists.read("grows")).seconds_left <= HOUR
        assert await lists.append("grows", 2, entries[2:], 2 * HOUR)
        for start in range(5):
            assert (await lists.read("grows", start)).entries == entries[start:]
        assert (await lists.read("grows")).seconds_left > HOUR
        await lists.delete("grows")
        await lists.delete("grows")
        assert not await lists.append("grows", 3, [b"x"], HOUR)
        assert await lists.read("grows") is None

    run(test, store.location)
    assert "grows" not in store.lists()


def test_a_lease_has_one_holder_until_it_is_given_up_or_runs_out(store):
    async def test(first, second):
        assert await first.lease("key", "a", HOUR)
        assert not await second.lease("key", "b", HOUR)
        assert not await second.lease("key", "b", 0)
        assert await second.lease("other key", "b", HOUR)
        assert await second.lease("key", "a", 0)
        assert await second.lease("key", "b", 0.05)
        while not await first.lease("key", "a", HOUR):
            await asyncio.sleep(0.01)

    run(test, store.location, store.location)


def test_what_has_expired_cannot_be_continued(store):
    async def test(lists):
        await lists.append("brief", 0, [b"x"], 0.01)
        while await lists.read("brief"):
            await asyncio.sleep(0.01)
        assert not await lists.append("brief", 1, [b"y"], HOUR)

    run(test, store.location)


def test_keeping_a_list_never_shortens_its_time_or_revives_it(store):
    async def test(lists):
        await lists.append("in use", 0, [b"x"], 60)
        for seconds in (HOUR, 1):
            await lists.keep("in use", seconds)
            assert (await lists.read("in use")).seconds_left > 0.9 * HOUR
        await lists.append("over", 0, [b"x"], 0.001)
        await asyncio.sleep(0.01)
        await lists.keep("over", HOUR)
        assert await lists.read("over") is None

    run(test, store.location)


@pytest.fixture
def brief_timeouts(monkeypatch):
    for module in (sqlite, valkey_store, monitored):
        monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.4)


def watched(lists):
    return MonitoredStore(lists, Counter("errors", "", registry=None))


def test_a_turn_is_stored_once_through_a_pause_and_a_lost_answer(store, brief_timeouts):
    async def test(lists):
        records, turn = Records(watched(lists)), StoredTurn(request_id="r")
        record = await records.create("me", StoredHead(ttl_seconds=HOUR), [])
        append = lists.append

        async def unanswered(*arguments):
            if await append(*arguments):
                raise StoreError("the answer was lost")
            return False

        lists.append = unanswered
        with store.outage():
            adding = asyncio.create_task(records.add(record, turn))
            await asyncio.sleep(0.5)
            assert not adding.done()
        assert await adding == turn
        assert (await records.load(record.id, "me")).turns == [turn]

    run(test, store.location)


def test_a_server_that_wakes_drops_a_write_that_has_timed_out(valkey, brief_timeouts):
    async def test(lists):
        evaluate = lists._eval
        with contextlib.ExitStack() as stack:

            async def pause_at_the_write(script, *arguments):
                if "RPUSH" in script:
                    stack.enter_context(valkey.outage())
                return await evaluate(script, *arguments)

            lists._eval = pause_at_the_write
            with pytest.raises(StoreError, match="did not answer"):
                await lists.append("late", 0, [b"x"], HOUR)
            await asyncio.sleep(0.02)
        assert await lists.read("late") is None

    run(test, valkey.location)


def test_a_slow_file_is_overloaded_and_a_locked_one_is_down(tmp_path, monkeypatch, brief_timeouts):
    file, begin = SqliteFile(tmp_path), sqlite._begin

    def slowly(*arguments, **keywords):
        time.sleep(0.03)
        begin(*arguments, **keywords)

    async def test(lists):
        lists = watched(lists)
        await lists.append("first", 0, [b"x"], HOUR)
        with file.outage():
            with pytest.raises(UnavailableError, match="locked"):
                await lists.delete("first")
            assert isinstance(lists.refusal(), UnavailableError)

        monkeypatch.setattr(sqlite, "_begin", slowly)
        writes = [lists.append(str(key), 0, [b"x"], HOUR) for key in range(40)]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        assert {type(each) for each in outcomes} == {bool, OverloadedError}
        assert isinstance(lists.refusal(), OverloadedError)

    run(test, file.location)


def test_calls_go_on_at_once_when_the_primary_becomes_a_replica(valkey, tmp_path_factory):
    heir, relay = (
        ValkeyServer(tmp_path_factory.mktemp("heir")),
        Relay(f"127.0.0.1:{valkey.port}"),
    )

    async def test(lists):
        await asyncio.gather(*(lists.read("key") for _ in range(4)))  # opens four connections
        heir.client.rpush(heir.PREFIX + "key", b"x")
        valkey.client.replicaof("127.0.0.1", heir.port)  # It lacks the password, and stays stale.
        relay.targets = [f"127.0.0.1:{heir.port}"]
        calls = lists.read("key"), lists.append("key", 1, [b"y"], HOUR), lists.lease("k", "me", 1)
        assert all(await asyncio.gather(*calls))
        assert heir.lists() == {"key": [b"x", b"y"]}

    with contextlib.closing(relay), contextlib.ExitStack() as stack:
        stack.callback(heir.stop)
        run(test, valkey.location.replace(f":{valkey.port}/", f":{relay.port}/"))


def test_what_has_expired_leaves_the_file_with_no_call_made(tmp_path, monkeypatch):
    file = SqliteFile(tmp_path)

    async def fill(lists):
        await lists.append("kept", 0, [b"lasting words"], HOUR)
        for key in range(5):
            await lists.append(str(key), 0, [b"fleeting words" * 1000], 0.01)

    async def idle(_):
        while b"fleeting" in b"".join(path.read_bytes() for path in file.path.parent.iterdir()):
            await asyncio.sleep(0.01)

    run(fill, file.location)
    assert len(file.lists()) == 6
    monkeypatch.setattr(sqlite, "_SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(sqlite, "_SWEEP_LISTS", 2)
    run(idle, file.location)
    assert file.lists() == {"kept": [b"lasting words"]}


def test_the_default_file_is_made_on_first_use_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(sqlite, "_SWEEP_SECONDS", 0.001)

    async def test(lists):
        await asyncio.sleep(0.05)
        assert list(tmp_path.iterdir()) == []
        await lists.append("key", 0, [b"x"], HOUR)
        modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / "ggufleet").iterdir()}
        assert modes == {f"sessions.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}

    run(test, None)


def test_a_user_with_no_home_hears_of_it_only_on_first_use(monkeypatch):
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)

    async def test(lists):
        with pytest.raises(StoreError, match="no home folder"):
            await lists.read("key")

    run(test, None)


def newer(path):
    run(lambda lists: lists.append("key", 0, [b"x"], 0.001), str(path))
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")


def foreign(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE accounts (name)")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (newer, "format version 2 and this release reads up to 1"),
        (foreign, "another program's database"),
        (lambda path: path.write_text("some notes\n" * 100), "not a database"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, monkeypatch, make, words):
    path = tmp_path / "sessions.db"
    make(path)
    before = path.read_bytes()
    monkeypatch.setattr(sqlite, "_SWEEP_SECONDS", 0.001)

    async def test(lists):
        await asyncio.sleep(0.05)
        for call in (lists.read("key"), lists.append("new", 0, [b"x"], 1), lists.delete("key")):
            with pytest.raises(StoreError, match=words):
                await call

    run(test, str(path))
    assert path.read_bytes() == before


def test_a_file_that_is_upgraded_while_open_is_refused(tmp_path):
    file = SqliteFile(tmp_path)

    async def test(lists):
        await lists.append("key", 0, [b"x"], HOUR)
        with file.connect() as db:
            db.execute("PRAGMA user_version = 2")
        with pytest.raises(StoreError, match="format version 2"):
            await lists.delete("key")

    run(test, file.location)
    assert file.lists() == {"key": [b"x"]}


def test_a_path_that_cannot_be_made_works_once_it_can(tmp_path):
    file = SqliteFile(tmp_path)
    file.path.parent.write_text("in the way")

    async def test(lists):
        with pytest.raises(StoreError, match=r"sessions\.db cannot be opened"):
            await lists.read("key")
        file.path.parent.unlink()
        assert await lists.append("key", 0, [b"x"], HOUR)

    run(test, file.location)


def test_a_server_that_restarts_between_calls_fails_none(valkey):
    async def test(lists):
        await lists.append("key", 0, [b"x"], HOUR)
        valkey.crash()
        assert (await lists.read("key")).entries == [b"x"]
        valkey.stop()
        with pytest.raises(StoreError, match=str(valkey.port)):
            await lists.read("key")
        valkey.start()
        assert await lists.append("key", 1, [b"y"], HOUR)

    run(test, valkey.location)


def test_a_full_server_refuses_a_write_whole(valkey):
    async def test(lists):
        await lists.append("key", 0, [b"x"], HOUR)
        valkey.client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            await lists.append("key", 1, [b"y", b"z"], HOUR)
        assert (await lists.read("key")).entries == [b"x"]
        await lists.delete("key")

    run(test, valkey.location)


def test_tls_checks_the_server(valkey, tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = str(tmp_path / "ca.pem"), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = ["tls-cert-file", pem, "tls-key-file", pem]
    valkey.client.config_set("tls-port", port, "tls-auth-clients", "no", *files)
    url = valkey.location.replace("valkey:", "rediss:").replace(f":{valkey.port}/", f":{port}/")

    async def test(trusting, wary):
        assert await trusting.append("key", 0, [b"x"], HOUR)
        with pytest.raises(StoreError, match="certificate verify failed"):
            await wary.read("key")

    run(test, f"{url}?ssl_ca_certs={ca}", url)


def test_a_wrong_password_is_not_repeated(valkey):
    async def test(lists):
        with pytest.raises(StoreError, match="password") as refusal:
            await lists.read("key")
        assert "sesame" not in str(refusal.value)

    run(test, valkey.location.replace("open", "shut").replace("valkey:", "redis:"))


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:{PASSWORD}@127.0.0.1",
        "redis://:sesame@127.0.0.1:port",
        "redis://:sesame@127.0.0.1?colour=red",
        "redis://:sesame@127.0.0.1?db=first",
        "redis://:sesame@[",
        "postgres://:sesame@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(GgufleetError, match="sessions is not a valid URL") as refusal:
        open_store(url)
    assert "sesame" not in str(refusal.value)
