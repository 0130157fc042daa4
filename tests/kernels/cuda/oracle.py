"""A model's logits in float32, by the reference operations but at the speed of BLAS."""

import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np

from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.reference.delta_net import new_state_cache
from ggufleet_kernels.reference.ops import ReferenceOps
from tests.driver import Tables, make_step


class _FloatCache(dict):
    """Stores nothing as fp16, and makes each layer's room when it is first asked for."""

    def __init__(self, slots):
        self.slots = slots

    def __missing__(self, layer):
        self[layer] = np.zeros((self.slots, 2, layer.kv_heads, layer.head_size), np.float32)
        return self[layer]


class _Ops(ReferenceOps):
    def attend(self, q, attention):
        def part(top):
            own = q[top : top + 64]
            step = make_step([(range(len(own)), top, self._step.pages)])
            return ReferenceOps(step, self._cache).attend(own, attention)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.vstack(list(pool.map(part, range(0, len(q), 64))))

    def _times(self, weight, vectors):
        def part(top):
            return vectors @ gguf.dequantize(weight.read(slice(top, top + 256)), weight.type).T

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.hstack(list(pool.map(part, range(0, weight.rows, 256))))


def exact_logits(model, tokens, first=0):
    """[position, token], from position `first` on."""
    pages = np.arange(-(-len(tokens) // PAGE_TOKENS))
    inventory = Inventory()
    model.forward(inventory)
    step = make_step(
        [(tokens, 0, Tables({None: pages.tolist()}, slot=0))], range(first, len(tokens))
    )
    cache, states = _FloatCache(len(pages) * PAGE_TOKENS), new_state_cache(inventory.delta_nets, 1)
    return model.forward(_Ops(step, cache, states=states))
