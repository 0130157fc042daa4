"""Each way in which an asyncio caller leaves a call frees its work."""

import asyncio

import pytest

from ggufleet import AsyncClient, DeadlineError, ServerError, UnavailableError
from ggufleet.v1.worker_pb2 import Failure
from tests.coordinator.processes import eventually, free_port


@pytest.fixture
def leave(coordinator, worker):
    """Runs `way(client)`, whose one request must be released while the client is still open."""

    async def run(way):
        async with AsyncClient(coordinator.address) as client:
            result = await way(client)
            await soon(lambda: worker.sequences and worker.sequences[0].released)
            return result

    worker.say(b"a")
    return lambda way: asyncio.run(run(way))


async def soon(condition):
    await asyncio.to_thread(eventually, condition)


def test_leaving_a_loop(leave):
    async def way(client):
        stream = client.stream_generate("x")
        async for _ in stream:
            return stream

    leave(way)


def test_the_result_right_after_leaving_a_loop(leave):
    async def way(client):
        stream = client.stream_generate("x", seed=3)
        async for _ in stream:
            break
        return await stream.result()

    reply = leave(way)
    assert (reply.text, reply.finish.reason, reply.finish.seed) == ("a", "cancelled", 3)


def test_leaving_a_block(leave, worker):
    async def way(client):
        async with client.stream_chat("x") as stream:
            await soon(lambda: worker.sequences)
        return await stream.result()

    assert leave(way).finish.reason == "cancelled"


def test_cancel_ends_another_tasks_loop_quietly(leave):
    async def way(client):
        stream = client.stream_generate("x")
        async for _ in stream:
            asyncio.get_running_loop().call_later(0.05, stream.cancel)
        return await stream.result()

    assert leave(way).text == "a"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cancelled_task_stays_cancelled(leave, worker, streamed):
    async def way(client):
        call = client.stream_chat("x").result() if streamed else client.chat("x")
        task = asyncio.create_task(call)
        await soon(lambda: worker.sequences)
        task.cancel()
        await asyncio.wait([task])
        return task

    assert leave(way).cancelled()


@pytest.mark.parametrize("streamed", [False, True])
def test_closing_the_client_fails_its_calls(leave, worker, streamed):
    async def way(client):
        call = client.stream_chat("x").result() if streamed else client.chat("x")
        task = asyncio.create_task(call)
        await soon(lambda: worker.sequences)
        await client.close()
        with pytest.raises(UnavailableError):
            await task

    leave(way)


def test_a_timeout(leave):
    async def way(client):
        with pytest.raises(DeadlineError):
            await client.stream_generate("x", timeout=1).result()

    leave(way)


def test_a_failure_follows_its_tokens_and_is_kept(coordinator, worker):
    async def read():
        async with AsyncClient(coordinator.address) as client:
            stream = client.stream_generate("x")
            with pytest.raises(ServerError, match="no good"):
                await collect(stream)
            with pytest.raises(ServerError, match="no good"):
                await stream.result()

    async def collect(stream):
        async for piece in stream:
            texts.append(piece.text)

    texts = []
    worker.say(b"xyz", Failure(message="no good"))
    asyncio.run(read())
    assert "".join(texts) == "xyz"


def test_an_absent_coordinator_is_named():
    async def call():
        async with AsyncClient(address) as client:
            await client.models()

    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match=address):
        asyncio.run(call())
