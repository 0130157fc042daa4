"""Coordinators that die or freeze, stores that fail, and callers that stall."""

import asyncio
import contextlib
import signal
import time

import grpc
import pytest

from ggufleet import (
    AsyncClient,
    Client,
    OverloadedError,
    RequestError,
    ServerError,
    SessionBusyError,
    UnavailableError,
)
from ggufleet.v1.session_pb2 import StreamContinueSessionRequest
from ggufleet.v1.session_pb2_grpc import SessionServiceStub
from ggufleet_coordinator.sessions import lease
from tests.coordinator.processes import eventually, free_port
from tests.coordinator.sessions.stores import freeze
from tests.tiny import IM_END

BRIEF_LEASES = """
from ggufleet_coordinator.sessions import lease
lease.LEASE_SECONDS, lease._RENEW_SECONDS = 0.5, 0.1
"""
ENDLESS_LEASES = """
from ggufleet_coordinator.sessions import lease
lease.LEASE_SECONDS = 3600
"""
BRIEF_WRITES = """
from ggufleet_coordinator.sessions import records
records.WRITE_SECONDS = 1
"""
IMPATIENT = """
from ggufleet_coordinator.sessions import lease, records
lease.WAIT_SECONDS = 0.2
records.MAX_STORED_BYTES = 2000
"""


@pytest.fixture(scope="module")
def mock(module_launch):
    return module_launch.mock()


@pytest.fixture
def worker(mock):
    mock.sequences.clear()
    mock.say(b"hello", IM_END)
    return mock


@pytest.fixture(scope="module")
def steady(module_launch, mock, store):
    return module_launch.coordinator(mock, sessions=store.location, prelude=BRIEF_WRITES)


@pytest.fixture
def id(steady):
    return steady.client.sessions.create().id


@pytest.fixture
def start(launch, worker, store):
    return lambda **settings: launch.coordinator(worker, sessions=store.location, **settings)


def said(coordinator, id):
    return [message["content"] for message in coordinator.client.sessions.get(id).messages]


def test_a_kill_loses_no_acknowledged_turn_and_holds_up_no_other(start, steady, worker, store):
    doomed = start(prelude=BRIEF_LEASES)
    id = doomed.client.sessions.create().id
    reply = doomed.client.sessions.chat(id, "acknowledged", request_id="r")
    worker.say(b"hel")
    stream = doomed.client.sessions.stream_chat(id, "cut off")
    eventually(lambda: len(worker.sequences) == 2)
    doomed.process.kill()
    store.crash()
    with pytest.raises(UnavailableError):
        stream.result()

    worker.say(b"bye", IM_END)
    steady.client.sessions.chat(id, "next")
    assert said(steady, id) == ["acknowledged", "hello", "next", "bye"]
    assert steady.client.sessions.chat(id, "acknowledged", request_id="r") == reply


def test_clients_take_their_turns_to_the_next_coordinator(start, steady, worker):
    doomed = start(prelude=ENDLESS_LEASES)
    addresses = [f"127.0.0.1:{free_port()}", doomed.address, steady.address]

    async def talk(client, async_client):
        ids = [client.sessions.create().id for _ in range(5)]
        worker.say("hé€".encode()[:-1])
        streams = [client.sessions.stream_chat(id, "x", logprobs=True) for id in ids[:2]]
        pieces, diverging = map(iter, streams)
        heard = [next(pieces)]
        next(diverging)
        async_stream = async_client.sessions.stream_chat(ids[2], "x", n=2)
        async_pieces = aiter(async_stream)
        await anext(async_pieces)
        wholes = asyncio.gather(
            asyncio.to_thread(client.sessions.chat, ids[3], "x"),
            async_client.sessions.chat(ids[4], "x"),
        )
        await asyncio.to_thread(eventually, lambda: len(worker.sequences) == 6)

        worker.say("hé€!".encode(), IM_END)
        doomed.process.kill()
        heard += pieces
        async for _ in async_pieces:
            pass
        streamed = await async_stream.result()
        assert "".join(piece.text for piece in heard) == "hé€!"
        assert len(streams[0].result().logprobs) == 8
        for reply in (streams[0].result(), streamed, *streamed.other_choices, *await wholes):
            assert (reply.text, reply.token_ids) == ("hé€!", [*"hé€!".encode(), IM_END])
        assert [said(steady, id) for id in (ids[0], *ids[2:])] == [["x", "hé€!"]] * 4
        keys = [sequence.start.noise_key for sequence in worker.sequences]
        assert set(keys[6:]) < set(keys[:6])

        # As on another kind of device.
        worker.say(b"other")
        with pytest.raises(ServerError, match="differs from what was already received"):
            list(diverging)
        assert said(steady, ids[1]) == []

    async def main():
        with Client(addresses) as client:
            async with AsyncClient(addresses) as async_client:
                await talk(client, async_client)

    asyncio.run(main())


def test_a_coordinator_that_wakes_after_its_lease_stores_nothing(start, steady, worker, id):
    frozen = start(prelude=BRIEF_LEASES)
    worker.say(b"hel")
    late = frozen.client.sessions.stream_chat(id, "late")
    eventually(lambda: worker.sequences)
    # Frozen inside a SQLite transaction, it would hold the whole file.
    eventually(lambda: freeze_outside_the_store(frozen, steady))
    worker.say(b"hello", IM_END)
    steady.client.sessions.chat(id, "prompt")
    frozen.process.send_signal(signal.SIGCONT)
    worker.go_on(worker.sequences[0], IM_END)
    with pytest.raises(SessionBusyError, match="another turn was stored during this one"):
        late.result()
    assert said(steady, id) == ["prompt", "hello"]


