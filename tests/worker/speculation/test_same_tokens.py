"""The scheduler's random world again, with drafters that are right, wrong and mixed.

That world checks each proposal against a draw that is worked out from the tokens alone.
"""

import os
import random
from collections import Counter

import pytest

from ggufleet.step import MAX_DRAFTS, PAGE_TOKENS
from ggufleet_worker.scheduler import turns
from ggufleet_worker.scheduler.drafts import Draft, Offer
from ggufleet_worker.speculation.drafter import DraftSource
from ggufleet_worker.speculation.lookup import Lookup
from ggufleet_worker.speculation.models import DraftModelDrafts, MtpDrafts
from ggufleet_worker.speculation.speculator import Speculator
from tests.worker.scheduler.test_properties import MODELS, World
from tests.worker.scheduler.toy import POISON, VOCABULARY, adjusted_by, draw, entry

ROUNDS = 20 if os.environ.get("GGUFLEET_SLOW_TESTS") else 1


def foresee(reply, count):
    """The tokens that the model will draw after those that `reply` has heard."""
    tokens, entries = reply.tokens.copy(), reply.entries.copy()
    for position in range(len(tokens), len(tokens) + count):
        start = reply.reply_start
        adjusted = adjusted_by(tokens[:start], tokens[start:], reply.bias, reply.penalty)
        mask = reply.masks.get(position, reply.later_mask) or b""
        tokens.append(max(draw(entries[-1], reply.sequence.id, position, adjusted, mask), 0))
        entries.append(entry(entries, tokens[-1]))
    return tokens[len(reply.tokens) :]


class Oracle(DraftSource):
    name = "oracle"

    def __init__(self, seed, accuracy):
        self.rng, self.accuracy, self.world = random.Random(seed), accuracy, None

    def tokens(self, sequence, count):
        behind = len(sequence.tokens) - sequence.known
        right = foresee(self.world.replies[sequence], behind + count)[behind:]
        return [t if self.rng.random() < self.accuracy else self.spoil(t) for t in right]

    def spoil(self, token):
        return POISON if self.rng.random() < 0.02 else (token + 1) % VOCABULARY

    def offer(self, decoding, prices):
        for sequence in decoding:
            if length := self.rng.randint(0, sequence.draft_room()):
                yield Draft(sequence, self.name, length, 1, self.tokens(sequence, length))

    def review(self, draft, accepted):
        assert accepted <= draft.length

    def forget(self, sequence, length):
        pass


class Fickle(Speculator):
    """Awaits its drafts or not, by the toss of a coin."""

    def offer(self, decoding):
        return Offer(super().offer(decoding).drafts, self.rng.random() < 0.5)


def run_world(seed, model, oracle, make_sources, **options):
    speculator = Fickle([])
    oracle.world = world = World(seed, *MODELS[model], speculator=speculator, **options)
    speculator.__init__(make_sources(world.toy.limits))
    speculator.rng = oracle.rng
    events = world.run(starts=8)
    assert world.toy.cache.pool.free == world.toy.cache.pool.size
    for counts in speculator.counts.values():
        events.update(drafted=counts.draft_tokens, accepted=counts.accepted_tokens)
    return events


@pytest.mark.parametrize(("accuracy", "least", "most"), [(1, 0.6, 1), (0, 0, 0), (0.7, 0.2, 0.6)])
def test_drafts_change_no_proposal(accuracy, least, most):
    events = Counter()
    for seed, model in enumerate([*MODELS] * ROUNDS, int(7 * accuracy)):
        oracle = Oracle(seed, accuracy)
        events += run_world(seed, model, oracle, lambda _, oracle=oracle: [oracle])
    assert events["drafted"] > 100
    assert least <= events["accepted"] / events["drafted"] <= most
    assert events.keys() >= {"finished", "rewinds", "preemptions", "hits", "redraws", "forced"}
    assert events["retries"]


def test_nor_do_they_while_sequences_take_turns_at_a_split_model(monkeypatch):
    monkeypatch.setattr(turns, "_LEAST_COHORT", 2)
    events = Counter()
    for seed, model in enumerate([*MODELS] * ROUNDS):
        oracle = Oracle(seed, 0.7)
        events += run_world(seed, model, oracle, lambda _, o=oracle: [o], stages=2 + seed % 2)
    assert events["accepted"] > 20


def test_lookup_changes_no_proposal():
    worlds = (run_world(s, "full", Oracle(s, 0), lambda _: [Lookup()]) for s in range(2 * ROUNDS))
    assert sum(worlds, Counter())["drafted"] > 20


class ToyDrafter:
    """A back end's drafter, which holds each step to the contract of Drafting."""

    def __init__(self, oracle, follows):
        self.oracle, self.follows = oracle, follows
        self.read = {}  # tokens, by page and place

    def __call__(self, step, inputs):
        toy, drafting, filled = self.oracle.world.toy, step.drafting, []
        if self.follows:
            assert len(set(drafting.lanes)) == len(step.counts)
            assert drafting.lanes.max() < toy.limits.sequences
        elif drafting is None:
            return filled
        else:
            assert len(drafting.backlog) + sum(drafting.counts > 0) <= toy.limits.batch_tokens
            backlog = iter(drafting.backlog.tolist())
            for run, start in enumerate(drafting.backlog_starts):
                for position in range(start, start + drafting.backlog_counts[run]):
                    self.read[self.place(step, run, position)] = next(backlog)
        drafts = iter(draft for draft in toy.batch.drafts.values() if not draft.tokens)
        for run in drafting.counts.nonzero()[0]:
            count, end, start = drafting.counts[run], step.counts[: run + 1].sum(), step.starts[run]
            assert step.counts[run] - 1 == count <= MAX_DRAFTS
            sequence = next(drafts).sequence
            inputs[end - count : end] = self.drafts(sequence, count)
            filled += inputs[end - count : end]
            if not self.follows:
                past = [self.read[self.place(step, run, position)] for position in range(start)]
                assert past == sequence.tokens[:start].tolist()
                for position, token in enumerate(inputs[end - count - 1 : end - 1], start):
                    self.read[self.place(step, run, position)] = token
        return filled

    def drafts(self, sequence, count):
        placeholder = sequence.tokens.pop()  # of this step's first proposal
        tokens = self.oracle.tokens(sequence, count)
        sequence.tokens.append(placeholder)
        return tokens

    @staticmethod
    def place(step, run, position):
        page, within = divmod(position, PAGE_TOKENS)
        return step.pages[step.page_offsets[run] + page], within


@pytest.mark.parametrize("follows", [True, False], ids=["mtp", "draft model"])
def test_a_back_ends_drafter_gets_all_that_it_needs(follows, tiny_cost):
    def sources(limits):
        if follows:
            return [MtpDrafts(tiny_cost, limits.sequences)]
        return [DraftModelDrafts(tiny_cost, limits.batch_tokens)]

    events = Counter()
    for seed, model in enumerate(["full", "all kinds"] * ROUNDS):
        oracle = Oracle(seed, 0.8)
        events += run_world(seed, model, oracle, sources, drafter=ToyDrafter(oracle, follows))
    assert events["drafted"] > events["accepted"] > 50
    assert events.keys() >= {"preemptions", "rewinds"}
