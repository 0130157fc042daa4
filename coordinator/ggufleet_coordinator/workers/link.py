"""The sequences on one attached worker: its proposals come in, and orders go out."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.rpc.status import INTERNAL_ERROR, ServerError
from ggufleet.sampling import NO_TOKEN, SAMPLING, SHORTLIST, choose, make_sampling
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.requests.generation import Generation

log = logging.getLogger(__name__)

_START_TOKENS_PER_MESSAGE = 2**20
"""A lost worker's sequences all start again at once, and together could pass the size limit."""

_COMMIT_SECONDS = 0.05
"""The longest that a commit waits. A worker need not use all of the run-ahead that it is given."""

_NO_SAMPLING = bytes(SAMPLING.itemsize)


class ProtocolError(Exception):
    """A worker said what cannot be true, so nothing more that it says is trusted."""


@dataclass(slots=True, eq=False)
class _Seat:
    """A generation's stay on this worker."""

    id: int
    generation: Generation
    sampling: bytes
    """Its SAMPLING record, less the position."""
    committed: int
    """How many of its tokens the worker knows to be final."""
    alone_until: int
    """If it is exclusive, the length at which it is cleared. Otherwise 0."""
    epoch: int = 0
    begun: bool = False
    masked_at: int = 0
    """The position of the last mask that the worker was sent."""
    overruled: bool = False
    """Whether its last token replaces a guess, and the worker has yet to be told."""
    vacated: bool = False


