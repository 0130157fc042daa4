"""Whatever a real worker goes through, its records equal the oracle's to the last bit."""

import pytest

from ggufleet.step import PAGE_TOKENS
from tests.worker.faults import UNUSED
from tests.worker.peer import guess_of, prompt


def test_running_ahead_in_a_crowd_cold_and_warm(peer, oracle):
    prompts = [prompt(length, seed=length) for length in (1, 2, 15, 16, 17, 31, 33, 70)]
    expected = oracle(prompts, 12)
    assert peer.generate(prompts, 12) == expected
    assert not any(peer.last_cached)
    assert peer.generate(prompts, 12) == expected
    assert peer.last_cached == [0, 0, 0, 0, 16, 16, 32, 64]
    guesses = {guess_of(record) for records in expected for record in records}
    assert len(guesses) > 20
    assert guesses.isdisjoint(UNUSED)


@pytest.mark.parametrize("shared", [15, 16, 17, 31, 32, 33])
def test_a_shared_prefix_around_the_size_of_a_page(peer, oracle, shared):
    first = prompt(48, seed=100 + shared)
    peer.generate([first], 1)
    prompts = [[*first[:shared], 256, 257], first[:shared]]
    assert peer.generate(prompts, 3) == oracle(prompts, 3)
    assert peer.last_cached == [n // PAGE_TOKENS * PAGE_TOKENS for n in (shared, shared - 1)]


def test_the_next_turn_reuses_a_reply_as_it_was_committed(peer, oracle):
    question, overrule = prompt(10, seed=1), {10: 256, 15: 257, 16: 258, 30: 259, 31: 260}
    (records,) = peer.generate([question], 30, overrule)
    assert [records] == oracle([question], 30, overrule)
    turn = question + [overrule.get(10 + i, guess_of(each)) for i, each in enumerate(records)]
    assert peer.generate([turn], 3) == oracle([turn], 3)
    assert peer.last_cached == [32]


def test_a_full_cache_preempts_sequences_and_fails_none(worker, peer, oracle):
    prompts = [prompt(40, seed=200 + seed) for seed in range(10)]
    preemptions = worker.metric("num_preemptions_total")
    assert peer.generate(prompts, 45) == oracle(prompts, 45)
    assert worker.metric("num_preemptions_total") > preemptions


def test_a_sequence_may_fill_the_context_and_the_whole_cache(peer, oracle):
    prompts = [prompt(peer.hello.context_length - 1, seed=3)]
    assert peer.generate(prompts, 1) == oracle(prompts, 1)


def test_two_coordinators_may_use_the_same_id(worker, peer, launch, oracle):
    prompts = [prompt(5, seed=4), prompt(6, seed=5)]
    peers = [peer, launch.peer(worker)]
    ids = [each.start(tokens, 9) for each, tokens in zip(peers, prompts, strict=True)]
    assert ids[0] == ids[1]
    assert [[each.row()[3] for _ in range(9)] for each in peers] == oracle(prompts, 9)
    peers[1].send(releases=ids[1:])
    peers[1].sync()
    assert worker.in_flight() == 1


def test_the_worker_stops_at_a_stop_id_and_goes_on_if_it_is_overruled(peer, oracle):
    tokens = prompt(5, seed=6)
    (expected,) = oracle([tokens], 4, {7: 256})
    id = peer.start(tokens, 4, stop_ids=[guess_of(expected[2])])
    assert [peer.row()[3] for _ in range(3)] == expected[:3]
    later = peer.start(tokens, 1)  # a row past the stop would come before this one's
    assert peer.row()[0] == later
    peer.send(rewinds=[{"id": id, "epoch": 5, "position": 7, "token": 256}])
    assert peer.row() == (id, 5, 8, expected[3])
