"""Which workers serve which model, and which of them gets a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence

from ggufleet.rpc.status import ServerError, UnavailableError
from ggufleet.v1.worker_pb2 import Hello
from ggufleet_coordinator.metrics import Metrics, ModelMetrics
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.catalog import Catalog, ModelFile
from ggufleet_coordinator.workers.crash_suspects import CrashSuspects, Disconnect
from ggufleet_coordinator.workers.intake import Intake
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.routing import ROUTERS
from ggufleet_coordinator.workers.sequence import TokenSequence

log = logging.getLogger(__name__)

_KILLS_WORKERS = (
    "three workers died while they ran this request, the last with nothing else to run; "
    "their logs should say why"
)


class Pool(ModelFile):
    """The workers that serve one file under one name. A sequence never leaves its pool."""

    def __init__(self, hello: Hello, metrics: ModelMetrics, settings: CoordinatorSettings) -> None:
        super().__init__(hello, metrics)
        self.links: list[Link] = []
        """The workers that take new sequences."""
        self.on_join: Callable[[Link], None] | None = None
        """Tells the queue of a new worker, which has been given all that was waiting for one."""
        self.admitted: Collection[TokenSequence] = ()
        """The queue's sequences, whether they are on a worker, wait for one or are preempted."""
        self.waiting_callers: Collection[str] = ()
        """Those with a request that has no token yet, such as a resume whose grammar compiles."""
        self._retired: list[Link] = []
        self._patience = settings.worker_wait_seconds
        self._router = ROUTERS[settings.routing]()
        self._suspects = CrashSuspects(self._patience)
        self._unplaced: dict[TokenSequence, asyncio.TimerHandle] = {}

    @property
    def unplaced(self) -> int:
        """How many sequences wait for a worker to come."""
        return len(self._unplaced)

    @property
    def stranded(self) -> bool:
        """Whether a sequence that has begun waits for a worker. No other file can go on with it."""
        return any(sequence.has_reply for sequence in self._unplaced)

    def depends_on(self, link: Link) -> bool:
        """Whether a sequence that has begun would go to `link` if it were placed now."""
        return any(each.has_reply and link in self.hosts(each) for each in self.admitted)

    def is_finishing(self, sequence: TokenSequence) -> bool:
        return any(sequence in link.occupancy for link in self._retired)

    def has_heir(self, link: Link) -> bool:
        """Whether another worker could give all of `link`'s sequences the same tokens."""
        return any(
            each is not link and each.arithmetic == link.arithmetic and each.context >= link.context
            for each in self.links
        )

    def place(self, sequence: TokenSequence, among: Sequence[Link] = ()) -> None:
        """Start `sequence` on a worker, preferably of `among`, or keep it until there is one."""
        if links := self.hosts(sequence):
            # Suspects keep to one worker, so that the others go on serving.
            exclusive = self._suspects.is_suspect(sequence)
            links = [link for link in links if link.isolating == exclusive] or links
            links = [link for link in among if link in links] or links
            self._router.choose(links, sequence).start(sequence, exclusive=exclusive)
            return
        error = UnavailableError(
            f"no worker has served {self.name} for {self._patience:g} s; try again later"
        )
        timer = asyncio.get_running_loop().call_later(self._patience, sequence.fail, error)
        self._unplaced[sequence] = timer

        def forget_if_ended() -> None:
            if sequence.ended:
                self._unplaced.pop(sequence).cancel()

        sequence.on_change = forget_if_ended

    def withdraw(self, link: Link, sequence: TokenSequence) -> bool:
        """Preempt a sequence, which is then the caller's to place again. False if it must stay."""
        begun = sequence not in link.occupancy.starting
        if not link.withdraw(sequence):
            return False
        if begun and len(self.links) > 1:
            self._router.remember(link, sequence)
        sequence.lose_worker()
        return True

    def add(self, link: Link, *, retired: bool = False) -> None:
        self._suspects.record_attach(link)
        link.on_leave = self._left
        (self._retired if retired else self.links).append(link)
        self._recount()
        self._place_again([each for each in self._unplaced if self.hosts(each)])
        if self.on_join and not retired:
            self.on_join(link)

    def retire(self, link: Link) -> None:
        """Leave a worker the sequences that it has, and give it no more."""
        if link in self.links:
            self.links.remove(link)
            self._retired.append(link)
            self._recount()

    def remove(self, link: Link, disconnect: Disconnect) -> None:
        """Move a lost worker's sequences to the others."""
        if link in self.links:
            self.links.remove(link)
        else:
            self._retired.remove(link)
            # A worker can restart only now, so its grace period is no part of the wait for it.
            self._place_again(list(self._unplaced))
        self._recount()
        held, batch, ran_alone = link.abandon()

        def judge(died: bool) -> None:
            if ran_alone and died:
                log.error(
                    "a request was running alone when worker %s died, and has failed",
                    link.address,
                    extra={"request_id": ran_alone.start.request_id},
                )
                ran_alone.fail(ServerError(_KILLS_WORKERS))
            elif ran_alone and not ran_alone.ended:
                self.place(ran_alone)

        self._suspects.record_loss(link, disconnect, batch, judge)
        self.metrics.failovers.inc(len(held))
        for sequence in held:
            sequence.lose_worker()
            if sequence is not ran_alone:
                self.place(sequence)

    def hosts(self, sequence: TokenSequence) -> list[Link]:
        """The best workers for `sequence`, of those with room for its next token."""
        wanted = sequence.wanted_length
        least = min(wanted, sequence.length + 1)
        links = [link for link in self.links if link.context >= least]
        if not links and (sequence.has_reply or not self.serving):
            # A worker that is leaving may be the last with this file.
            links = [link for link in self._retired if link.context >= least]
        reach = min(wanted, max((link.context for link in links), default=0))
        links = [link for link in links if link.context >= reach]
        if sequence.has_reply:
            return [link for link in links if link.arithmetic == sequence.arithmetic] or links
        return links

    def _place_again(self, unplaced: list[TokenSequence]) -> None:
        for sequence in unplaced:
            self._unplaced.pop(sequence).cancel()
            self.place(sequence)

    def _left(self, link: Link, sequence: TokenSequence, cleared: bool) -> None:
        if len(self.links) > 1:  # a lone worker's requests should not pay for routing
            self._router.remember(link, sequence)
        if cleared:
            self._suspects.clear(sequence)
        if not sequence.ended:
            sequence.lose_worker()
            self.place(sequence)

    def _recount(self) -> None:
        self.context = min((link.context for link in self.links), default=self.context)
        self.devices = [link.device for link in self.links]
        self.capabilities = frozenset[int]().union(*(link.capabilities for link in self.links))
        self.workers = len(self.links) + len(self._retired)


