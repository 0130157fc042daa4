"""The loop that turns coordinators' commands into steps, and steps into proposals."""

import logging
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import RequestError
from ggufleet.step import Step
from ggufleet.v1.worker_pb2 import (
    AFTER_MASK_RUN_MASKED,
    AttachRequest,
    AttachResponse,
    Failure,
    GrammarDraft,
    Hello,
    Mask,
    Rewind,
    Start,
    Status,
    Turn,
)
from ggufleet_kernels.backend import Backend
from ggufleet_kernels.processor import starts_on_gpu
from ggufleet_worker.engine import events
from ggufleet_worker.engine.base import LOGGED_ID_LENGTH, BaseEngine, Send
from ggufleet_worker.engine.commands import check_rewind, read_mask, read_start
from ggufleet_worker.engine.exclusive import LAPSE_SECONDS, ExclusiveRuns
from ggufleet_worker.engine.mask_cache import MaskCache
from ggufleet_worker.engine.queues import get_within
from ggufleet_worker.scheduler.batch import Batch
from ggufleet_worker.scheduler.scheduler import Outcome, Scheduler
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.speculator import Speculator
from ggufleet_worker.telemetry.sensors import Sensors
from ggufleet_worker.telemetry.step_meter import StepMeter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stream:
    number: int
    send: Send
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by the coordinator's ids


