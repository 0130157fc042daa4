"""Which workers serve which model, and which of them gets a request."""

import asyncio
import logging
import weakref
from collections.abc import Sequence

from ggufleet.errors import RequestError
from ggufleet.rpc.status import ServerError, UnavailableError, UnknownModelError
from ggufleet.step import PAGE_TOKENS
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet.v1.worker_pb2 import Hello
from ggufleet_coordinator.grammar.compiler import Compiler
from ggufleet_coordinator.metrics import Metrics, ModelMetrics
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.workers.crash_suspects import Blame, Parting
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.routing import Affinity, RoundRobin

log = logging.getLogger(__name__)

_DEADLY = (
    "three workers died while they ran this request, the last with nothing else to run; "
    "their logs should say why"
)


class Text:
    """A file's tokenizer, template and grammars, which can take a second to build."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer = Tokenizer(vocabulary)
        self.template = ChatTemplate(self.tokenizer)
        self.grammars = Compiler(self.tokenizer)


class Pool:
    """The workers that serve one file under one name. A generation never leaves its pool."""

    def __init__(
        self, hello: Hello, text: Text, metrics: ModelMetrics, settings: CoordinatorSettings
    ) -> None:
        self.name = hello.model
        self.fingerprint = hello.fingerprint
        self.architecture = hello.architecture
        self.context = hello.context_length
        """The least of its workers', so that what fits does not depend on the routing."""
        self.text = text
        self.metrics = metrics
        self.links: list[Link] = []
        """Those that take requests."""
        self._retired: list[Link] = []
        self._patience = settings.worker_wait_seconds
        self._router = Affinity() if settings.routing == "affinity" else RoundRobin()
        self._blame = Blame(self._patience)
        self._unplaced: dict[Generation, asyncio.TimerHandle] = {}

    def place(self, generation: Generation) -> None:
        """Start `generation` on a worker, or keep it until there is one."""
        if links := [link for link in self.links if link.context >= generation.max_length]:
            # Suspects keep to one worker, so that the others go on serving.
            alone = self._blame.suspects(generation)
            links = [link for link in links if link.isolating == alone] or links
            self._router.choose(links, generation).start(generation, alone=alone)
            return
        error = UnavailableError(
            f"no worker has served {self.name} for {self._patience:g} s; try again later"
        )
        timer = asyncio.get_running_loop().call_later(self._patience, generation.fail, error)
        self._unplaced[generation] = timer

        def forget_if_ended() -> None:
            if generation.ended:
                self._unplaced.pop(generation).cancel()

        generation.on_change = forget_if_ended

    def place_choices(self, choices: Sequence[Generation]) -> None:
        """Start the first, and the others on its worker once the prompt is in its prefix cache."""
        first, *others = choices
        if not others or first.length <= PAGE_TOKENS:  # too short for the cache to hold any of it
            for generation in choices:
                self.place(generation)
            return

        def follow() -> None:
            link = next(link for link in self.links + self._retired if link.runs(first))
            for generation in others:
                if not generation.ended:
                    link.start(generation)

        first.on_begin = follow
        self.place(first)

    def add(self, link: Link) -> None:
        self._blame.meet(link)
        link.on_leave = self._left
        self.links.append(link)
        self._fit_context()
        for generation in [each for each in self._unplaced if each.max_length <= link.context]:
            self._unplaced.pop(generation).cancel()
            self.place(generation)

    def retire(self, link: Link) -> None:
        """Leave a worker the generations that it has, and give it no more."""
        self.links.remove(link)
        self._retired.append(link)
        self._fit_context()

    def remove(self, link: Link, parting: Parting) -> None:
        """Move a lost worker's generations to the others."""
        (self.links if link in self.links else self._retired).remove(link)
        self._fit_context()
        held, witnesses, accused = link.abandon()

        def judge(died: bool) -> None:
            if accused and died:
                log.error(
                    "a request was running alone when worker %s died, and has failed",
                    link.address,
                    extra={"request_id": accused.request_id},
                )
                accused.fail(ServerError(_DEADLY))
            elif accused and not accused.ended:
                self.place(accused)

        self._blame.lose(link, parting, witnesses, judge)
        self.metrics.failovers.inc(len(held))
        for generation in held:
            generation.lose_worker()
            if generation is not accused:
                self.place(generation)

    def _left(self, link: Link, generation: Generation, cleared: bool) -> None:
        if len(self.links) > 1:  # a lone worker's requests should not pay for routing
            self._router.remember(link, generation)
        if cleared:
            self._blame.clear(generation)
        if not generation.ended:
            generation.lose_worker()
            self.place(generation)

    def _fit_context(self) -> None:
        self.context = min((link.context for link in self.links), default=self.context)


class Fleet:
    """The pools, by name.

    Of different files with one name, the first to come gets every request for as long as it has a
    worker. A name whose workers are all lost stays known, so that requests wait for their return.
    """

    def __init__(self, settings: CoordinatorSettings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._serving: dict[str, Pool] = {}
        # Held by their workers, their waiting generations and _serving, and forgotten after those.
        self._pools = weakref.WeakValueDictionary[tuple[str, str], Pool]()
        self._texts = weakref.WeakValueDictionary[str, Text]()
        self._building = asyncio.Lock()

    async def pool_for(self, hello: Hello) -> Pool:
        """The pool that a worker belongs in. ModelError if its vocabulary cannot be used."""
        async with self._building:
            text = self._texts.get(hello.fingerprint)
            if text is None:
                text = await asyncio.to_thread(Text, hello.vocabulary)
                self._texts[hello.fingerprint] = text
        pool = Pool(hello, text, ModelMetrics(self._metrics, hello.model), self._settings)
        return self._pools.setdefault((hello.model, hello.fingerprint), pool)

    def join(self, pool: Pool, link: Link) -> None:
        pool.add(link)
        self._elect(pool.name)
        if self._serving[pool.name] is not pool:
            log.warning(
                "workers serve different files as %s; those with the later file stand by "
                "until the others are gone, unless it gets a name of its own",
                pool.name,
            )

    def retire(self, pool: Pool, link: Link) -> None:
        pool.retire(link)
        self._elect(pool.name)

    def leave(self, pool: Pool, link: Link, parting: Parting) -> None:
        pool.remove(link, parting)
        self._elect(pool.name)

    def attached(self) -> list[Pool]:
        """The pools that take requests and have a worker, by name."""
        return [pool for _, pool in sorted(self._serving.items()) if pool.links]

    def find(self, name: str) -> Pool:
        """The pool for a request's model. An empty name will do while there is only one."""
        if pool := self._serving.get(name):
            return pool
        pools = self.attached() or list(self._serving.values())
        if not pools:
            raise UnavailableError("no worker is attached yet; try again later")
        names = ", ".join(pool.name for pool in pools)
        if name:
            raise UnknownModelError(f"model is {name[:100]!r}; the fleet serves {names}")
        if len(pools) > 1:
            raise RequestError(f"model is empty; it must be one of {names}")
        return pools[0]

    def _elect(self, name: str) -> None:
        if name in self._serving and self._serving[name].links:
            return
        for pool in self._pools.values():
            if pool.name == name and pool.links:
                self._serving[name] = pool
                return
