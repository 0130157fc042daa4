"""A bad order or a bad row ends one sequence and no other."""

import math

import pytest

from tests.tiny import TOKENS, write_tiny_model
from tests.worker.faults import POISON
from tests.worker.peer import mask_of, prompt

SIZE = len(TOKENS)
GOOD = prompt(20, seed=300)


@pytest.fixture(scope="module")
def expected(oracle):
    return oracle([GOOD], 4)[0]


@pytest.fixture
def neighbour(peer, expected):
    """A sequence that is under way before the test, and must go on unharmed after it."""
    id = peer.start(GOOD, 4, run_ahead=2)
    assert [peer.row()[3] for _ in range(3)] == expected[:3]
    yield
    peer.rows.clear()
    peer.send(commit_ids=[id], commit_lengths=[23])
    assert peer.row() == (id, 0, 23, expected[3])


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize(
    ("tokens", "options", "words"),
    [
        ([], {}, "empty"),
        ([70, -1, 70], {}, "token id -1"),
        ([70, SIZE, 70], {}, f"token id {SIZE}"),
        ([70], {"stop_ids": [70, -1]}, "stop_ids holds the token id -1"),
        ([70], {"stop_ids": [SIZE]}, f"stop_ids holds the token id {SIZE}"),
        ([70] * 512, {}, "512 tokens, which leaves no room in a context of 512"),
        ([70] * 513, {}, "513 tokens, which leaves no room in a context of 512"),
        ([70], {"max_length": 1}, "max_length is 1"),
        ([70], {"max_length": 513}, "max_length is 513"),
        ([70], {"run_ahead": -1}, "run_ahead is -1"),
        ([70], {"temperature": -1}, "temperature is -1"),
        ([70], {"temperature": math.nan}, "temperature is nan"),
        ([70], {"top_k": -1}, "top_k is -1"),
        ([70], {"top_p": 0}, "top_p is 0"),
        ([70], {"min_p": 1.5}, "min_p is 1.5"),
        ([70], {"repetition_penalty": -1}, "repetition_penalty is -1"),
        ([70], {"frequency_penalty": math.nan}, "frequency_penalty is nan"),
        ([70], {"presence_penalty": math.inf}, "presence_penalty is inf"),
        ([70], {"logit_bias": {-1: 1}}, "logit_bias is -1"),
        ([70], {"logit_bias": {SIZE: 1}}, f"logit_bias is {SIZE}"),
        ([70], {"logit_bias": {70: math.inf}}, "logit_bias[70] is inf"),
        ([70], {"logit_bias": dict.fromkeys(range(SIZE), -math.inf)}, "no token at position 1"),
        ([70], {"reply_length": -1}, "reply_length is -1"),
        ([70], {"reply_length": 1}, "reply_length is 1"),
        ([70], {"alternatives": -1}, "alternatives is -1"),
        ([70], {"alternatives": 21}, "alternatives is 21"),
        ([70], {"score_alternatives": 21}, "score_alternatives is 21"),
        ([70], {"score_from": -1}, "score_from is -1"),
        ([70, 70], {"score_from": 2}, "score_from is 2"),
        ([70, 70], {"score_from": 1, "reply_length": 1}, "score_from is 1"),
        ([70] * 513, {"score_from": 1, "max_length": 513}, "513 tokens"),
    ],
)
def test_a_bad_start(peer, tokens, options, words):
    failure = peer.failure(peer.start(tokens, 4, **options))
    assert failure.invalid
    assert words in failure.message


def rewind(**changes):
    return {"rewinds": [{"id": 99, "epoch": 1, "position": 2, "token": 70} | changes]}


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize(
    ("commands", "words"),
    [
        (rewind(token=-1), "token id -1"),
        (rewind(token=SIZE), f"token id {SIZE}"),
        (rewind(position=-1), "position is -1"),
        (rewind(position=1), "position is 1"),
        (rewind(position=3), "position is 3"),
        (rewind(epoch=0), "epoch is 0"),
        ({"commit_ids": [99], "commit_lengths": [4]}, "4 tokens were committed, of 3"),
        ({"commit_ids": [99, 98], "commit_lengths": [3]}, "2 commit_ids came with 1 lengths"),
        ({"starts": [{"id": 99, "tokens": [70], "max_length": 2, "top_p": 1}]}, "twice"),
        ({"masks": [{"id": 99, "position": 2}]}, "not started as masked"),
    ],
)
def test_a_bad_command_for_a_running_sequence(worker, peer, commands, words):
    peer.start([70, 71], 4, id=99, run_ahead=0)
    peer.row()
    peer.send(**commands)
    assert peer.failure(99).invalid
    assert words in peer.failure(99).message
    assert worker.in_flight() == 1


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ([{"position": 1}], "position is 1"),
        ([{"position": 3}], "position is 3"),
        ([{}, {}], "each position takes one mask"),
        ([{"words": mask_of([70])[:-4]}], f"{SIZE} tokens take"),
        ([{"words": mask_of([70]) + b"1"}], f"{SIZE} tokens take"),
        ([{"tokens": [SIZE]}], f"holds the token id {SIZE}"),
        ([{"tokens": [80]}], "leave no token"),
        ([{"after": 9}], "`after` is 9"),
        ([{"epoch": 1}], "before any guess is committed"),
        ([{"forced": [70], "position": 3}], "before any guess is committed"),
        ([{"words": mask_of([])}], "leave no token at position 2"),
        ([{"words": mask_of([0, 80, SIZE])}], "leave no token"),  # unused, banned and no token
    ],
)
def test_a_bad_mask(peer, masks, words):
    id = peer.start([70, 71], 4, masked=True, logit_bias={80: -math.inf})
    peer.send(masks=[{"id": id, "position": 2} | mask for mask in masks])
    assert peer.failure(id).invalid
    assert words in peer.failure(id).message


def test_a_prompt_whose_logprobs_are_not_finite_fails(peer):
    failure = peer.failure(peer.start([70, 71, POISON, 72, 73], 1, score_from=1))
    assert not failure.invalid
    assert "are not finite" in failure.message


@pytest.mark.usefixtures("neighbour")
def test_commands_for_a_sequence_that_is_gone_are_ignored(peer):
    peer.send(**rewind(), commit_ids=[99], commit_lengths=[3], masks=[{"id": 99}], releases=[99])
    peer.sync()
    assert 99 not in peer.failures


def test_non_finite_logits_fail_one_sequence_and_spoil_no_page(worker, peer, oracle):
    prompts = [prompt(3, seed=301), prompt(30, seed=302)]
    poisoned = [POISON, *prompt(40, seed=303)]
    ids = [peer.start(poisoned, 5)]
    assert peer.generate(prompts, 20) == oracle(prompts, 20)
    hits = worker.metric("prefix_cache_hits_total")
    ids.append(peer.start(poisoned, 5))
    for id in ids:
        assert not peer.failure(id).invalid
        assert "position 41 are not finite" in peer.failure(id).message
        assert id not in peer.cached
    assert worker.metric("prefix_cache_hits_total") == hits
    assert worker.in_flight() == 0


def test_messages_over_four_mebibytes_pass_both_ways(launch, tmp_path):
    template = "x" * 5 * 2**20
    model = write_tiny_model(
        tmp_path / "wordy.gguf", metadata={"tokenizer.chat_template": template}
    )
    peer = launch.peer(launch.worker(model=model))
    assert peer.hello.vocabulary.chat_template == template
    assert "2500000 tokens" in peer.failure(peer.start([200] * 2_500_000, 1)).message
