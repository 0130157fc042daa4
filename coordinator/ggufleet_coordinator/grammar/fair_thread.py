"""A thread at which callers take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class FairThread:
    """Each caller has at most one job in its queue, so a job waits for one of each other caller."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def run(self, caller: str, job: Callable[[], T]) -> T:
        async with self._turns.setdefault(caller, asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._thread, job)
