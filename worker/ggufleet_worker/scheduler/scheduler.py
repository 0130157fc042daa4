"""Decides what each step computes.

There are no prefill and decode phases. A sequence's computed count catches up with its length,
under one budget of rows a step, and the run that gets there proposes the next token.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ggufleet.sampling import NO_TOKEN
from ggufleet.step import MAX_ADJUSTMENTS, PAGE_TOKENS, Step
from ggufleet_worker.kv_cache.manager import KvCacheManager
from ggufleet_worker.scheduler.batch import Batch, Scoring, lay_out
from ggufleet_worker.scheduler.drafts import NO_OFFER, Draft, Speculation
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.scheduler.turns import Turns

_MOST_PASSED_OVER = 8
"""After this many steps with no rows, the oldest prompt goes first whatever its priority."""


@dataclass(frozen=True)
class Limits:
    """How much runs at once. `sequences` is at most `batch_tokens`, so that each can have a row."""

    sequences: int  # running at once, and sampled rows in a step that has no drafts
    batch_tokens: int  # rows in a step
    mixed_batch_tokens: int  # rows in a step while any sequence is decoding
    adjustments: int = MAX_ADJUSTMENTS  # records in a step; enough for any one sequence
    samples: int = 0  # sampled rows in a step with drafts, if that is more than `sequences`
    stages: int = 1  # that the model is split into


class Outcome(NamedTuple):
    """What coordinators should hear of a step, in this order."""

    scorings: list[Scoring]
    proposals: list[int]  # of the tokens that have become known, each sequence's in order
    failures: list[tuple[Sequence, int, int]]  # removed, at this position, for this negative guess


class Scheduler:
    """Submit each batch at once. Absorb them in order, all but its `lag` before the next is made.

    The longest-running sequence is never preempted, and the cache must hold any one
    sequence at its `max_length`. So that sequence always advances, and none fails for lack of room.
    """

    def __init__(
        self, cache: KvCacheManager, limits: Limits, speculation: Speculation | None = None
    ) -> None:
        self.cache = cache
        self.running: list[Sequence] = []  # in order of admission
        self.waiting: deque[Sequence] = deque()
        self.held: deque[Sequence] = deque()  # those that `hold` keeps from running
        self.preemptions = 0
        self.queried_tokens = 0
        self.cached_tokens = 0
        self._limits = limits
        self._speculation = speculation
        # Any lower, and a crowd of decoding sequences would keep prompts out altogether.
        self._mixed_budget = min(
            max(limits.mixed_batch_tokens, limits.sequences), limits.batch_tokens
        )
        places = max(limits.samples, limits.sequences)
        self._turns = Turns(limits.stages, places) if limits.stages > 1 else None
        self._holding = False
        self._steps = 0
        self._passed_over = 0  # steps in a row that gave the oldest prompt no rows
        self._adjustment_room = 0  # in the step that is being scheduled

    def add(self, sequence: Sequence) -> None:
        queue = self.held if self._holding else self.waiting
        place = len(queue)
        while place and queue[place - 1].priority < sequence.priority:
            place -= 1
        queue.insert(place, sequence)

    def hold(self) -> None:
        """Preempt every sequence, and admit none but by `let_run`, until `resume`."""
        if not self._holding:
            self._holding = True
            for sequence in reversed(self.running):
                self._release(sequence)
            self.held.extend([*self.running, *self.waiting])
            self.running.clear()
            self.waiting.clear()

    def let_run(self, sequence: Sequence) -> None:
        self.held.remove(sequence)
        self.waiting.append(sequence)

    def resume(self) -> None:
        self._holding = False
        self.waiting.extend(self.held)
        self.held.clear()

    def commit(self, sequence: Sequence, length: int) -> None:
        """Make the first `length` tokens final, where `committed < length <= known`."""
        pages = (sequence.committed - sequence.redrawable) // PAGE_TOKENS
        sequence.committed, sequence.redrawable = length, sequence.masked
        if (length - sequence.masked) // PAGE_TOKENS > pages and sequence.covered:
            self.cache.publish(sequence)

    def rewind(self, sequence: Sequence, epoch: int, position: int, token: int) -> None:
        """Replace a guess, where `committed <= position < known`.

        Shared pages hold committed tokens only, so what is computed again never lies in one.
        """
        self._truncate(sequence, position + 1)
        sequence.tokens[position] = token
        sequence.epoch = epoch
        self.commit(sequence, position + 1)

    def redraw(self, sequence: Sequence, epoch: int) -> None:
        """Drop all the guesses of a `redrawable` sequence. Call `allow` next."""
        self._truncate(sequence, sequence.committed)
        sequence.epoch = epoch

    def retry(self, sequence: Sequence, position: int, mask: bytes, digest: int) -> None:
        """Drop the unsent guesses from `position` on, and draw there under a cached mask."""
        self._truncate(sequence, position)
        sequence.set_mask(mask, digest)

    def force(self, sequence: Sequence, tokens: Iterable[int]) -> None:
        """Append and commit tokens to a masked sequence that has no guess. Call `allow` next."""
        sequence.tokens.extend(tokens)
        sequence.known = len(sequence.tokens)
        self.commit(sequence, sequence.known)

    def allow(
        self, sequence: Sequence, mask: bytes, *, run_ahead: bool = False, keep: bool = False
    ) -> None:
        """Let a masked sequence propose the token after its committed ones.

        With `run_ahead` it goes on from there: under the same mask with `keep`, or else unmasked.
        """
        sequence.set_mask(mask)
        sequence.keeps_mask = keep
        sequence.open_length = sequence.max_length if run_ahead else sequence.committed + 1

    def remove(self, sequence: Sequence) -> None:
        sequence.void_through = self._steps
        sequence.redrawable = False  # so that the prefix cache gets its last committed token too
        if sequence.covered:
            self.running.remove(sequence)
            self.cache.publish(sequence)
            self.cache.release(sequence)
        else:
            (self.held if sequence in self.held else self.waiting).remove(sequence)
        if self._speculation:
            self._speculation.forget(sequence, 0)

    def schedule(self, submit: Callable[[Step], object] = lambda _: None) -> Batch | None:
        """The next step, or None if nothing can run until a command or a result arrives.

        `submit` gets the step before its prompts are hashed, so that the device need not wait.
        """
        self._adjustment_room = self._limits.adjustments
        decoding, behind = self._decoding()
        if turns := self._turns:
            queued = bool(self.waiting) and turns.had_prompts  # Else they may be waiting for room.
            reading = queued or any(map(Sequence.has_work, behind))
            count = len(self.running) - len(behind)
            decoding = turns.choose(self._steps + 1, decoding, count, reading)
        # A step lasts as long as its rows take, and every decoding sequence waits that long.
        alone = len(behind) == len(self.running)
        budget = (self._limits.batch_tokens if alone else self._mixed_budget) - len(decoding)
        samples = self._limits.sequences - len(decoding)

        chunks = {}
        prompts = self._prompts(behind)
        while budget and samples and (sequence := next(prompts, None)):
            end = min(sequence.reach(), sequence.computed + budget, sequence.covered)
            if len(sequence.unscored) >= samples:
                end = min(end, sequence.unscored.start + samples - 1)
            if end == len(sequence.tokens) and not self._reserve_adjustments(sequence):
                end -= 1
            if count := end - sequence.computed:
                budget -= count
                samples -= len(sequence.scored_by(end)) + (end == len(sequence.tokens))
                chunks[sequence] = count
        oldest = next(filter(Sequence.has_work, behind), None)
        self._passed_over = 0 if oldest is None or oldest in chunks else self._passed_over + 1
        if not (decoding or chunks):
            return None

        self._steps += 1
        first_guess, lag = turns.take(self._steps, decoding, chunks) if turns else (0, 1)
        batch = self._lay_out(decoding, chunks, budget, samples, first_guess)
        if lag > 1:  # To wait for its drafts would leave all stages but one idle.
            batch.lag, batch.awaited = lag, False
        submit(batch.step)
        for sequence in chunks:  # only now, lest a page be shared within the step that fills it
            self.cache.publish(sequence)
        return batch

    def absorb(self, batch: Batch, guesses: list[int], filled: Iterable[int] = ()) -> Outcome:
        """Apply a step's guesses to its sequences, but for those rewound or removed since.

        `filled` has the drafts that the back end filled in.
        """
        scorings, proposals, failures = [], [], []
        for scoring in batch.scorings:
            if batch.number <= scoring.sequence.void_through:
                continue
            if NO_TOKEN in (own := guesses[scoring.proposals]):
                self._fail(scoring.sequence, NO_TOKEN)
                position = scoring.position + own.index(NO_TOKEN)
                failures.append((scoring.sequence, position, NO_TOKEN))
            else:
                scorings.append(scoring)

        number, plain = batch.number, next(iter(batch.drafts), None)
        for index, sequence in enumerate(batch.sampled[:plain]):
            if number <= sequence.void_through:
                continue
            position, guess = sequence.known, guesses[index]
            if guess >= 0:
                sequence.tokens[position] = guess
                sequence.known = position + 1
                proposals.append(index)
                if guess in sequence.stop_ids:  # the step in flight may have fed it already
                    self._truncate(sequence, position + 1)
            elif index in batch.mask_digests:
                # The cause may be a wrong mask. From now on it uses only its coordinator's.
                self._truncate(sequence, position)
                sequence.grammar_key = 0
            elif position > sequence.committed:
                # The cause may be a guess that will be overruled. Try again on committed tokens.
                self._truncate(sequence, position)
                sequence.run_ahead = 0
            else:
                self._fail(sequence, guess)
                failures.append((sequence, position, guess))

        filled = iter(filled)
        for first, draft in batch.drafts.items():
            draft.tokens = draft.tokens or [*islice(filled, draft.length)]
            if number > draft.sequence.void_through:
                count = self._verify(draft, guesses[first : first + 1 + draft.length])
                proposals.extend(range(first, first + count))
        return Outcome(scorings, proposals, failures)

    def _lay_out(
        self,
        decoding: list[Sequence],
        chunks: dict[Sequence, int],
        rows: int,
        samples: int,
        first_guess: int,
    ) -> Batch:
        """Drafts get the `rows` and `samples` that are left, and never cause a preemption."""
        if not (speculation := self._speculation):
            return lay_out(self._steps, decoding, chunks, [], None, self.cache, first_guess)
        room = min(rows, samples + max(self._limits.samples - self._limits.sequences, 0))
        offer = speculation.offer(decoding) if decoding and room else NO_OFFER
        drafts = {}
        for draft in offer.drafts:
            sequence, wanted = draft.sequence, min(draft.length, room)
            if len(sequence.tokens) + wanted > sequence.covered:
                self.cache.extend(sequence, wanted)
            draft.length = min(wanted, sequence.covered - len(sequence.tokens))
            if draft.length:
                drafts[sequence] = draft
                room -= draft.length
        if drafts:
            decoding = [sequence for sequence in decoding if sequence not in drafts]
        drafting = speculation.drafting([*decoding, *chunks, *drafts], offer.drafts)
        batch = lay_out(
            self._steps, decoding, chunks, [*drafts.values()], drafting, self.cache, first_guess
        )
        batch.awaited = offer.awaited and bool(drafts)
        return batch

    def _verify(self, draft: Draft, guesses: list[int]) -> int:
        """Keep the guesses up to the first that differs from its draft. Returns how many."""
        assert self._speculation
        sequence, accepted = draft.sequence, 0
        while accepted < draft.length and guesses[accepted] == draft.tokens[accepted]:
            if guesses[accepted] in sequence.stop_ids:
                break
            accepted += 1
        sequence.verifying = False
        if guesses[accepted] < 0:
            # A draft that is not finite can spoil the rows before it, so start again with none.
            self._truncate(sequence, sequence.known)
            sequence.most_drafts = 0
            self.cache.forget(sequence)
            if sequence.covered:
                self.running.remove(sequence)
                self._release(sequence)
                self.waiting.appendleft(sequence)
            return 0
        sequence.tokens[-1:] = array("i", guesses[: accepted + 1])
        sequence.known = len(sequence.tokens)
        sequence.use_up_mask()
        if sequence.covered:
            sequence.computed += accepted
        draft.accepted = accepted
        self._speculation.review(draft, accepted)
        return accepted + 1

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        if self._speculation:
            self._speculation.forget(sequence, 0)

    def _fail(self, sequence: Sequence, guess: int) -> None:
        self.remove(sequence)
        if guess == NO_TOKEN:  # its pages may hold what is not finite
            self.cache.forget(sequence)

    def _decoding(self) -> tuple[list[Sequence], list[Sequence]]:
        """The sequences that decode in this step, and those more than one token behind."""
        decoding, behind = [], []
        for sequence in self.running:  # _extend may shorten the list, but only from its end
            length, computed = len(sequence.tokens), sequence.computed
            if length - computed > 1:
                wanted = min(length, computed + self._limits.batch_tokens)
                if wanted <= sequence.covered or self._extend(sequence):
                    behind.append(sequence)
            elif (
                sequence.is_ready()
                and (
                    length <= sequence.covered
                    or (self._extend(sequence) and length <= sequence.covered)
                )
                and (sequence.plain or self._reserve_adjustments(sequence))
            ):
                decoding.append(sequence)
        return decoding, behind

    def _prompts(self, behind: list[Sequence]) -> Iterator[Sequence]:
        """Yields the sequences that may have the step's other rows, admitting them as it goes."""
        ready = list(filter(Sequence.has_work, behind))
        if self._passed_over < _MOST_PASSED_OVER:
            ready.sort(key=lambda each: -each.priority)
        elif ready:
            yield ready.pop(0)
        for sequence in ready:
            while self.waiting and self.waiting[0].priority > sequence.priority:
                if not (admitted := self._admit()):
                    break
                yield admitted
            yield sequence
        yield from iter(self._admit, None)

    def _reserve_adjustments(self, sequence: Sequence) -> bool:
        """Bring its adjustments up to its last token. False if this step has no room for them."""
        if adjustments := sequence.adjustments:
            adjustments.extend(sequence.tokens, len(sequence.tokens) - 1)
            if adjustments.size > self._adjustment_room:
                return False
            self._adjustment_room -= adjustments.size
        return True

    def _extend(self, sequence: Sequence) -> bool:
        """Make room for its next tokens, preempting the newest sequences. False if it is one."""
        while not self.cache.extend(sequence):
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self) -> Sequence | None:
        """Start the first in the queue, if the cache has room for it."""
        if not self.waiting or len(self.running) == self._limits.sequences:
            return None
        # A preempted sequence that waits for its coordinator keeps its place, and holds up nobody.
        sequence = next(filter(Sequence.has_work, self.waiting), None)
        if sequence is None:
            return None
        # The cache holds no logits, so the token before any that is wanted must be computed.
        wanted = sequence.unscored.start if sequence.unscored else len(sequence.tokens)
        if not self.cache.admit(sequence, min(sequence.stable, wanted - 1), len(self.running)):
            return None
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.cached_tokens += sequence.cached
            self.queried_tokens += sequence.prompt_length
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _truncate(self, sequence: Sequence, length: int) -> None:
        """Keep `length` tokens, the last of them not yet computed, and void its steps in flight."""
        if sequence.adjustments:
            sequence.adjustments.retract(sequence.tokens, length - 1)
        if sequence.mask_digest:  # It was for the token after those that go.
            sequence.set_mask(b"")
        del sequence.tokens[length:]
        sequence.known = length
        sequence.computed = min(sequence.computed, length - 1)
        sequence.void_through = self._steps
        sequence.verifying = False
        if self._speculation:
            self._speculation.forget(sequence, length)
