"""Trains a tiny Qwen3.5 together with its MTP block, on a language that needs the block's wiring.

Each letter is a function of the two before it. The block is given only the last, and learns to find
the other in the hidden state. With the state of another position, its drafts are right by chance.
"""

import numpy as np
import torch

from tests.families import VARIANTS, random_weights, write_variant
from tests.families.tensors import convert_weights
from tests.worker.model.mtp import ModelWithMtp, shifted

LETTERS = 7
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "tie_word_embeddings": False,
    "mtp_num_hidden_layers": 1,
}
_STEPS, _BATCH, _LENGTH, _DEPTH = 80, 8, 20, 3


def sentence(first, second, length):
    """Token ids, which are the bytes of letters. With these factors it repeats after 48."""
    values = [first, second]
    while len(values) < length:
        values.append((values[-1] + 4 * values[-2]) % LETTERS)
    return [ord("a") + value for value in values]


def write_trained(path):
    """Writes the model, and returns `path`."""
    config = VARIANTS["qwen3.5"] | _SMALL
    model = ModelWithMtp(config)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only wait for each other
    _train(model)
    torch.set_num_threads(threads)
    state = {name.removeprefix("whole."): w.numpy() for name, w in model.state_dict().items()}
    weights = [(name, gguf_name, state[name]) for name, gguf_name, _ in random_weights(config)]
    return write_variant(
        path, "qwen3.5", tensors=convert_weights(config, weights=weights), **_SMALL
    )


def _train(model):
    random = np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for _ in range(_STEPS):
        starts = random.integers(0, LETTERS, (_BATCH, 2)).tolist()
        text = torch.tensor([sentence(*start, _LENGTH + 1) for start in starts])
        tokens, streams = text[:, :-1], [model.hidden(text[:, :-1])]
        for _ in range(_DEPTH):
            streams.append(model.block(tokens, shifted(streams[-1])))
        # Nothing predicts a sentence's second letter.
        logits = model.whole.lm_head(torch.stack(streams)[:, :, 1:])
        targets = text[:, 2:].expand(len(streams), -1, -1)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 2), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
