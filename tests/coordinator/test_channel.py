"""Calls between a coordinator's processes, over a real socket."""

import asyncio
import socket

import pytest
import uvloop

from ggufleet import OverloadedError
from ggufleet_coordinator.processes import channel
from ggufleet_coordinator.processes.channel import Channel, PeerLostError


class Peer:
    def __init__(self):
        self.heard = asyncio.Queue()

    def note(self, what):
        self.heard.put_nowait(what)

    async def echo(self, value):
        if isinstance(value, Exception):
            raise value
        return value

    async def hang(self):
        self.note("begun")
        try:
            await asyncio.Future()
        finally:
            self.note("ended")


async def connect():
    channels, peer = (Channel(), Channel()), Peer()
    for each, end in zip(channels, socket.socketpair(), strict=True):
        await each.open(end, peer)
    return channels, peer


def test_calls_keep_their_order_their_errors_and_their_cancellations():
    async def main():
        (near, _), peer = await connect()
        proxy = near.proxy(Peer)
        near.proxy(Peer, hurried=False).note(1)
        proxy.note(2)
        assert await proxy.echo(large := bytes(range(256)) * 2**14) == large
        with pytest.raises(OverloadedError, match="full") as refusal:
            await proxy.echo(OverloadedError("full", 7, code="own"))
        assert (refusal.value.retry_seconds, refusal.value.code) == (7, "own")
        hanging = asyncio.create_task(proxy.hang())
        await asyncio.sleep(0)
        hanging.cancel()
        assert [await peer.heard.get() for _ in range(4)] == [1, 2, "begun", "ended"]

    uvloop.run(main())


def test_a_peer_that_falls_silent_is_lost(monkeypatch):
    async def main():
        (near, far), peer = await connect()
        await near.proxy(Peer).echo(1)
        monkeypatch.setattr(channel, "_SILENCE_SECONDS", 1)
        monkeypatch.setattr(far, "_send", lambda *_: None)
        with pytest.raises(PeerLostError):
            await near.proxy(Peer).hang()
        assert [await peer.heard.get() for _ in range(2)] == ["begun", "ended"]

    uvloop.run(main())


def test_a_peer_that_never_speaks_is_lost_after_its_time_to_start(monkeypatch):
    async def main():
        near, (ours, theirs), seconds = Channel(), socket.socketpair(), []
        with theirs, monkeypatch.context() as patch:
            patch.setattr(near._loop, "call_later", lambda _, then: seconds.append(then))
            await near.open(ours, Peer())
            for _ in range(59):
                seconds.pop()()
            assert not near.fell_silent
            seconds.pop()()
            assert near.fell_silent
            with pytest.raises(PeerLostError):
                await near.proxy(Peer).echo(1)

    asyncio.run(main())
