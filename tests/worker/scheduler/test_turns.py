"""Which steps of a split model can be in its stages at once."""

import pytest

from tests.worker.scheduler.toy import Toy, continuation


def decoding(stages, sequences):
    """A toy whose sequences have all read their prompts, and have settled into their turns."""
    toy = Toy(blocks=1024, sequences=128, batch_tokens=128, mixed=128, stages=stages)
    added = [toy.add([1 + key % 7], 200, key=key) for key in range(sequences)]
    for _ in range(3 * stages):
        toy.tick()
    return toy, added


def next_batches(toy, count):
    batches = []
    for _ in range(count):
        toy.tick()
        batches.append(toy.batch)
    return batches


@pytest.mark.parametrize(
    ("stages", "sequences", "sizes"),
    [(2, 64, [32, 32]), (2, 63, [31, 32]), (4, 100, [25] * 4), (4, 40, [20, 20]), (2, 31, [31])],
)
def test_a_crowd_is_parted_into_even_cohorts_that_take_turns(stages, sequences, sizes):
    toy, added = decoding(stages, sequences)
    batches = next_batches(toy, 3 * len(sizes))
    assert sorted(len(batch.sampled) for batch in batches[: len(sizes)]) == sizes
    assert {batch.lag for batch in batches} == {len(sizes)}
    for batch, later in zip(batches, batches[len(sizes) :], strict=False):
        assert set(batch.sampled) == set(later.sampled)
    for key, sequence in enumerate(added):
        reply = sequence.tokens[1 : sequence.known].tolist()
        assert reply == continuation([1 + key % 7], len(reply), key)


def test_cohorts_join_again_when_the_crowd_has_gone():
    toy, added = decoding(2, 64)
    for sequence in added[4:60]:
        toy.scheduler.remove(sequence)
    assert [len(batch.sampled) for batch in next_batches(toy, 4)[1:]] == [8, 8, 8]


def test_a_long_prompt_fills_the_steps_between_a_lone_sequences_turns():
    toy, (lone,) = decoding(2, 1)
    toy.add([3] * 1000, 1001)
    batches = next_batches(toy, 6)
    assert [lone in batch.sampled for batch in batches] == [True, False] * 3
    assert all(len(batch.step.tokens) == 128 for batch in batches)
