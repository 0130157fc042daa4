"""Random starts, commits, rewinds, masks and releases, with too little memory for them all."""

import random
from collections import Counter, deque

import pytest

from ggufleet.cache_layout import CacheLayout, PageGroup
from ggufleet.step import PAGE_TOKENS
from ggufleet_worker.scheduler import turns
from tests.worker.scheduler.toy import (
    EMPTY_MASK,
    POISON,
    VOCABULARY,
    Toy,
    adjusted_by,
    draw,
    entries_of,
    entry,
)

CONTEXT = 96
MODELS = {  # (groups of attention layers, whether there are recurrent ones)
    "full": ((PageGroup(None),), False),
    "windowed": ((PageGroup(20),), False),
    "mostly windowed": ((PageGroup(None, 2), PageGroup(18)), False),
    "hybrid": ((PageGroup(None),), True),
    "all kinds": ((PageGroup(None), PageGroup(33, 2)), True),
}


class Reply:
    """A coordinator's view of one sequence. It hears each proposal at once and answers later."""

    def __init__(self, toy, tokens, **options):
        self.sequence = toy.add(tokens, **options)
        self.run_ahead, self.masked = options["run_ahead"], options["masked"]
        self.tokens, self.entries, self.committed = tokens, entries_of(tokens), len(tokens)
        self.bias, self.penalty = options["bias"], options["penalty"]
        self.reply_start = len(tokens) - options["reply_length"]
        self.unscored = deque(options["unscored"])
        self.masks = {}  # by position
        self.later_mask = None  # of the positions after the last of those, if it runs ahead
        self.cached_masks = {}  # by position, for the proposals that are about to be heard
        self.retry = None  # the position and the digest of the worker's last one

    def hear_score(self, position, token, last_entry):
        assert position == self.unscored.popleft()
        assert (token, last_entry) == (self.tokens[position], self.entries[position - 1])

    def hear(self, position, guess):
        sequence, fed = self.sequence, self.tokens[self.committed :]
        assert position == len(self.tokens) < sequence.max_length
        assert len(fed) <= self.run_ahead
        assert sequence.stop_ids.isdisjoint(fed)
        assert not self.unscored
        prompt, reply = self.tokens[: self.reply_start], self.tokens[self.reply_start :]
        adjusted = adjusted_by(prompt, reply, self.bias, self.penalty)
        mask = self.masks.get(position, self.later_mask) if self.masked else b""
        mask = self.cached_masks.pop(position, mask)
        assert guess == draw(self.entries[-1], sequence.id, position, adjusted, mask) >= 0
        self._append(guess)

    def overrule(self, position, token):
        del self.tokens[position:], self.entries[position:]
        self._append(token)
        self.committed = position + 1

    def _append(self, token):
        self.tokens.append(token)
        self.entries.append(entry(self.entries, token))


