"""The choices of one request, as its caller reads them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from ggufleet.errors import GgufleetError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.requests.choice_probabilities import choice_probabilities
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.requests.prepared import PreparedRequest
from ggufleet_coordinator.workers.catalog import ModelFile


class Replies:
    """Enter it at once with `with`, which cancels whatever is unfinished on the way out.

    Then either await `whole`, or iterate with `async for` over pieces until every choice has had
    its `finish`. The first choice that fails raises its error, after the tokens that it had.

    If its file is replaced before anything is handed out, the request begins again on the new file.
    """

    def __init__(
        self, request: PreparedRequest, pool: ModelFile, generations: Sequence[Generation]
    ) -> None:
        self.model = pool.name
        """The name of the model that answers, even if the request left it empty."""
        self.prompt = request.prompt
        self.begin_again: Callable[[], Awaitable[Replies]] | None = None
        self._replaced = False
        self._request = request
        self._pool = pool
        self._open = list(generations)
        self._readable: list[Generation] = []
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        self._watch_pool()
        return self

    def __exit__(self, *_: object) -> None:
        self._keep_to_pool()
        for generation in self._open:
            generation.cancel()

    @property
    def finished(self) -> bool:
        """Whether the last piece has been handed out."""
        return not self._open

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> api.Reply:
        """Returns all that one choice has gained since its last piece."""
        while not self._readable:
            while self._replaced:
                await self._restart()
            if not self._open:
                raise StopAsyncIteration
            reader = self._loop.create_future()
            for generation in self._open:
                generation.watch(reader, streamed=True)
            await reader
            if not self._replaced:
                self._readable = [each for each in reversed(self._open) if each.readable]
        if self.begin_again:
            self._keep_to_pool()
        generation = self._readable.pop()
        piece = generation.take()
        if generation.ended and not generation.error:
            try:
                await self._complete(generation, piece)
                self._open.remove(generation)
            except GgufleetError as error:
                generation.error = error  # The next `take` raises it.
                piece.ClearField("finish")
        return piece

    async def whole(self) -> list[api.Reply]:
        """Returns every choice, in order, once all have ended."""
        while True:
            while self._replaced:
                await self._restart()
            for generation in self._open:
                if generation.error:
                    raise generation.error
            running = [each for each in self._open if not each.ended]
            if not running:
                replies = [generation.take() for generation in self._open]
                for generation, reply in zip(self._open, replies, strict=True):
                    await self._complete(generation, reply)
                return replies
            reader = self._loop.create_future()
            for generation in running:
                generation.watch(reader, streamed=False)
            await reader

    def _watch_pool(self) -> None:
        if self.begin_again:
            self._pool.on_replace[self._leave_pool] = None
            if self._pool.replaced:  # It was replaced while the prompt was being tokenized.
                self._leave_pool()

    def _keep_to_pool(self) -> None:
        self._pool.on_replace.pop(self._leave_pool, None)
        self.begin_again = None

    def _leave_pool(self) -> None:
        """Cancel every choice, which wakes the reader, unless the old file can still answer."""
        unfinished = [each for each in self._open if not each.ended]
        if unfinished and not any(map(self._pool.is_finishing, unfinished)):
            self._replaced = True
            del self._pool.on_replace[self._leave_pool]
            for generation in unfinished:
                generation.cancel()

    async def _restart(self) -> None:
        assert self.begin_again
        new = await self.begin_again()
        self.prompt, self.begin_again = new.prompt, new.begin_again
        self._request, self._pool, self._open = new._request, new._pool, new._open
        self._replaced = False
        self._watch_pool()

    async def _complete(self, generation: Generation, last: api.Reply) -> None:
        """Do what needs the finished reply and takes time, before its last piece is handed out."""
        answer_start = generation.output.answer_start
        if self._request.options.format.choices.probabilities and answer_start is not None:
            reasoning = generation.reply[:answer_start]
            odds = await choice_probabilities(self._request, reasoning, self._pool)
            last.choice_probabilities.extend(odds)
        await generation.output.verify(last.finish.reason)
