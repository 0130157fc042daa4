"""When a sequence waits for its masks, and that it gets the same tokens whichever it does."""

import itertools
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from ggufleet.sampling import choose, make_sampling, propose
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.workers.cursor import Cursor, Terms, draw_rows
from ggufleet_coordinator.workers.masking import Masking

SIZE, LENGTH = 96, 60
WAIT, UNMASKED, MASKED = wire.AfterMask.values()
FIRST_MISS = {UNMASKED: 1, "misses": 1}


class Scripted:
    """A sequence whose masks and logits depend on the position alone."""

    def __init__(self, allowed, settings):
        self.allowed, self.start = allowed, wire.Start(**settings)
        self.reply, self.length, self.mask = [], 1, None
        self.ended = self.needs_logprobs = self.paused = False
        self.max_length = LENGTH

    def accept(self, token, *_):
        self.reply.append(token)
        self.length, self.mask, self.ended = self.length + 1, None, self.length + 1 == LENGTH

    def quick_mask(self):
        self.mask = np.packbits(self.allowed[self.length], bitorder="little").tobytes()
        return self.mask

    prepare_mask = quick_mask

    def allows(self, token):
        return self.allowed[self.length, token]

    def forced_tokens(self):
        forced = itertools.takewhile(lambda row: row.sum() == 1, self.allowed[self.length :])
        return [int(row.argmax()) for row in forced]


def run(logits, allowed, *, may_run_ahead=True, rewinds=False, **settings):
    """Plays the worker. Returns the reply, and counts of its misses and of each kind of Mask."""
    settings = {"top_p": 1} | settings
    sequence, counts = Scripted(allowed, settings), Counter()
    masking = Masking(sequence, may_run_ahead=may_run_ahead, drafts=True)
    sequence.prepare_mask()
    while not sequence.ended:
        commands, position = wire.AttachRequest(), sequence.length
        if masking.add_mask(1, 1, commands):
            (mask,) = commands.masks
            counts[mask.after] += 1
            assert sorted(mask.tokens) in ([], np.flatnonzero(allowed[position]).tolist())
        masking.add_draft(1, commands)
        counts.update(("draft", each.position, *each.tokens) for each in commands.grammar_drafts)
        masked = position == mask.position or mask.after == MASKED
        assert masked or mask.after == UNMASKED
        sampling = make_sampling(position=position, mask=masked, **settings)
        words = np.packbits(allowed[mask.position], bitorder="little").view(np.uint32)
        records = propose(logits[position][None], sampling, masks=words[None])
        token = int(choose(records, sampling)[0][0])
        if masking.holds(records[0], float(records["total"][0]), token):
            sequence.accept(token)
            if rewinds:
                masking.skip()
        else:
            counts["misses"] += 1
        masking.advance(0)
    return sequence.reply, counts


def random_logits(random, spread=3):
    return random.normal(0, spread, (LENGTH, SIZE)).astype(np.float32)


def test_every_way_to_run_gives_the_tokens_of_waiting():
    random, counts = np.random.default_rng(0), Counter()
    for top_k, top_p, min_p, stretch in itertools.product([0, 4], [0.7, 1], [0, 0.25], [1, 10]):
        shares = random.choice([0, 0.1, 0.7, 0.95], (LENGTH // stretch, 1))
        allowed = (random.random((len(shares), SIZE)) < shares).repeat(stretch, axis=0)
        allowed[:, 77] = True
        logits, settings = random_logits(random), {"top_k": top_k, "top_p": top_p, "min_p": min_p}
        reply, own = run(logits, allowed, temperature=1, **settings)
        assert reply == run(logits, allowed, temperature=1, may_run_ahead=False, **settings)[0]
        counts += own
    assert min(counts[kind] for kind in (WAIT, UNMASKED, MASKED, "misses")) > 5


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.7}])
def test_an_allowed_guess_is_drawn_again_if_the_mask_may_move_a_cut(cut):
    random = np.random.default_rng(1)
    for _ in range(4):
        logits = random_logits(random, spread=4)
        allowed = random.random(logits.shape) < 0.5
        allowed[np.arange(LENGTH), logits.argmax(axis=1)] = True
        waited = run(logits, allowed, temperature=1, may_run_ahead=False, **cut)[0]
        assert run(logits, allowed, temperature=1, **cut)[0] == waited


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_follows_the_format_never_waits(temperature):
    random = np.random.default_rng(0)
    logits = random_logits(random, spread=100)
    allowed = logits >= np.sort(logits)[:, -3:-2]
    assert run(logits, allowed, temperature=temperature)[1] == {UNMASKED: 1}


