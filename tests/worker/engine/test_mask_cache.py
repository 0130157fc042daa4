"""Which guesses a worker draws again under a cached mask."""

import itertools
import math

import pytest

from ggufleet.v1.worker_pb2 import AFTER_MASK_RUN_UNMASKED
from ggufleet_worker.engine import mask_cache
from tests.tiny import TOKENS
from tests.worker.peer import guess_of, mask_of

A, B, C, D = range(100, 104)
ANY = range(len(TOKENS))

_grammar_keys = itertools.count(1)


class Format:
    """Replies of one grammar, from a model that writes nothing but A where it may."""

    def __init__(self, peer):
        self.peer = peer
        self.options = {"masked": True, "grammar_key": next(_grammar_keys), "logit_bias": {A: 100}}

    def teach(self, tokens, allowed, digest):
        id = self.peer.start(tokens, 1, **self.options)
        mask = {"id": id, "position": len(tokens), "words": mask_of(allowed), "digest": digest}
        self.peer.send(masks=[mask], releases=[id])

    def run(self, tokens, **options):
        """Returns three guesses, and the digests of any cached masks by the guess's index."""
        id = self.peer.start(tokens, 3, **self.options | options)
        mask = {"id": id, "position": len(tokens), "words": mask_of(ANY)}
        self.peer.send(masks=[mask | {"after": AFTER_MASK_RUN_UNMASKED}])
        rows = [self.peer.row() for _ in range(3)]
        self.peer.send(releases=[id])
        assert [row[:3] for row in rows] == [(id, 0, len(tokens) + n) for n in range(3)]
        digests = self.peer.mask_digests[id].items()
        return [guess_of(row[3]) for row in rows], {at - len(tokens): d for at, d in digests}


@pytest.fixture
def format(peer):
    return Format(peer)


def test_a_guess_that_the_cached_mask_refuses_is_never_sent(format):
    format.teach([D, C, A], [B], 7)
    assert format.run([B, C]) == ([A, B, A], {1: 7})


def test_a_guess_that_it_allows_stands(format):
    format.teach([D, C, A], [A, B], 7)
    assert format.run([B, C]) == ([A, A, A], {})


def test_an_allowed_guess_is_drawn_again_if_a_mask_could_move_the_cut(format):
    flat = {"logit_bias": {}, "temperature": 50, "top_k": 40, "top_p": 1}
    tokens, _ = format.run([B, C], **flat)
    format.teach([C, tokens[0]], ANY, 7)
    assert format.run([B, C], **flat) == (tokens, {1: 7})


@pytest.mark.parametrize(
    "other", [{"cache_salt": b"x"}, {"grammar_key": 2**63}, {"grammar_key": 0}]
)
def test_other_callers_and_grammars_do_not_share_it(format, other):
    format.teach([D, C, A], [B], 7)
    assert format.run([D, C], **other) == ([A, A, A], {})


def test_tokens_that_different_masks_followed_need_more_before_them(format):
    format.teach([B, B, C, A], [B], 7)
    format.teach([D, D, C, A], [D], 8)
    assert format.run([A, B, B, C]) == ([A, B, A], {1: 7})
    assert format.run([A, D, D, C]) == ([A, D, A], {1: 8})
    assert format.run([A, B, D, C]) == ([A, A, A], {})


def test_a_cached_mask_that_leaves_no_token_fails_no_sequence(format):
    format.teach([D, C, A], [B], 7)
    assert format.run([D, C], logit_bias={A: 100, B: -math.inf}) == ([A, A, A], {})


def test_the_least_recently_used_masks_go_first(format):
    def crowd(first):
        for number in range(first, first + mask_cache._MOST_ENTRIES // 4):
            format.teach([*[D] * 6, 110 + number // 64, 110 + number % 64], [B], 9)

    format.teach([B, C, A], [B], 7)
    format.teach([B, D, A], [B], 8)
    crowd(0)
    assert format.run([B, C])[1] == {1: 7}
    crowd(2048)
    assert [format.run([B, last])[1] for last in (C, D)] == [{1: 7}, {}]
