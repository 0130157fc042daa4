"""A worker that embeds, driven over gRPC, and the packing of its steps."""

import re
from contextlib import closing

import grpc
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet.rpc.channel import KNOWS_POOLING
from ggufleet.v1.worker_pb2 import POOLING_TYPE_MEAN, InputBatch
from ggufleet_worker.engine.commands import read_batch
from ggufleet_worker.scheduler.packer import Packer
from tests.coordinator.processes import Server, eventually
from tests.encoders import WORD_PIECES, TinyEncoder
from tests.kernels import pooling
from tests.worker.peer import Peer

POISON = 0


def batch_of(id, inputs, **fields):
    tokens, firsts = zip(*inputs, strict=True)
    data = np.concatenate(tokens).astype("<i4").tobytes()
    usual = {"tokens": data, "lengths": map(len, tokens), "first_segment_lengths": firsts}
    return InputBatch(id=id, **usual | fields)


def vectors(peer, id):
    peer.until(lambda _: id in peer.pooled or id in peer.failures)
    assert id not in peer.failures
    return np.frombuffer(peer.pooled[id], "<f4").reshape(-1, peer.hello.pooling.width)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tiny = TinyEncoder(context=100)
    tiny.weights["embeddings.word_embeddings.weight"][POISON] = np.nan
    return tiny.write(tmp_path_factory.mktemp("models") / "embedder.gguf", Type.F16)


@pytest.fixture(scope="module")
def model(path):
    return pooling.load(path)


@pytest.fixture(scope="module")
def embedder(path):
    sizes = {"max_batch_tokens": 64, "max_sequences": 4, "step_stall_seconds": 60}
    server = Server("worker", model=path, device="cpu", threads=1, gpu_layers=1, **sizes)
    yield server
    server.stop()


@pytest.fixture
def coordinator(embedder):
    with closing(Peer(embedder.address, metadata=[KNOWS_POOLING])) as peer:
        yield peer
    eventually(lambda: embedder.in_flight() == 0)
    assert "Traceback" not in embedder.log()


def test_batches_share_steps_and_keep_their_bits(embedder, coordinator, model):
    hello = coordinator.hello
    assert (hello.pooling.type, hello.pooling.width) == (POOLING_TYPE_MEAN, 64)
    assert (hello.pooling.batch_tokens, hello.context_length) == (64, 100)
    inputs = pooling.random_inputs(model, [30, 4, 20, 10, 100, 1, 1, 1, 1, 1])
    names = "iteration_tokens_count", "iteration_tokens_sum", "pooled_inputs_total"
    before = [embedder.metric(name) for name in names]
    coordinator.send(batches=[batch_of(1, inputs[:2]), batch_of(2, inputs[2:])])
    together = np.concatenate([vectors(coordinator, id) for id in (1, 2)])
    grown = [embedder.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert grown == [4, 169, 10]  # steps of 64, 100, 4 and 1 tokens
    np.testing.assert_allclose(together, pooling.reference(model, inputs), atol=5e-5)
    for id, each in enumerate(inputs, 3):
        coordinator.send(batches=[batch_of(id, [each])])
        assert vectors(coordinator, id).tobytes() == together[id - 3].tobytes()


def test_a_higher_priority_is_first_and_a_released_batch_is_never_computed(
    embedder, coordinator, model
):
    inputs, before = pooling.random_inputs(model, [64] * 3), embedder.metric("prompt_tokens_total")
    batches = [batch_of(1, inputs), batch_of(2, inputs), batch_of(3, inputs, priority=1)]
    coordinator.send(batches=batches, releases=[1])
    vectors(coordinator, 2)
    assert list(coordinator.pooled) == [3, 2]
    assert embedder.metric("prompt_tokens_total") - before == 6 * 64


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lengths": []}, "the batch is empty"),
        ({"lengths": [3, 0]}, "input 1 has 0 tokens"),
        ({"lengths": [101]}, "input 0 has 101 tokens; it must have from 1 to 100"),
        ({"lengths": [4]}, "12 bytes for its 4 tokens"),
        ({"tokens": np.array([5, -1, 5], "<i4").tobytes()}, "token id -1"),
        ({"tokens": np.full(3, len(WORD_PIECES), "<i4").tobytes()}, "ids run from 0 to"),
        ({"first_segment_lengths": [4]}, "first_segment_lengths"),
        ({"first_segment_lengths": [1, 1]}, "first_segment_lengths"),
    ],
)
def test_a_bad_batch_fails_alone(coordinator, model, fields, message):
    inputs = pooling.random_inputs(model, [3])
    coordinator.send(batches=[batch_of(1, inputs, **fields), batch_of(2, inputs)])
    assert coordinator.failure(1).invalid
    assert message in coordinator.failure(1).message
    assert len(vectors(coordinator, 2)) == 1


def test_a_result_that_is_not_finite_fails_only_its_batch(coordinator, model):
    inputs = pooling.random_inputs(model, [3, 60, 60])
    poisoned = [(np.array([POISON]), 1), *inputs]
    coordinator.send(batches=[batch_of(1, inputs[:1]), batch_of(2, poisoned), batch_of(3, inputs)])
    assert vectors(coordinator, 1).tobytes() == vectors(coordinator, 3)[0].tobytes()
    assert not coordinator.failure(2).invalid
    assert "not finite" in coordinator.failure(2).message
    assert 2 not in coordinator.pooled


def test_each_kind_of_worker_refuses_the_others_work(coordinator, peer, model):
    assert "cannot generate" in coordinator.failure(coordinator.start([5], 1)).message
    peer.send(batches=[batch_of(1, pooling.random_inputs(model, [3]))])
    assert "cannot embed" in peer.failure(1).message


def test_a_setting_for_generating_is_ignored_aloud(embedder, coordinator):
    assert re.findall(r"ignoring (\S+):", embedder.log()) == ["--gpu-layers"]


def test_a_coordinator_that_knows_no_pooling_is_turned_away(embedder):
    with pytest.raises(grpc.RpcError, match="too old") as caught:
        Peer(embedder.address)
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_every_input_is_packed_once_in_order_and_steps_are_as_full_as_that_allows():
    rng, packer = np.random.default_rng(0), Packer(50, 6)
    batches = [[np.ones(n) for n in rng.geometric(0.08, rng.integers(1, 9))] for _ in range(200)]
    for id, inputs in enumerate(batches):
        packer.add(read_batch(batch_of(id, [(each, 1) for each in inputs]), 0, 2, 1000))
    left = [len(each) for inputs in batches for each in inputs]
    while pieces := packer.pack():
        lengths = [n for piece in pieces for n in piece.arrays[1].tolist()]
        assert lengths == left[: len(lengths)]
        left = left[len(lengths) :]
        assert len(lengths) == 1 or (sum(lengths) <= 50 and len(lengths) <= 6)
        assert not left or sum(lengths) + left[0] > 50 or len(lengths) == 6
        assert packer.waiting == len(left)
    assert not left