class Pools(Catalog[Pool]):
    """The pools, by name.

    Of different files with one name, that with the most ready workers gets every new request. A
    tie goes by the fingerprints, so that all coordinators agree. A name whose workers are all lost
    stays known, so that requests wait for their return.

    `load_vocabulary` is awaited before a worker joins its pool, and may refuse it with ModelError.
    """

    def __init__(
        self,
        settings: CoordinatorSettings,
        metrics: Metrics,
        load_vocabulary: Callable[[Pool, Hello], Awaitable[None]],
        link_type: type[Link] = Link,
    ) -> None:
        super().__init__(settings)
        self.link_type = link_type
        self._load_vocabulary = load_vocabulary
        self._settings = settings
        self._metrics = metrics
        self._links: set[Link] = set()
        self.intake = Intake()
        self.on_change: Callable[[], None] = lambda: None
        """Is called after a worker has joined, retired or left."""

    async def pool_for(self, hello: Hello) -> Pool:
        """Returns the pool that a worker belongs in, or raises ModelError for its vocabulary."""
        pool = Pool(hello, ModelMetrics(self._metrics, hello.model), self._settings)
        pool = self._files.setdefault((hello.model, hello.fingerprint), pool)
        await self._load_vocabulary(pool, hello)
        return pool

    def join(self, pool: Pool, link: Link, *, retired: bool = False) -> None:
        self._links.add(link)
        link.count_busy_workers = self._count_busy
        pool.add(link, retired=retired)
        self._choose_serving(pool.name)
        if pool.links == [link] and any(p.links for p in self.files(pool.name) if p is not pool):
            log.warning(
                "workers serve different files as %s; the file with the most workers gets new "
                "requests and the others stand by, unless each gets a name of its own",
                pool.name,
            )

    def retire(self, pool: Pool, link: Link) -> None:
        pool.retire(link)
        self._choose_serving(pool.name)

    def leave(self, pool: Pool, link: Link, disconnect: Disconnect) -> None:
        self._links.remove(link)
        pool.remove(link, disconnect)
        self._choose_serving(pool.name)

    def _choose_serving(self, name: str) -> None:
        pools = [pool for pool in self.files(name) if pool.name == name]
        best = max(pools, key=lambda pool: len(pool.links))  # the first of equals
        if best.links and not best.serving:
            if former := self._serving.get(name):
                former.serving = False
                log.info("new requests for %s go to the file %s", name, best.fingerprint)
            self._serving[name], best.serving = best, True
        for pool in pools:
            pool.announce_if_replaced()
        self.on_change()

    def _count_busy(self) -> int:
        return sum([link.load > 0 for link in self._links])
