"""The NumPy reference as a back end, for tests/driver.py to drive."""

import numpy as np
from gguf import GGMLQuantizationType

from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import propose
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.reference.delta_net import new_state_cache
from ggufleet_kernels.reference.kv_cache import new_kv_cache
from ggufleet_kernels.reference.matmul import decode_tiles
from ggufleet_kernels.reference.ops import ReferenceOps

FLOAT_TYPES = [GGMLQuantizationType[name] for name in ("F32", "F16", "BF16")]


def rounded(vectors):
    """Rounds inputs as the kernels do for quantized weights: to 127ths of the largest of 32."""
    spans = vectors.reshape(len(vectors), -1, 32)
    largest = np.maximum(np.abs(spans).max(axis=-1, keepdims=True), 1e-30)
    return (np.rint(spans * (127 / largest)) * (largest / 127)).reshape(vectors.shape)


def errors(found, expected):
    """Returns each row's relative error."""
    usable = np.isfinite(expected[0])
    assert (found[:, ~usable] == -np.inf).all()
    found, expected = found[:, usable], expected[:, usable]
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


class RoundingOps(ReferenceOps):
    def _times(self, weight, vectors):
        return super()._times(weight, vectors if weight.type in FLOAT_TYPES else rounded(vectors))


class ReferenceBackend:
    """It takes one step at a time, of plain token ids."""

    def __init__(self, ops=ReferenceOps):
        self._ops = ops

    def compile(self, forward, capacity, drafter=None):
        self._forward, self._pages = forward, capacity.kv_tokens // PAGE_TOKENS
        slots = capacity.state_slots or 2 * capacity.sequences
        inventory = Inventory()
        forward(inventory)
        self._matrices = inventory.matrices
        self._layout = CacheLayout(self._pages, state_slots=slots * bool(inventory.delta_nets))
        self._states = new_state_cache(inventory.delta_nets, slots)
        self._cache = new_kv_cache(inventory.attentions, self._pages, capacity.kv_type)

    def upload(self):
        self._decoded = {matrix: list(decode_tiles(matrix)) for matrix in self._matrices}

    def warm_up(self):
        return self._layout

    def submit(self, step):
        self._step = step
        self._logits = self._forward(self._ops(step, self._cache, self._decoded, self._states))

    def collect(self):
        return propose(self._logits, self._step.sampling)

    def logits(self):
        return self._logits

    def close(self):
        pass