def test_a_sequence_that_runs_ahead_gets_each_long_forced_text_once_as_a_draft():
    logits = random_logits(np.random.default_rng(0), spread=100)
    allowed, top = logits >= np.sort(logits)[:, -3:-2], logits.argmax(axis=1)
    for position in [*range(10, 13), *range(20, 30)]:
        allowed[position] = np.arange(SIZE) == top[position]
    assert run(logits, allowed)[1] == {UNMASKED: 1, ("draft", 20, *top[20:30]): 1}


def test_a_model_that_ignores_the_format_waits_from_its_first_miss_on():
    random = np.random.default_rng(0)
    logits = random_logits(random)
    assert run(logits, logits <= np.sort(logits)[:, 2:3])[1] == FIRST_MISS | {WAIT: LENGTH - 2}


def test_a_rewind_after_a_token_that_held_is_no_miss():
    logits = random_logits(np.random.default_rng(0), spread=100)
    allowed = logits >= np.sort(logits)[:, -3:-2]
    allowed[30:] = logits[30:] <= np.sort(logits[30:])[:, 2:3]
    assert run(logits, allowed, rewinds=True) == run(logits, allowed)


@pytest.mark.parametrize(
    ("in_flight", "strays", "waits"), [(2, 2, True), (7, 2, False), (30, 9, True)]
)
def test_more_misses_are_risked_where_a_wait_takes_many_steps(in_flight, strays, waits):
    """The model strays at position 10, which shows what a miss wastes, and from 30 on."""
    logits = random_logits(np.random.default_rng(0), spread=100)
    allowed = logits >= np.sort(logits)[:, -3:-2]
    for position in (10, *range(30, 30 + strays)):
        allowed[position] = logits[position] <= np.sort(logits[position])[2]
    sequence = Scripted(allowed, {"top_p": 1, "masked": True})
    cursor, plans, epoch = Cursor(sequence, Terms(1, 8, True, False), Mock()), set(), 0
    while not sequence.ended:
        commands, position = wire.AttachRequest(), sequence.length
        cursor.settle(commands)
        for mask in commands.masks:
            plans.add(mask.after)
            epoch = mask.epoch or epoch
        words = np.packbits(allowed[position], bitorder="little").view(np.uint32)
        sampling = make_sampling(mask=len(commands.masks))
        record = propose(logits[position][None], sampling, masks=words[None])
        count = 1 if allowed[position, record["guess"][0]] else 1 + in_flight
        positions, zeros = [*range(position, position + count)], [0] * count
        records = record.repeat(count)
        rows = draw_rows([cursor] * count, [epoch] * count, positions, records, zeros, zeros, {})
        cursor.take(range(count), rows)
    assert (WAIT in plans) == waits
    assert sequence.reply == np.where(allowed, logits, -np.inf).argmax(axis=1)[1:].tolist()


@pytest.mark.parametrize("stale", [False, True])
def test_a_token_drawn_under_a_cached_mask_holds_only_if_that_is_the_true_one(stale):
    allowed = np.tile(np.arange(SIZE) < 3, (LENGTH, 1))
    allowed[2, 3] = stale
    sequence, commands = Scripted(allowed, {"top_p": 1}), wire.AttachRequest()
    masking = Masking(sequence, may_run_ahead=True)
    sequence.prepare_mask()
    masking.add_mask(1, 1, commands)
    sequence.accept(0)
    [proposal] = propose(np.zeros((1, SIZE), np.float32), make_sampling())
    assert masking.holds(proposal, 0, 0, commands.masks[0].digest) != stale


def test_a_few_tokens_that_remain_of_the_last_mask_are_expected_again():
    allowed = np.tile(np.arange(SIZE) < 3, (LENGTH, 1))
    allowed[1, 3] = True
    logits = np.tile(np.arange(SIZE, dtype=np.float32), (LENGTH, 1))
    assert run(logits, allowed)[1] == FIRST_MISS | {MASKED: 1}


def test_a_mask_that_stays_the_same_is_kept_where_top_p_allows_no_proof():
    allowed = np.tile(np.arange(SIZE) > 0, (LENGTH, 1))
    logits = random_logits(np.random.default_rng(0), spread=0.1)
    assert run(logits, allowed, temperature=1, top_p=0.9)[1] == FIRST_MISS | {MASKED: 1}