class Link:
    """It does no I/O: its owner passes news to `hear`, and sends what `next_orders` returns."""

    def __init__(
        self,
        address: str,
        hello: wire.Hello,
        status: wire.Status,
        run_ahead: int,
        metrics: ModelMetrics,
    ) -> None:
        self.address = address
        self.instance = hello.instance
        self.device = hello.device
        self.version = hello.version
        self.context = hello.context_length
        self.capacity = max(hello.max_sequences, 1)
        self.status = status
        """The last heartbeat."""
        self.on_leave: Callable[[Link, Generation, bool], None] = lambda *_: None
        """Told of a generation that ends here or must start again, and whether it was cleared."""
        self._foreign = status.running + status.waiting
        self._run_ahead = run_ahead
        # Each message takes time from the worker's engine, so commits wait for company. Three
        # quarters of the run-ahead are left to cover their way there.
        self._commit_after = max(run_ahead // 4, 1)
        self._metrics = metrics
        self._ids = itertools.count(1)
        self._seats: dict[int, _Seat] = {}
        self._unstarted: dict[int, _Seat] = {}
        self._unsettled: dict[int, _Seat] = {}
        self._suspects: dict[int, _Seat] = {}
        self._turn: _Seat | None = None
        """The suspect that has been told to proceed."""
        self._called: _Seat | None = None
        """The one that has yet to be."""
        self._vacated = 0
        """Seats given up since the last heartbeat."""
        self._orders_due = asyncio.Event()
        self._commit_timer: asyncio.TimerHandle | None = None

    @property
    def load(self) -> float:
        """1 when the worker has as many sequences as it runs at once."""
        return len(self._seats) / self.capacity

    @property
    def shared_load(self) -> float:
        """The same with other coordinators' sequences, as of the last heartbeat."""
        return (len(self._seats) + self._foreign) / self.capacity

    @property
    def isolating(self) -> bool:
        """Whether ordinary sequences must wait here for exclusive ones."""
        return bool(self._suspects) or self.status.exclusive

    def start(self, generation: Generation, *, alone: bool = False) -> None:
        """Have the worker continue `generation` from the tokens that it has.

        `alone` lasts until it is past every token that a lost worker can have been computing.
        """
        start = generation.start
        sampling = make_sampling(
            key=start.noise_key,
            temperature=start.temperature,
            top_k=start.top_k,
            top_p=start.top_p,
            min_p=start.min_p,
        ).tobytes()
        alone_until = generation.length + self._run_ahead + 1 if alone else 0
        seat = _Seat(next(self._ids), generation, sampling, generation.length, alone_until)
        if alone:
            self._suspects[seat.id] = seat
        self._seats[seat.id] = self._unstarted[seat.id] = seat
        generation.on_change = partial(self._changed, seat)
        self._orders_due.set()

    def runs(self, generation: Generation) -> bool:
        return any(seat.generation is generation for seat in self._seats.values())

    def abandon(self) -> tuple[list[Generation], list[Generation], Generation | None]:
        """What a lost worker had: all, those that it may have computed, and any that ran alone."""
        held = [seat.generation for seat in self._seats.values()]
        if self._turn:
            return held, [], self._turn.generation
        if self.status.exclusive:
            return held, [], None
        started = self._seats.keys() - self._unstarted.keys() - self._suspects.keys()
        return held, [self._seats[id].generation for id in started], None

    def hear(self, news: wire.AttachResponse) -> None:
        if news.HasField("proposals"):
            self._decide(news.proposals)
            if not self._commit_timer:
                loop = asyncio.get_running_loop()
                self._commit_timer = loop.call_later(_COMMIT_SECONDS, self._orders_due.set)
        elif news.HasField("scores") and (seat := self._seats.get(news.scores.id)):
            if news.scores.position not in seat.generation.unscored[:1]:
                raise ProtocolError(f"it scored position {news.scores.position} out of turn")
            seat.generation.score(news.scores)
        elif news.HasField("failure") and (seat := self._seats.get(news.failure.id)):
            if news.failure.lapsed:
                self._vacate(seat)
            else:
                kind = RequestError if news.failure.invalid else ServerError
                seat.generation.fail(kind(news.failure.message))
        elif news.HasField("status"):
            self.status = status = news.status
            # A sequence that was just released may still be among those that it counts.
            own = len(self._seats) + self._vacated
            self._foreign, self._vacated = max(status.running + status.waiting - own, 0), 0
        elif news.HasField("turn") and (seat := self._suspects.get(news.turn.id)):
            self._called = seat
            self._orders_due.set()

    async def next_orders(self) -> wire.AttachRequest:
        """Everything that the worker has yet to be told, once any of it is urgent."""
        while True:
            await self._orders_due.wait()
            self._orders_due.clear()
            if self._commit_timer:
                self._commit_timer.cancel()
                self._commit_timer = None
            orders = wire.AttachRequest()
            self._add_starts(orders)
            unsettled, self._unsettled = self._unsettled, {}
            for seat in unsettled.values():
                self._settle(seat, orders)
            called, self._called = self._called, None
            if called and not called.vacated:
                self._turn = called
                orders.proceeds.append(called.id)
            if orders.ListFields():
                return orders

    def _decide(self, proposals: wire.Proposals) -> None:
        """Draw the binding token for every row of a step."""
        seats = [self._seats.get(id) for id in proposals.ids]
        epochs, positions, packed = (
            list(proposals.epochs),
            list(proposals.positions),
            proposals.records,
        )
        if not len(seats) == len(epochs) == len(positions) == len(packed) / SHORTLIST.itemsize:
            raise ProtocolError("its proposals are malformed; is it of another release?")
        records = np.frombuffer(packed, SHORTLIST)
        settings = bytearray().join([seat.sampling if seat else _NO_SAMPLING for seat in seats])
        sampling = np.frombuffer(settings, SAMPLING)
        sampling["position"] = positions
        tokens, logprobs = choose(records, sampling)

        accepted = 0
        draws = records["guess"].tolist(), tokens.tolist(), logprobs.tolist()
        alternatives: list[bytes | None] = [None] * len(seats)
        if proposals.alternatives:
            alternatives = list(map(proposals.alternatives.get, range(len(seats))))
        rows = zip(seats, epochs, positions, *draws, alternatives, strict=True)
        for seat, epoch, position, guess, token, logprob, others in rows:
            if seat is None or epoch != seat.epoch or seat.vacated:
                continue
            generation = seat.generation
            if position != generation.length:
                raise ProtocolError(f"it proposed position {position} out of turn")
            if guess == NO_TOKEN:
                generation.fail(ServerError("the model's logits are not finite for this request"))
                continue
            if not seat.begun:
                seat.begun = True
                generation.begin(proposals.cached_tokens.get(seat.id, 0))
            try:
                generation.accept(token, logprob, others)
            except Exception:
                log.exception("a reply failed at token id %d", token)
                generation.fail(ServerError(INTERNAL_ERROR))
            accepted += 1
            self._unsettled[seat.id] = seat
            if token != guess:
                seat.epoch += 1
                seat.overruled = True
                self._metrics.rewinds.inc()
                self._orders_due.set()
            elif position + 1 - seat.committed >= self._commit_after:
                self._orders_due.set()
            if position + 1 == seat.alone_until and not seat.vacated:
                self._vacate(seat, cleared=True)
        self._metrics.generation_tokens.inc(accepted)

    def _changed(self, seat: _Seat) -> None:
        if seat.generation.ended:
            self._vacate(seat)
        elif seat.id not in self._unstarted:
            self._unsettled[seat.id] = seat
            self._orders_due.set()

    def _vacate(self, seat: _Seat, *, cleared: bool = False) -> None:
        seat.vacated = True
        del self._seats[seat.id]
        self._suspects.pop(seat.id, None)
        if seat is self._turn:
            self._turn = None
        if not self._unstarted.pop(seat.id, None):
            self._vacated += 1
            self._unsettled[seat.id] = seat
            self._orders_due.set()
            self.on_leave(self, seat.generation, cleared)

    def _add_starts(self, orders: wire.AttachRequest) -> None:
        room = _START_TOKENS_PER_MESSAGE
        for seat in list(self._unstarted.values()):
            if room <= 0:
                self._orders_due.set()
                break
            generation = self._unstarted.pop(seat.id).generation
            room -= generation.length
            start = orders.starts.add()
            start.CopyFrom(generation.start)
            start.id, start.run_ahead = seat.id, self._run_ahead
            start.exclusive = seat.id in self._suspects
            start.cache_salt, start.request_id = generation.cache_salt, generation.request_id
            start.tokens.extend(generation.prompt)
            start.tokens.extend(generation.reply)
            start.reply_length = len(generation.reply)
            start.score_from = generation.unscored.start if generation.unscored else 0
            _add_mask(seat, orders)

    def _settle(self, seat: _Seat, orders: wire.AttachRequest) -> None:
        """Tell the worker which tokens are final. It can then run on, and cache them."""
        generation = seat.generation
        if seat.vacated and seat.alone_until:  # its next tokens may be another worker's
            orders.releases.append(seat.id)
            return
        # A suspect has few tokens to go, and everybody would wait for its reader.
        if generation.paused and not (generation.ended or seat.alone_until):
            return
        length = generation.length
        if seat.overruled:
            token = generation.reply[-1]
            orders.rewinds.add(id=seat.id, epoch=seat.epoch, position=length - 1, token=token)
        elif length > seat.committed:
            orders.commit_ids.append(seat.id)
            orders.commit_lengths.append(length)
        seat.committed, seat.overruled = length, False
        if generation.ended:
            orders.releases.append(seat.id)
        else:
            _add_mask(seat, orders)


def _add_mask(seat: _Seat, orders: wire.AttachRequest) -> None:
    generation = seat.generation
    if generation.mask is not None and seat.masked_at < generation.length:
        seat.masked_at = generation.length
        orders.masks.add(id=seat.id, position=generation.length, words=generation.mask)