class World:
    def __init__(self, seed, groups, recurrent, **options):
        self.rng = rng = random.Random(seed)
        self.retry_rng = random.Random(seed)
        sequences = rng.randint(1, 8)
        batch_tokens = rng.choice([sequences, 20, 200])
        least = CacheLayout(0, groups).blocks_for(CONTEXT, batch_tokens)
        self.toy = Toy(
            blocks=rng.randint(least, 3 * least),
            groups=groups,
            state_slots=rng.randint(2, 10) * recurrent,
            sequences=sequences,
            batch_tokens=batch_tokens,
            mixed=rng.choice([1, 12, 200]),
            prefix_cache=seed % 8 > 0,
            adjustments=rng.choice([VOCABULARY + 1, 1000]),
            **options,
        )
        self.scheduler = self.toy.scheduler
        self.toy.screen = self.screen
        self.eagerness = rng.choice([0.1, 0.4, 1])
        self.replies = {}
        self.history = deque([[1] * CONTEXT], maxlen=4)  # what prompts are cut from
        self.events = Counter()

    def start(self, key):
        rng = self.rng
        tokens = rng.choice(self.history)[: rng.choice([1, 15, 16, 17, 32, 48, 80])]
        tokens += rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 1, 10]))
        if rng.random() < 0.05:
            tokens[rng.randrange(len(tokens))] = POISON
        reply_length = rng.choice([0, 0, rng.randrange(len(tokens))])
        end = len(tokens) - reply_length
        unscored = range(rng.choice([1, rng.randint(1, end), end, end, end]), end)
        lengths = [CONTEXT, rng.randint(len(tokens) + 1, CONTEXT)]
        reply = Reply(
            self.toy,
            tokens,
            max_length=rng.choice([*lengths, len(tokens)] if unscored else lengths),
            reply_length=reply_length,
            unscored=unscored,
            masked=rng.random() < 0.3,
            penalty=rng.choice([None, None, "repetition", "frequency"]),
            bias={t: t - 9.5 for t in rng.sample(range(VOCABULARY), rng.choice([0, 0, 8]))},
            key=key,
            priority=rng.choice([0, 0, 1, -1]),
            branch_points=tuple(rng.choices(range(len(tokens) + 1), k=rng.choice([0, 1, 4]))),
            stop_ids=rng.sample(range(VOCABULARY), rng.choice([0, 1, 10])),
            run_ahead=rng.choice([0, 1, 3, 40]),
        )
        self.replies[reply.sequence] = reply

    def answer(self, reply):
        rng, sequence = self.rng, reply.sequence
        if reply.committed < len(reply.tokens):
            position = rng.randrange(reply.committed, len(reply.tokens))
            if reply.masked and position not in reply.masks and rng.random() < 0.3:
                if position > reply.committed:
                    self.scheduler.commit(sequence, position)
                del reply.tokens[position:], reply.entries[position:]
                reply.committed, reply.later_mask = position, None
                self.scheduler.redraw(sequence, sequence.epoch + 1)
                self.events["redraws"] += 1
            elif rng.random() < 0.15:
                token = POISON if rng.random() < 0.02 else rng.randrange(VOCABULARY)
                reply.overrule(position, token)
                self.scheduler.rewind(sequence, sequence.epoch + 1, position, token)
                self.events["rewinds"] += 1
            else:
                reply.committed = position + 1
                self.scheduler.commit(sequence, reply.committed)
        length = len(reply.tokens)
        waits = reply.masked and reply.later_mask is None and length == reply.committed
        if waits and length < sequence.max_length and length not in reply.masks:
            (mask,) = rng.choices([rng.randbytes(8), b"", EMPTY_MASK], [80, 20, 1])
            count = rng.choice([1, 2, 5, 20])  # the last outgrows a page and the ring of state
            if sequence.redrawable and length + count < sequence.max_length and rng.random() < 0.2:
                forced = rng.choices(range(VOCABULARY), k=count)
                for token in forced:
                    reply.overrule(len(reply.tokens), token)
                self.scheduler.force(sequence, forced)
                length = reply.committed
                self.events["forced"] += 1
            run_ahead, keep = rng.choice([(False, False), (True, False), (True, True)])
            reply.masks[length] = mask
            reply.later_mask = (mask if keep else b"") if run_ahead else None
            self.scheduler.allow(sequence, mask, run_ahead=run_ahead, keep=keep)
            self.events["masks"] += 1
        finished = reply.committed == sequence.max_length and not reply.unscored
        if finished or rng.random() < 0.003:
            self.events["finished"] += finished
            self.scheduler.remove(sequence)
            del self.replies[sequence]
            if POISON not in reply.tokens:
                self.history.append(reply.tokens)

    def screen(self, batch, rows):
        """Retries some unmasked guesses under a cached mask, whose digest is its words plus 1."""
        rng, kept, retried = self.retry_rng, [], set()
        for row in rows:
            sequence, position = batch.sampled[row], batch.positions[row]
            reply = self.replies[sequence]
            unmasked = reply.later_mask == b"" and position not in reply.masks
            if sequence in retried:
                continue
            if digest := batch.mask_digests.get(row):
                assert (position, digest) == reply.retry
                reply.cached_masks[position] = (digest - 1).to_bytes(8)
            elif unmasked and not sequence.keeps_mask and rng.random() < 0.2:
                mask = rng.choice([rng.randbytes(8)] * 4 + [EMPTY_MASK])
                reply.retry = position, int.from_bytes(mask) + 1
                self.scheduler.retry(sequence, position, mask, reply.retry[1])
                self.events["retries"] += 1
                retried.add(sequence)
                continue
            kept.append(row)
        return kept

    def tick(self):
        could_run = any(sequence.has_work() for sequence in self.replies)
        waited = list(self.scheduler.waiting)
        running = list(self.scheduler.running)
        blocked = any(not sequence.has_work() for sequence in running)
        blocked = blocked or bool(self.toy.batch and self.toy.batch.awaited)
        blocked |= self.toy.limits.stages > 1 and bool(self.toy.unread)  # It is not their turn.
        retries = self.events["retries"]
        rows, failed = self.toy.tick()
        blocked |= self.events["retries"] > retries  # That hides what it was waiting for.
        # The cache may have held all that a newcomer can read before its first mask.
        blocked |= any(each.masked and each.covered and not each.has_work() for each in waited)
        # A window or a ring of state lets a sequence run only so far beyond its commits.
        blocked |= any(
            each.committed < each.known and 0 < each.covered <= each.computed
            for each in running + waited
        )
        assert self.toy.batch or blocked or not could_run, "it idles with nothing to wait for"
        for sequence, *score in self.toy.scores:
            self.replies[sequence].hear_score(*score)
            self.events["scores"] += 1
        self.toy.scores.clear()
        for sequence, position, guess in rows:
            self.replies[sequence].hear(position, guess)
        for sequence in failed:
            reply = self.replies.pop(sequence)
            assert POISON in reply.tokens[: reply.committed] or EMPTY_MASK in reply.masks.values()
            self.events["failures"] += 1
        self.check_pages()

    def check_pages(self):
        scheduler, cache = self.scheduler, self.toy.cache
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(self.replies))
        users = Counter()
        for group in cache.paged:
            assert group.tables.keys() == set(scheduler.running)
            for sequence, table in group.tables.items():
                users.update({page // group.shape.pages for page in table.pages})
                most = group.shape.blocks_for(CONTEXT, self.toy.limits.batch_tokens)
                assert len(table.pages) <= most * group.shape.pages
                assert len(sequence.keys) * PAGE_TOKENS <= self.replies[sequence].committed
        assert cache.pool.free == cache.pool.size - len(users)

    def run(self, starts):
        for _ in range(20_000):
            if starts and len(self.replies) < 10 and self.rng.random() < 0.3:
                starts -= 1
                self.start(key=starts)
            self.tick()
            for reply in list(self.replies.values()):
                if self.rng.random() < self.eagerness:
                    self.answer(reply)
            if not (starts or self.replies):
                self.toy.settle()
                return self.events + Counter(
                    preemptions=self.scheduler.preemptions, hits=self.scheduler.cached_tokens
                )
        pytest.fail("the sequences never finish")


@pytest.mark.parametrize("model", MODELS)
def test_every_proposal_is_right_and_all_memory_comes_back(model):
    events = Counter()
    for seed in range(30 if model == "full" else 12):
        world = World(seed, *MODELS[model])
        events += world.run(starts=25)
        cache = world.toy.cache
        assert cache.pool.free == cache.pool.size
        assert not cache.recurrent or cache.recurrent.pool.free == cache.recurrent.pool.size
    kinds = {"finished", "failures", "rewinds", "preemptions", "hits", "masks", "scores"}
    assert events.keys() == kinds | {"redraws", "forced", "retries"}


@pytest.mark.parametrize("stages", [2, 4])
def test_they_are_as_right_with_a_step_in_each_stage_of_a_split_model(stages, monkeypatch):
    monkeypatch.setattr(turns, "_LEAST_COHORT", 2)
    for seed, model in enumerate([*MODELS.values()] * 2):
        world = World(seed + stages, *model, stages=stages)
        assert world.run(starts=25)["finished"]
        assert world.toy.cache.pool.free == world.toy.cache.pool.size
