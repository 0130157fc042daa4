"""A model whose guesses depend on what its pages really hold, and a scheduler run over it."""

from array import array
from collections import Counter, deque
from itertools import islice

import numpy as np

from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import NO_TOKEN, NONE_LEFT, make_sampling
from ggufleet.step import MAX_ADJUSTMENTS, MAX_DRAFTS
from ggufleet_worker.kv_cache.manager import KvCacheManager
from ggufleet_worker.scheduler.adjustments import Adjustments
from ggufleet_worker.scheduler.scheduler import Limits, Scheduler
from ggufleet_worker.scheduler.sequence import Sequence
from tests.worker.scheduler.toy_memory import NOT_FINITE, POISON, ToyMemory, entry

VOCABULARY = POISON  # which is never guessed
EMPTY_MASK = bytes(8)


def draw(last_entry, key, position, adjusted=frozenset(), mask=b""):
    """`adjusted` holds a (token, bias, count, seen) for each token that is adjusted."""
    if last_entry == NOT_FINITE:
        return NO_TOKEN
    if mask == EMPTY_MASK:
        return NONE_LEFT
    return hash((last_entry, key, position, adjusted, int.from_bytes(mask))) % VOCABULARY


def adjusted_by(prompt, reply, bias, penalty):
    """What `draw` should get, worked out from nothing but the tokens."""
    counts = Counter(reply if penalty else [])
    seen = {*counts, *(prompt if penalty == "repetition" else [])}
    return frozenset((t, bias.get(t, 0), counts[t], t in seen) for t in seen | bias.keys())


def entries_of(tokens):
    entries = []
    for token in tokens:
        entries.append(entry(entries, token))
    return entries


def continuation(tokens, count, key=0):
    """The next guesses, computed with no pages."""
    entries, guesses = entries_of(tokens), []
    for _ in range(count):
        guesses.append(draw(entries[-1], key, len(entries)))
        entries.append(entry(entries, guesses[-1]))
    return guesses


def make_sequence(
    tokens,
    max_length,
    *,
    key=0,
    stop_ids=(),
    run_ahead=1000,
    bias=None,
    penalty=None,
    reply_length=0,
    **fields,
):
    """`penalty` is None, "repetition" or "frequency"."""
    sampling = make_sampling(key=key, **{f"{penalty}_penalty": 2} if penalty else {}).tobytes()
    if bias or penalty:
        prompt = np.array(tokens[: len(tokens) - reply_length], np.int32)
        fields["adjustments"] = Adjustments(
            bias or {}, prompt, repetition=penalty == "repetition", reply=bool(penalty)
        )
    return Sequence(
        stream=0,
        id=key,
        tokens=array("i", tokens),
        max_length=max_length,
        stop_ids=frozenset(stop_ids),
        run_ahead=run_ahead,
        sampling=sampling,
        **fields,
    )