class Engine(BaseEngine):
    """Serves a model that generates. `open_engine` makes one."""

    meter: StepMeter

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        hello: Hello,
        meter: StepMeter,
        sensors: Sensors,
        load_seconds: dict[str, float],
        speculator: Speculator | None = None,
    ) -> None:
        super().__init__(hello, sensors, load_seconds)
        self.backend = backend
        self.scheduler = scheduler
        self.meter = meter
        self.speculator = speculator
        self.on_gpu = starts_on_gpu(backend.processors)
        self.generation_tokens = 0
        self._streams: dict[int, _Stream] = {}
        self._masks_due: set[Sequence] = set()  # for which a mask may be on its way
        self._slack = deque([0.0], maxlen=8)  # seconds that the last steps left the host waiting
        self._exclusive = ExclusiveRuns(scheduler)
        self._mask_cache = MaskCache(scheduler)

    def status(self) -> Status:
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        kv_tokens = scheduler.cache.layout.tokens
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.held),
            kv_tokens_used=(pool.size - pool.free) * kv_tokens // pool.size,
            kv_tokens=kv_tokens,
            memory=self.sensors.recent_memory,
            stalled_seconds=self.stalled_seconds,
            exclusive=self._exclusive.current is not None,
        )

    def progress(self) -> object:
        return self.rounds, self.backend.progress()

    def run(self) -> None:
        unread, waited = deque[Batch](), 0.0
        self.idle = False
        while not self._stopped:
            self.rounds += 1
            submit = self.backend.submit if unread else self._submit_first
            if unread and unread[-1].awaited:
                self._finish(unread, 1, waited)
                if batch := self._follow_drafts(unread.pop(), waited):
                    unread.append(batch)
            elif batch := self.scheduler.schedule(submit):
                # The next step is on the device before the last is read, so the device never waits.
                unread.append(batch)
                self._finish(unread, batch.lag, waited)
            elif unread:
                self._finish(unread, len(unread) - 1, waited)
            else:
                self._wait_for_work()
            waited = 0.0

            # Scheduled at once, the next step would be too early for the masks now being made.
            if batch and self._masks_due:
                if self.on_gpu:
                    waited = self._wait_for_masks()
                else:  # a CPU computes only while it is waited for, so it loses nothing by this
                    self.rounds += 1
                    self._finish(unread, 0, 0)
                self._masks_due.clear()
            self._apply_commands()

    def _follow_drafts(self, batch: Batch, waited: float) -> Batch | None:
        """Read a step and submit the next. The device idles meanwhile, so the events come last."""
        records = self._collect(batch, waited)
        self._apply_commands()  # Commits make room for the next drafts.
        outcome = self._absorb(batch, records)
        following = self.scheduler.schedule(self._submit_first)
        self._deliver(batch, records, outcome)
        return following

    def _submit_first(self, step: Step) -> None:
        self.meter.restart()
        self.backend.submit(step)

    def _finish(self, unread: deque[Batch], left: int, waited: float) -> None:
        """Read the oldest steps, until so many are `left`."""
        while len(unread) > left:
            batch = unread.popleft()
            records = self._collect(batch, waited)
            self._deliver(batch, records, self._absorb(batch, records))

    def _collect(self, batch: Batch, waited: float) -> NDArray[np.void]:
        began = time.perf_counter()
        self.meter.count(batch.step)  # while the device works, and not while a reply waits
        records = self.backend.collect()
        now = time.perf_counter()
        self._slack.append(waited + now - began)
        self.meter.end_step(now)
        return records

    def _absorb(self, batch: Batch, records: NDArray[np.void]) -> Outcome:
        filled = self.backend.drafts().tolist() if batch.drafts and batch.step.drafting else ()
        scorings, rows, failures = self.scheduler.absorb(batch, records["guess"].tolist(), filled)
        return Outcome(scorings, self._mask_cache.screen(batch, records, rows), failures)

    def _wait_for_work(self) -> None:
        if sequence := self._exclusive.begin_next():
            _log(logging.INFO, sequence, "runs alone")
            self.meter.restart()
            self._broadcast_status()
            self._streams[sequence.stream].send(AttachResponse(turn=Turn(id=sequence.id)))
        alone = self._exclusive.current
        left = self.meter.mark + LAPSE_SECONDS - time.perf_counter()
        self.idle = True
        try:
            call = get_within(self._inbox, max(left, 0) if alone else None)
        except Empty:
            assert alone
            call = partial(self._lapse, alone)
        self.idle = False
        call()

    def _broadcast_status(self) -> None:
        response = AttachResponse(status=self.status())
        for stream in self._streams.values():
            stream.send(response)

    def _lapse(self, sequence: Sequence) -> None:
        message = f"it had the worker to itself, and left it idle for {LAPSE_SECONDS:g} s"
        self._give_up(
            self._streams[sequence.stream], Failure(id=sequence.id, message=message, lapsed=True)
        )

    def _wait_for_masks(self) -> float:
        """Apply commands while the running step is sure to last. Returns the seconds spent."""
        began = time.perf_counter()
        deadline = began + min(self._slack) / 2
        with suppress(Empty):
            while self._masks_due and (left := deadline - time.perf_counter()) > 0:
                get_within(self._inbox, left)()
        return time.perf_counter() - began

    def _open(self, number: int, send: Send) -> None:
        self._streams[number] = _Stream(number, send)

    def _close(self, number: int) -> None:
        stream = self._streams.pop(number)
        for id in list(stream.sequences):
            self._free(stream, id)

    def _apply(self, number: int, request: AttachRequest, arrival: float) -> None:
        if not (stream := self._streams.get(number)):
            return
        for start in request.starts:
            self._start(stream, start, arrival)
        for batch in request.batches:
            message = f"{self.hello.model} generates, and cannot embed or rerank"
            stream.send(AttachResponse(failure=Failure(id=batch.id, invalid=True, message=message)))
        for rewind in request.rewinds:
            self._rewind(stream, rewind)
        self._commit(stream, request.commit_ids[:], request.commit_lengths[:])
        for mask in request.masks:
            self._mask(stream, mask)
        for draft in request.grammar_drafts:
            self._grammar_draft(stream, draft)
        alone = self._exclusive.current
        if alone and alone.stream == number and alone.id in request.proceeds:
            self._exclusive.proceed()
        for id in request.releases:
            self._free(stream, id)

    def _start(self, stream: _Stream, start: Start, arrival: float) -> None:
        if start.id in stream.sequences:
            self._refuse(stream, start.id, f"sequence {start.id} was started twice")
            return
        try:
            sequence = read_start(
                start,
                stream.number,
                arrival,
                vocabulary_size=self._vocabulary_size,
                context=self.hello.context_length,
            )
        except RequestError as error:
            failure = Failure(id=start.id, invalid=True, message=str(error))
            _log(logging.WARNING, start, "was refused: %s", error)
            stream.send(AttachResponse(failure=failure))
            return
        _log(logging.DEBUG, sequence, "starts with %d tokens", sequence.known)
        stream.sequences[start.id] = sequence
        if start.exclusive:
            self._exclusive.add(sequence)
        self.scheduler.add(sequence)

    def _rewind(self, stream: _Stream, rewind: Rewind) -> None:
        if not (sequence := stream.sequences.get(rewind.id)):
            return
        try:
            check_rewind(rewind, sequence, self._vocabulary_size)
        except RequestError as error:
            self._refuse(stream, rewind.id, str(error))
            return
        self.generation_tokens += rewind.position + 1 - sequence.committed
        self.scheduler.rewind(sequence, rewind.epoch, rewind.position, rewind.token)

    def _commit(self, stream: _Stream, ids: list[int], lengths: list[int]) -> None:
        if len(ids) != len(lengths):
            for id in stream.sequences.keys() & ids:
                self._refuse(stream, id, f"{len(ids)} commit_ids came with {len(lengths)} lengths")
            return
        for id, length in zip(ids, lengths, strict=True):
            sequence = stream.sequences.get(id)
            if sequence is None or length <= sequence.committed:
                continue
            if length > sequence.known:
                self._refuse(stream, id, f"{length} tokens were committed, of {sequence.known}")
                continue
            self.generation_tokens += length - sequence.committed
            self.scheduler.commit(sequence, length)

    def _mask(self, stream: _Stream, mask: Mask) -> None:
        if not (sequence := stream.sequences.get(mask.id)):
            return
        try:
            words = read_mask(mask, sequence, self._vocabulary_size)
        except RequestError as error:
            self._refuse(stream, mask.id, str(error))
            return
        self._masks_due.discard(sequence)
        if mask.epoch > sequence.epoch:
            self.scheduler.redraw(sequence, mask.epoch)
        if mask.forced:
            self.generation_tokens += len(mask.forced)
            self.scheduler.force(sequence, mask.forced)
        self._mask_cache.add(sequence, mask.digest, words)
        keep = mask.after == AFTER_MASK_RUN_MASKED
        self.scheduler.allow(sequence, words, run_ahead=bool(mask.after), keep=keep)

    def _grammar_draft(self, stream: _Stream, draft: GrammarDraft) -> None:
        source = self.speculator and self.speculator.grammar
        if not (source and (sequence := stream.sequences.get(draft.id))):
            return
        if all(0 <= token < self._vocabulary_size for token in draft.tokens):
            source.tell(sequence, draft.position, draft.tokens)
        else:
            self._refuse(stream, draft.id, "a grammar's draft holds an id past the vocabulary")

    def _free(self, stream: _Stream, id: int) -> None:
        if sequence := stream.sequences.get(id):
            self.scheduler.remove(sequence)
            self._forget(stream, sequence)

    def _forget(self, stream: _Stream, sequence: Sequence) -> None:
        """Call this after the scheduler has removed the sequence."""
        _log(logging.DEBUG, sequence, "ends with %d tokens", sequence.committed)
        del stream.sequences[sequence.id]
        self._masks_due.discard(sequence)
        if self._exclusive.discard(sequence):
            self._broadcast_status()

    def _refuse(self, stream: _Stream, id: int, message: str) -> None:
        self._give_up(stream, Failure(id=id, invalid=True, message=message))

    def _give_up(self, stream: _Stream, failure: Failure) -> None:
        _log(logging.WARNING, stream.sequences[failure.id], "was given up: %s", failure.message)
        self._free(stream, failure.id)
        stream.send(AttachResponse(failure=failure))

    def _deliver(self, batch: Batch, records: NDArray[np.void], outcome: Outcome) -> None:
        scorings, rows, failures = outcome
        for sequence, position, own in scorings:
            self._streams[sequence.stream].send(
                events.prompt_logprobs(sequence, position, records[own])
            )
            if position + own.stop - own.start == sequence.max_length:  # it will propose nothing
                self.prompt_tokens += sequence.prompt_length
        self._masks_due.clear()
        for number, own_rows in self._by_stream(batch, rows).items():
            self._streams[number].send(self._propose(batch, records, own_rows))
        for sequence, position, guess in failures:
            stream = self._streams[sequence.stream]
            response = events.failure(sequence, position, guess)
            _log(logging.WARNING, sequence, "failed: %s", response.failure.message)
            self._forget(stream, sequence)
            stream.send(response)

    def _by_stream(self, batch: Batch, rows: list[int]) -> dict[int, list[int]]:
        if rows and len(self._streams) == 1:
            return dict.fromkeys(self._streams, rows)
        by_stream = defaultdict(list)
        for row in rows:
            by_stream[batch.sampled[row].stream].append(row)
        return by_stream

    def _propose(self, batch: Batch, records: NDArray[np.void], rows: list[int]) -> AttachResponse:
        sequences = [batch.sampled[row] for row in rows]
        positions = [batch.positions[row] for row in rows]
        response = events.proposals(sequences, positions, records, rows)
        for sequence, position in zip(sequences, positions, strict=True):
            if sequence.masked:
                self._masks_due.add(sequence)
            if position == sequence.prompt_length:
                response.proposals.cached_tokens[sequence.id] = sequence.cached or 0
                self.prompt_tokens += sequence.prompt_length
                self.meter.observe_first_token(time.monotonic() - sequence.arrival)
        if batch.drafts:
            events.add_drafts(response, batch, rows)
        if self._masks_due:
            response.proposals.totals.extend(records["total"][rows].tolist())
        if digests := batch.mask_digests:
            response.proposals.mask_digests.extend([digests.get(row, 0) for row in rows])
        return response


def _log(level: int, sequence: Sequence | Start, event: str, *values: object) -> None:
    extra = {"request_id": sequence.request_id[:LOGGED_ID_LENGTH]}
    log.log(level, f"sequence %d {event}", sequence.id, *values, extra=extra)
