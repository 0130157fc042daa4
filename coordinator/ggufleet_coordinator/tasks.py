"""Waiting for tasks, and for signals."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import Any


def stop_signals() -> asyncio.Queue[None]:
    """Returns a queue that gets an item for each SIGTERM or SIGINT."""
    signals = asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    return signals


async def first(*work: Awaitable[object]) -> None:
    """Wait until one of `work` returns or raises, and cancel the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            await cancel(task)
    for task in done:
        task.result()


async def cancel(task: asyncio.Future[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
