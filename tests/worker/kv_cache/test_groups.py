"""What windowed and recurrent layers hold and reuse, through the scheduler on a toy device."""

import random

import pytest

from ggufleet.cache_layout import PageGroup
from tests.worker.scheduler.toy import VOCABULARY, Toy, continuation

WINDOWED = PageGroup(None, 2), PageGroup(40)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def answer(toy, prompt, count=3, **options):
    """Runs a request to its end as a coordinator would, and returns its hit."""
    sequence, reply = toy.add(prompt, len(prompt) + count, **options), []
    while len(reply) < count:
        reply += [guess for _, _, guess in toy.settle()[0]]
        toy.scheduler.commit(sequence, len(prompt) + len(reply))
    toy.scheduler.remove(sequence)
    assert reply == continuation(prompt, count)
    return sequence.cached


def test_a_window_lets_a_sequence_outgrow_the_cache():
    toy = Toy(blocks=20, groups=WINDOWED, batch_tokens=16)
    longest = toy.cache.layout.longest(10_000, 16)
    assert longest > 2 * toy.cache.layout.tokens
    answer(toy, text(300), longest - 300, run_ahead=8)
    assert toy.scheduler.preemptions == 0


def test_a_window_keeps_what_a_rewind_needs():
    toy, prompt = Toy(groups=WINDOWED), text(70)
    sequence = toy.add(prompt, 130)
    assert len(toy.settle()[0]) == 60
    toy.scheduler.rewind(sequence, 1, 70, 7)
    assert [guess for _, _, guess in toy.settle()[0]] == continuation([*prompt, 7], 59)


def test_pages_that_a_window_has_freed_serve_a_shorter_prefix():
    toy, prompt = Toy(groups=WINDOWED, batch_tokens=16), text(300)
    answer(toy, prompt)
    assert answer(toy, [*prompt[:100], 1, 2]) == 96


def test_a_hit_is_the_longest_that_every_group_can_serve():
    toy, prompt = Toy(groups=WINDOWED), text(200)
    first = toy.add(prompt, 201)
    toy.settle()
    toy.cache.pool.forget(first.key_at(176) + b"40")  # in the windows of 176, 192 and 208
    assert answer(toy, prompt) == 160


def test_state_is_reused_from_the_end_of_a_prompt():
    toy, prompt = Toy(state_slots=4), text(100)
    assert [answer(toy, each) for each in (prompt, prompt, [*prompt, *text(30)])] == [0, 96, 96]


def test_a_chat_that_rewrites_its_last_turn_reuses_all_before_it():
    toy, history, shared, reused = Toy(blocks=200, state_slots=4), text(60), 0, 0
    for turn in range(10):
        shared += len(history) * (turn > 0)
        history += text(25, turn)
        prompt = [*history, 1, 2]  # the template's opening of the reasoning, which it later drops
        reused += answer(toy, prompt, branch_points=(60, len(history)))
    assert reused > 0.9 * shared


def test_chats_share_a_system_prompt_from_the_second_on():
    toy, system = Toy(blocks=200, state_slots=4), text(400)
    prompts = [system + text(50, seed) for seed in range(1, 4)]
    assert [answer(toy, p, branch_points=(400, 448)) for p in prompts] == [0, 400, 400]


def test_a_branch_that_nobody_announced_is_saved_once_it_is_seen():
    toy, document = Toy(blocks=200, state_slots=4), text(400)
    assert [answer(toy, document + text(50, seed)) for seed in range(1, 4)] == [0, 0, 400]


def test_sequences_wait_for_a_slot_and_snapshots_give_way():
    toy = Toy(state_slots=2)
    answer(toy, text(40))
    sequences = [toy.add([token], 4) for token in range(3)]
    toy.settle()
    assert toy.scheduler.running == sequences[:2]


@pytest.mark.parametrize("batch_tokens", [1, 64])
def test_guesses_wait_for_a_commit_when_the_ring_is_full(batch_tokens):
    toy = Toy(state_slots=2, sequences=1, batch_tokens=batch_tokens)
    sequence = toy.add([1, 2], 100)
    assert len(toy.settle()[0]) == 9
    toy.scheduler.rewind(sequence, 1, 2, 7)
    assert [guess for _, _, guess in toy.settle()[0]] == continuation([1, 2, 7], 9)
