"""What the tests of pooling models share on both back ends: shapes, steps and checks."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from ggufleet.modelfile import read_model
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.reference.pooling import ReferencePoolingOps
from ggufleet_worker.model.load_encoder import load_encoder
from tests.encoders import TinyEncoder

# Between them: each family, pooling and size of head, and widths that are no whole tile.
MODELS = {
    "bert": {"width": 96, "heads": 3, "ffn": 160},
    "bert-rank": {"pooling": "rank", "width": 256, "heads": 4, "ffn": 512, "layers": 1},
    "narrow-cls": {"family": "xlm-roberta", "pooling": "cls", "width": 48, "heads": 3, "ffn": 72},
    "nomic": {"family": "nomic-bert", "width": 192, "heads": 3},
    "qwen3": {"family": "qwen3", "pooling": "last", "heads": 4, "kv_heads": 2, "head_size": 128},
    "qwen3-rank": {"family": "qwen3", "pooling": "rank", "width": 96, "heads": 3, "kv_heads": 1},
}
CAPACITY = Capacity(context=512, batch_tokens=448, sequences=24)
LENGTHS = [1, 2, 17, 63, 64, 65, 33, 129, 5, 31]


def load(path, context=None):
    return load_encoder(read_model(path), 1, context)


def tiny(folder, name, type=Type.F16, **changes):
    return load(TinyEncoder(**MODELS[name] | changes).write(folder / f"{name}.gguf", type))


def random_inputs(model, lengths):
    """Each is its tokens, never token 0, and the length of its first segment."""
    rng, count = np.random.default_rng(0), model.embeddings.table.rows
    return [(rng.integers(1, count, n), rng.integers(1, n + 1)) for n in lengths]


def step_of(inputs):
    tokens, firsts = zip(*inputs, strict=True)
    arrays = np.concatenate(tokens), [len(each) for each in tokens], firsts
    return PackedStep(*(np.array(each, np.int32) for each in arrays))


def start(backend, model, capacity=CAPACITY):
    backend.compile(model.forward, capacity)
    backend.upload()
    backend.warm_up()
    return backend


def run(backend, inputs):
    backend.submit(step_of(inputs))
    return backend.collect()


def reference(model, inputs):
    return model.forward(ReferencePoolingOps(step_of(inputs)))


def check_against_reference(backend, model, tolerance):
    """Results are of size 1 or so. The second step is one input, longer than any batch."""
    for lengths in (LENGTHS, [500]):
        inputs = random_inputs(model, lengths)
        np.testing.assert_allclose(run(backend, inputs), reference(model, inputs), atol=tolerance)


def check_same_bits_in_any_batch(backend, model, lengths=LENGTHS):
    inputs = random_inputs(model, lengths)
    alone = np.concatenate([run(backend, [each]) for each in inputs])
    backend.submit(step_of(inputs))
    backend.submit(step_of(inputs[:0:-1]))
    assert backend.collect().tobytes() == alone.tobytes()
    assert backend.collect().tobytes() == alone[:0:-1].tobytes()


def with_a_nan_token(model):
    """Returns the F16 model with token 0's embedding made NaN."""
    table = model.embeddings.table
    data = table.data.copy()
    data[0] = 0xFF
    return replace(model, embeddings=replace(model.embeddings, table=replace(table, data=data)))


def check_nans_stay_in_their_input(backend, model):
    inputs = random_inputs(model, LENGTHS)
    clean = run(backend, inputs)
    inputs[3][0][0] = 0
    results = run(backend, inputs)
    assert np.isnan(results[3]).all()
    assert np.delete(results, 3, 0).tobytes() == np.delete(clean, 3, 0).tobytes()
    assert run(backend, inputs[:3]).tobytes() == clean[:3].tobytes()
