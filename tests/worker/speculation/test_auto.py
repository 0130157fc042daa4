"""What lookup drafts, and how `auto` goes by acceptance and load."""

from array import array

import numpy as np
import pytest

from ggufleet.step import MAX_DRAFTS
from ggufleet_worker.speculation.costs import FREE
from ggufleet_worker.speculation.lookup import Lookup
from ggufleet_worker.speculation.models import MtpDrafts
from ggufleet_worker.speculation.speculator import Speculator
from tests.worker.scheduler.toy import make_sequence

TEXT = list(range(1000, 1200))


class Cost:
    """A step of `fixed` seconds and so many for each row, on a device like an H100."""

    def __init__(self, tiny_cost, fixed, row):
        self.device, self.fixed, self.row_seconds = tiny_cost.device, fixed, row

    def seconds(self, rows):
        return self.fixed + rows * self.row_seconds


@pytest.fixture
def cost(tiny_cost):
    return Cost(tiny_cost, 2e-3, 36e-6)


def decoding(tokens, id=0):
    sequence = make_sequence(tokens, 10**6, key=id, run_ahead=32)
    sequence.covered = 10**6
    return sequence


def append(sequence, tokens):
    sequence.tokens += array("i", tokens)
    sequence.known = sequence.committed = len(sequence.tokens)


def drafted(lookup, sequence):
    return [token for draft in lookup.offer([sequence], FREE) for token in draft.tokens]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 1, 2], [3, 1, 2, 3, 1, 2, 3]),
        ([9, 1, 2, 3, 8, 1, 2, 4, 9, 1, 2], [3, 8, 1, 2, 4, 9, 1]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 7, 8, 9, 1, 2], [4, 5, 6, 7, 8, 9, 1]),
        ([256, 512, 0, 7, 1, 2], []),  # Its bytes hold those of 1 and 2, but across tokens.
    ],
)
def test_lookup_continues_the_longest_and_then_the_latest_match(tokens, draft):
    assert drafted(Lookup(), decoding(tokens)) == draft


def test_lookup_resumes_one_token_after_an_edit():
    lookup, sequence = Lookup(), decoding([*TEXT, *TEXT[:2]])
    for tokens in (TEXT[2:50], [7], TEXT[51:52]):
        drafted(lookup, sequence)
        append(sequence, tokens)
    assert drafted(lookup, sequence) == TEXT[52:59]


def lookup_rows(cost, streams, tokens):
    speculator = Speculator([Lookup()], cost)
    sequences = [decoding(tokens, id) for id in range(streams)]
    offers = [speculator.offer(sequences) for _ in range(20)]
    return max((draft.length for offer in offers for draft in offer.drafts), default=0)


def test_drafts_are_shorter_for_a_weaker_match_and_a_higher_load(cost):
    sure, weak = [*TEXT, *TEXT[:64]], [*TEXT, *TEXT[:3]]
    assert MAX_DRAFTS == lookup_rows(cost, 1, sure) > lookup_rows(cost, 1, weak) > 0
    assert lookup_rows(cost, 100, sure) > lookup_rows(cost, 100, weak) == 0
    assert lookup_rows(cost, 256, sure) == 0


def drafted_rows(cost, streams, repeating):
    """The rows that lookup adds to a step, once it watches those sequences that repeat a text."""
    speculator = Speculator([Lookup()], cost)
    sequences = [decoding([*TEXT, *TEXT[: 64 * (id < repeating)]], id) for id in range(streams)]
    *_, offer = (speculator.offer(sequences) for _ in range(4 * streams))
    return sum(draft.length for draft in offer.drafts)


@pytest.mark.parametrize(
    ("streams", "repeating", "kept"),
    [(33, 2, 2), (32, 1, 0), (32, 4, 4), (45, 3, 2)],
    ids=["they fit", "too few to pay", "enough to pay", "some fit"],
)
def test_drafts_take_a_larger_graph_only_if_they_pay_for_its_spare_rows(
    cost, streams, repeating, kept
):
    assert drafted_rows(cost, streams, repeating) == kept * MAX_DRAFTS
    cost.device = cost.device._replace(padding=0)
    assert drafted_rows(cost, streams, repeating) == repeating * MAX_DRAFTS


def play(speculator, sequence, acceptance, steps):
    """Returns each step's draft length, with tokens that are accepted at that rate."""
    random, lengths = np.random.default_rng(0), []
    for _ in range(steps):
        drafts = speculator.offer([sequence]).drafts
        lengths.append(sum(draft.length for draft in drafts))
        for draft in drafts:
            speculator.review(
                draft, int((random.random(draft.length) < acceptance).cumprod().sum())
            )
    return np.array(lengths)


def test_trials_stay_rare_for_a_model_that_is_often_right_but_too_slow(cost, tiny_cost):
    speculator = Speculator([MtpDrafts(Cost(tiny_cost, 1.7e-3, 4e-6), lanes=1)], cost)
    assert 0 < np.count_nonzero(play(speculator, decoding(TEXT), 0.7, 10_000)) < 60


def test_a_model_stops_drafting_while_it_fails_and_is_tried_again(cost, tiny_cost):
    speculator = Speculator([MtpDrafts(Cost(tiny_cost, 2e-4, 4e-6), lanes=1)], cost)
    sequence = decoding(TEXT)
    assert play(speculator, sequence, 0.95, 200).mean() > 5
    assert 2 < play(speculator, sequence, 0.7, 200).mean() < 5
    assert 0 < np.count_nonzero(play(speculator, sequence, 0, 1100)[100:]) < 25
    assert play(speculator, sequence, 0.95, 300)[200:].mean() > 5


def test_a_models_drafts_are_shortened_to_fill_a_graph(cost, tiny_cost):
    def lengths():
        speculator = Speculator([MtpDrafts(Cost(tiny_cost, 2e-4, 4e-6), lanes=32)], cost)
        play(speculator, decoding(TEXT, 32), 0.9, 100)
        drafts = speculator.offer([decoding(TEXT, id) for id in range(32)]).drafts
        return [draft.length for draft in drafts]

    assert lengths() == [3] * 32
    cost.device = cost.device._replace(padding=0)
    assert 3 < min(lengths()) < MAX_DRAFTS


def test_a_trial_whose_row_needs_a_larger_graph_is_rarer(cost, tiny_cost):
    def trials(streams):
        speculator = Speculator([MtpDrafts(Cost(tiny_cost, 2e-4, 4e-6), lanes=streams)], cost)
        sequences, count = [decoding(TEXT, id) for id in range(streams)], 0
        for _ in range(1000):
            for draft in (drafts := speculator.offer(sequences).drafts):
                speculator.review(draft, 0)
            count += len(drafts) == 1
        return count

    assert trials(127) > 4 * trials(128) > 0
