"""The scheduler's policies, one at a time."""

import pytest

from tests.worker.scheduler.toy import EMPTY_MASK, POISON, Toy, continuation, make_sequence

PROMPT = list(range(40))


def guesses(rows):
    return [guess for _, _, guess in rows]


def test_a_prompt_is_cut_to_the_budget_and_only_its_end_is_sampled():
    toy = Toy(batch_tokens=16)
    toy.add(PROMPT, 43)
    rows, _ = toy.settle()
    assert toy.counts == [[16], [16], [8], [1], [1]]
    assert guesses(rows) == continuation(PROMPT, 3)


@pytest.mark.parametrize("run_ahead", [0, 1000])
def test_decoding_comes_first_and_shrinks_the_budget_even_while_it_awaits_a_commit(run_ahead):
    toy = Toy(batch_tokens=64, mixed=16)
    toy.add([1], 100, run_ahead=run_ahead)
    toy.tick()
    toy.add(PROMPT, 41)
    toy.tick()
    assert toy.counts[-1] == ([1, 15] if run_ahead else [16])


def test_a_crowd_of_decoding_sequences_leaves_room_for_a_prompt():
    toy = Toy(sequences=4, mixed=2)
    for token in range(3):
        toy.add([token], 100)
    toy.tick()
    toy.add(PROMPT, 41)
    toy.tick()
    assert toy.counts[-1] == [1, 1, 1, 1]


def test_a_small_prompt_does_not_overtake_a_large_one():
    toy = Toy(blocks=4)
    first, large, small = toy.add([7] * 20, 22), toy.add(PROMPT, 41), toy.add([1], 2)
    toy.settle()
    assert toy.scheduler.running == [first]
    toy.scheduler.remove(first)
    toy.tick()
    assert toy.scheduler.running[0] is large
    assert list(toy.scheduler.waiting) == [small]


def add_with_priority(toy, tokens, priority):
    sequence = make_sequence(tokens, len(tokens) + 1)
    sequence.priority = priority
    toy.scheduler.add(sequence)
    return sequence


def test_a_higher_priority_overtakes_prompts_that_run_and_that_wait():
    toy = Toy(batch_tokens=16)
    running, waiting = toy.add(PROMPT, 41), toy.add([5] * 20, 21)
    toy.tick()
    urgent = add_with_priority(toy, [9] * 20, 1)
    rows, _ = toy.settle()
    assert [sequence for sequence, _, _ in rows] == [urgent, running, waiting]
    assert guesses(rows)[:2] == continuation([9] * 20, 1) + continuation(PROMPT, 1)


def test_a_prompt_is_not_passed_over_for_ever():
    toy = Toy(batch_tokens=4)
    low = add_with_priority(toy, PROMPT, -1)
    toy.tick()
    toy.add([9] * 100, 101)
    for _ in range(18):
        toy.tick()
    assert low.computed == 3 * 4


def test_the_newest_sequence_is_preempted_and_goes_back_to_the_head_of_the_queue():
    toy = Toy(blocks=3, sequences=2)
    oldest, newest, queued = (toy.add([token], 48) for token in range(3))
    rows, _ = toy.settle()
    assert list(toy.scheduler.waiting) == [newest, queued]
    toy.scheduler.remove(oldest)
    rows += toy.settle()[0]
    assert [guess for each, _, guess in rows if each is newest] == continuation([1], 47)


def test_a_stop_is_respected_by_a_sequence_preempted_and_resumed_while_it_was_in_flight():
    toy = Toy(blocks=7, batch_tokens=8, prefix_cache=False)
    older, newer = toy.add([1] * 16, 32, run_ahead=0), toy.add(PROMPT, 96)
    toy.settle()
    toy.scheduler.rewind(newer, 1, 40, 3)  # it keeps its pages, so a preemption frees plenty
    newer.stop_ids = frozenset(continuation([*PROMPT, 3], 1))
    toy.tick()
    toy.scheduler.commit(older, 17)
    rows, _ = toy.settle()
    assert (toy.scheduler.preemptions, toy.scheduler.running) == (1, [older, newer])
    assert [position for each, position, _ in rows if each is newer] == [41]


def test_a_preempted_sequence_that_awaits_its_coordinator_holds_up_nobody():
    toy = Toy(blocks=3)
    first, stalled = toy.add([1], 48), toy.add([2], 48, run_ahead=0)
    toy.settle()
    assert list(toy.scheduler.waiting) == [stalled]
    toy.scheduler.remove(first)
    late = toy.add([3], 5)
    toy.settle()
    assert toy.scheduler.running == [late]
    toy.scheduler.commit(stalled, 2)
    assert toy.settle()[0] == [(stalled, 2, continuation([2], 2)[1])]


