import asyncio
import itertools
from types import SimpleNamespace

import pytest

from benchmarks import structured
from ggufleet.v1.inference_pb2 import Reply, StreamGenerateResponse

STEP_SECONDS = 0.001
STEPS_BETWEEN_STARTS = 100


class Server:
    """Begins streams slowly. Every fourth step, each gets 4 tokens, or 3 under a format."""

    def __init__(self):
        self.step, self.calls, self.last_start = 0, [], 0

    def StreamGenerate(self, request):
        self.last_start = max(self.last_start, self.step) + STEPS_BETWEEN_STARTS
        self.calls.append(Call(request.options, self.last_start))
        return self.calls[-1]

    async def run(self):
        for self.step in itertools.count(step=4):
            for call in self.calls:
                if call.start <= self.step:
                    call.steps.put_nowait(None)
            await asyncio.sleep(0)


class Call:
    def __init__(self, options, start):
        self.start, self.steps = start, asyncio.Queue()
        self.count = 3 if options.HasField("format") else 4

    async def __aiter__(self):
        self.reader = asyncio.current_task()
        while True:
            await self.steps.get()
            yield StreamGenerateResponse(reply=Reply(token_ids=[0] * self.count))

    def cancel(self):
        self.start = float("inf")
        self.reader.cancel()


def test_rates_are_right_although_streams_take_longer_to_begin_than_a_run_lasts(monkeypatch):
    async def main():
        running = asyncio.create_task(server.run())
        figures = await structured.slowdown(server, streams=4, tokens=16, repeats=2)
        running.cancel()
        return figures

    server = Server()
    clock = SimpleNamespace(perf_counter=lambda: server.step * STEP_SECONDS)
    monkeypatch.setattr(structured, "time", clock)
    figures = asyncio.run(main())
    assert figures["one_free_stream"] == pytest.approx(1 / STEP_SECONDS)
    assert figures["percent_slower"] == 0
    assert figures["percent_of_a_free_one"] == 75