def freeze_outside_the_store(coordinator, other):
    freeze(coordinator.process)
    try:
        return other.client.sessions.create()
    except UnavailableError:
        coordinator.process.send_signal(signal.SIGCONT)


def test_a_long_turn_keeps_the_session_and_a_large_one_is_refused(start, steady, worker, id):
    impatient = start(prelude=IMPATIENT).client.sessions
    worker.say(b"hel")
    with steady.client.sessions.stream_chat(id, "long"):
        eventually(lambda: worker.sequences)
        with pytest.raises(SessionBusyError, match="another turn is under way"):
            impatient.chat(id, "x")
        assert impatient.get(id).turns == 0

    worker.say(b"hello", IM_END)
    other = impatient.create().id
    with pytest.raises(RequestError, match=r"stored bytes; the limit is 2000"):
        impatient.chat(other, "x" * 1000)
    assert said(steady, other) == []


def test_a_lease_is_renewed_through_an_outage_and_then_given_up(monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.001)
    asked = []

    class Flaky:
        async def keep(self, record, seconds):
            pass

        async def lease(self, record, holder, seconds):
            asked.append(seconds)
            if len(asked) == 2:
                raise UnavailableError("for a moment")
            return True

    async def hold():
        leases = lease.Leases(Flaky())
        async with asyncio.timeout(20), leases.hold(None, "me"):
            while len(asked) < 4:
                await asyncio.sleep(0.001)
        await leases.released()

    asyncio.run(hold())
    assert asked == [lease.LEASE_SECONDS] * (len(asked) - 1) + [0]
    assert lease.WAIT_SECONDS > lease.LEASE_SECONDS


def test_a_caller_that_stops_reading_does_not_keep_the_session(start, steady, worker, id):
    coordinator = start(prelude=BRIEF_LEASES, stall_seconds=0.2)
    worker.say(b"x" * 8000)
    tiny_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16)]
    options = [*tiny_window, ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(coordinator.address, options) as channel:
        chat = {"messages": [{"role": "user", "content": "unread"}]}
        request = StreamContinueSessionRequest(session_id=id, chat=chat)
        call = SessionServiceStub(channel).StreamContinueSession(request)
        eventually(lambda: worker.sequences and worker.sequences[0].released)
        worker.say(b"hello", IM_END)
        steady.client.sessions.chat(id, "read")
        assert call.is_active()
    assert said(steady, id) == ["read", "hello"]


def test_a_session_does_not_expire_during_a_turn(steady, worker):
    sessions = steady.client.sessions
    worker.say(b"hel")
    id = sessions.create(ttl_seconds=0.4).id
    stream = sessions.stream_chat(id, "slow")
    eventually(lambda: worker.sequences)
    time.sleep(0.5)
    worker.go_on(worker.sequences[0], IM_END)
    assert stream.result().text == "hel"
    session = sessions.get(id)
    assert session.turns == 1
    assert session.expires_in_seconds <= 0.4


def test_a_crowd_of_forks_is_served_or_refused_as_overload(steady):
    id = steady.client.sessions.create("x" * 1_500_000).id
    errors = steady.metric("session_store_errors_total")

    async def fork(client):
        with contextlib.suppress(OverloadedError):
            return (await client.sessions.fork(id, ttl_seconds=0.1)).id

    async def crowd():
        async with AsyncClient(steady.address) as client:
            return await asyncio.gather(*(fork(client) for _ in range(12)))

    assert any(asyncio.run(crowd()))
    assert steady.metric("session_store_errors_total") == errors


def test_an_outage_fails_session_calls_alone_and_ends_by_itself(steady, worker, store, id):
    client, errors = steady.client, steady.metric("session_store_errors_total")
    worker.say(b"hel")
    under_way = client.sessions.stream_chat(id, "under way", request_id="r")
    eventually(lambda: worker.sequences)
    worker.say(b"hello", IM_END)
    with store.outage():
        worker.go_on(worker.sequences[0], IM_END)
        refused = [client.sessions.stream_chat(id, "refused") for _ in range(10)]
        assert client.chat("no session").text == "hello"
        for stream in (*refused, under_way):
            with pytest.raises(UnavailableError, match="the session store is unavailable"):
                stream.result()
    assert steady.metric("session_store_errors_total") >= errors + 11

    # The write that went unanswered never lands, so even a retry with another id leaves one turn.
    client.sessions.chat(id, "under way")
    assert said(steady, id)[::2] == ["under way"]
    assert 0 < steady.log().count("the session store is unavailable") < 11
    assert "sesame" not in steady.log()


def test_a_coordinator_starts_and_stops_without_its_store(launch, worker):
    url = f"redis://:sesame@127.0.0.1:{free_port()}"
    coordinator = launch.coordinator(worker, sessions=url)
    assert coordinator.client.chat("x").text == "hello"
    with pytest.raises(UnavailableError, match="the session store is unavailable") as failure:
        coordinator.client.sessions.create()
    coordinator.process.terminate()
    assert coordinator.process.wait() == 0
    assert "sesame" not in coordinator.log() + str(failure.value)