@pytest.mark.parametrize("run_ahead", [0, 1, 5])
def test_run_ahead_is_used_in_full_and_no_further(run_ahead):
    toy = Toy()
    sequence = toy.add(PROMPT, 100, run_ahead=run_ahead)
    assert len(toy.settle()[0]) == run_ahead + 1
    toy.scheduler.commit(sequence, 41)
    assert len(toy.settle()[0]) == 1


def test_nothing_follows_a_stop_until_it_is_committed():
    toy, expected = Toy(), continuation(PROMPT, 3)
    sequence = toy.add(PROMPT, 43, stop_ids=[expected[1]])
    assert guesses(toy.settle()[0]) == expected[:2]
    toy.scheduler.commit(sequence, 42)
    assert guesses(toy.settle()[0]) == expected[2:]


@pytest.mark.parametrize(("committed", "cached"), [(40, 32), (47, 32), (48, 48), (70, 64)])
def test_generated_tokens_are_cached_once_they_are_committed(committed, cached):
    toy = Toy()
    first = toy.add(PROMPT, 70)
    tokens = PROMPT + guesses(toy.settle()[0])
    if committed > len(PROMPT):
        toy.scheduler.commit(first, committed)
    second = toy.add(tokens, 71)
    assert guesses(toy.settle()[0]) == continuation(tokens, 1)
    assert second.cached == cached


def test_a_page_is_shared_from_the_step_after_the_one_that_fills_it():
    toy = Toy(batch_tokens=80)
    sequences = [toy.add(PROMPT, 41) for _ in range(3)]
    toy.settle()
    assert [sequence.cached for sequence in sequences] == [0, 0, 32]


def test_a_failed_sequence_leaves_nothing_in_the_cache():
    toy = Toy()
    doomed = toy.add([POISON, *PROMPT], 100)
    assert toy.settle() == ([], [doomed])
    again = toy.add([POISON, *PROMPT], 100)
    toy.settle()
    assert again.cached == 0


@pytest.mark.parametrize("overruled", [False, True])
def test_a_guess_that_leads_to_bad_logits_is_fatal_only_if_it_is_committed(overruled):
    toy = Toy()
    sequence = toy.add(PROMPT, 43)
    toy.tick()
    toy.unread[0][1][0] = toy._guesses[0] = POISON  # as the host and the device have it
    assert toy.settle() == ([(sequence, 40, POISON)], [])
    if overruled:
        toy.scheduler.rewind(sequence, 1, 40, 3)
        assert toy.settle() == ([(sequence, 41, *continuation([*PROMPT, 3], 1))], [])
    else:
        toy.scheduler.commit(sequence, 41)
        assert toy.settle() == ([], [sequence])


def test_a_masked_sequence_reads_its_prompt_and_then_waits_alone():
    toy = Toy()
    masked, free = toy.add(PROMPT, 43, masked=True), toy.add([1], 4)
    assert [each for each, _, _ in toy.settle()[0]] == [free] * 3
    assert toy.counts == [[39, 1], [1], [1]]
    toy.scheduler.allow(masked, b"")
    assert toy.settle()[0] == [(masked, 40, *continuation(PROMPT, 1))]
    toy.scheduler.commit(masked, 41)
    assert toy.settle()[0] == []


def test_a_mask_that_leaves_no_token_fails_its_sequence_and_spares_the_cache():
    toy = Toy()
    doomed = toy.add(PROMPT, 43, masked=True)
    toy.scheduler.allow(doomed, EMPTY_MASK)
    assert toy.settle() == ([], [doomed])
    again = toy.add(PROMPT, 41)
    toy.settle()
    assert again.cached == 32


@pytest.mark.parametrize(("first", "cached"), [(1, 0), (16, 0), (17, 16), (39, 32)])
def test_scoring_takes_from_the_cache_only_what_lies_before_it(first, cached):
    toy = Toy()
    toy.add(PROMPT, 41)
    toy.settle()
    scored = toy.add(PROMPT, 41, unscored=range(first, 40))
    toy.settle()
    assert scored.cached == cached
    assert [position for _, position, _, _ in toy.scores] == list(range(first, 40))


def test_scoring_gets_the_sampled_rows_that_decoding_leaves():
    toy = Toy(sequences=8)
    toy.add([1], 100)
    toy.tick()
    toy.add(PROMPT, 40, unscored=range(5, 40))
    toy.tick()
    toy.tick()
    assert toy.counts[1:] == [[1, 4 + 7], [1, 7]]


def test_adjustments_that_do_not_fit_a_step_wait_and_hold_up_nobody():
    toy = Toy(adjustments=15)
    bias = dict.fromkeys(range(10), 1.0)
    older, newer, plain = toy.add([1], 3, bias=bias), toy.add([1], 3, bias=bias), toy.add([1], 3)
    assert [each for each, _, _ in toy.settle()[0]] == [older, plain] * 2 + [newer] * 2