class Toy:
    """Keeps steps in flight, as the engine does, and holds each to the contract of Step."""

    def __init__(
        self,
        blocks=64,
        groups=CacheLayout.groups,
        state_slots=0,
        sequences=8,
        batch_tokens=64,
        mixed=64,
        prefix_cache=True,
        adjustments=MAX_ADJUSTMENTS,
        speculator=None,
        drafter=None,
        stages=1,
    ):
        """`drafter` stands for the back end's: it fills in rows, and returns the drafts."""
        samples = max(sequences, 1 + MAX_DRAFTS) if speculator else sequences
        self.limits = Limits(sequences, batch_tokens, mixed, adjustments, samples, stages)
        self.drafter = drafter
        layout = CacheLayout(blocks, groups, state_slots)
        self.cache = KvCacheManager(layout, batch_tokens, prefix_cache)
        self.scheduler = Scheduler(self.cache, self.limits, speculator)
        self.memory = ToyMemory(layout)
        self.screen = lambda batch, rows: rows  # as MaskCache.screen
        self.batch = None
        self.counts = []  # of every step so far
        self.scores = []  # (sequence, position, token, the entry that it was scored by)
        self.unread = deque()  # (batch, guesses, entries, filled)
        self._guesses = {}  # by their place

    def add(self, *args, **options):
        sequence = make_sequence(*args, **options)
        self.scheduler.add(sequence)
        return sequence

    def tick(self):
        """Start a step and read those due. Returns (sequence, position, guess) rows, failures."""
        awaited = self.unread and self.unread[-1][0].awaited
        self.batch = None if awaited else self.scheduler.schedule()
        left = 0 if awaited else max(len(self.unread) - 1, 0)
        if self.batch:
            self.unread.append((self.batch, *self._compute(self.batch.step)))
            left = self.batch.lag
        assert len(self.unread) <= self.limits.stages + 1
        rows, failed = [], []
        while len(self.unread) > left:
            more_rows, more_failed = self._read(*self.unread.popleft())
            rows, failed = rows + more_rows, failed + more_failed
        return rows, failed

    def _read(self, previous, guesses, entries, filled):
        scorings, rows, failures = self.scheduler.absorb(previous, guesses, filled)
        rows = self.screen(previous, rows)
        for sequence, first, own in scorings:
            for position, row in enumerate(range(own.start, own.stop), first):
                self.scores.append((sequence, position, guesses[row], entries[row]))
        failed = [sequence for sequence, _, _ in failures]
        positions = previous.step.sampling["position"].tolist()
        last = {previous.sampled[row]: positions[row] for row in rows}
        assert all(sequence.known - 1 == position for sequence, position in last.items())
        return [(previous.sampled[row], positions[row], guesses[row]) for row in rows], failed

    def settle(self):
        """Tick until nothing can run."""
        rows, failed = self.tick()
        idle = False
        while self.unread or not idle:  # reading the last step may have made work
            idle = not self.unread
            more_rows, more_failed = self.tick()
            rows, failed = rows + more_rows, failed + more_failed
        return rows, failed

    def _compute(self, step):
        counts = step.counts.tolist()
        self.counts.append(counts)
        assert min(counts) >= 1
        assert len(counts) <= self.limits.sequences
        assert len(step.sampled_rows) <= self.limits.samples
        assert len(step.adjustments) <= self.limits.adjustments
        assert sum(counts) == len(step.tokens) <= self.limits.batch_tokens
        inputs = [t if t >= 0 else max(self._guesses[~t], 0) for t in step.tokens.tolist()]
        filled = self.drafter(step, inputs) if self.drafter else []
        remaining = iter(inputs)
        rows = self.memory.compute(step, [list(islice(remaining, count)) for count in counts])
        sampled = zip(step.sampled_rows, step.sampling, strict=True)
        guesses = [_select(step, settings, rows[r], inputs[: r + 1]) for r, settings in sampled]
        self._guesses |= dict(enumerate(guesses, step.first_guess))
        return guesses, [rows[r] for r in step.sampled_rows], filled


def _select(step, settings, last_entry, inputs):
    if settings["forced"]:
        return NO_TOKEN if last_entry == NOT_FINITE else int(settings["forced"]) - 1
    records = step.adjustments[settings["adjustment_offset"] :][: settings["adjustment_count"]]
    by_token = {token: (bias, count, seen != 0) for token, bias, count, seen in records.tolist()}
    assert len(by_token) == settings["adjustment_count"]
    if settings["repetition_penalty"] or settings["frequency_penalty"]:
        uncounted = int(settings["input_in_reply"])
        # Only the repetition penalty looks at the prompt.
        if uncounted or settings["repetition_penalty"]:
            for token in inputs[-max(uncounted, 1) :]:
                bias, count, _ = by_token.get(token, (0, 0, False))
                by_token[token] = bias, count + (uncounted > 0), True
    adjusted = frozenset((token, *rest) for token, rest in by_token.items())
    mask = step.masks[settings["mask"] - 1].tobytes() if settings["mask"] else b""
    return draw(last_entry, *settings[["key", "position"]].item(), adjusted, mask)
