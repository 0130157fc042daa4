"""The reference's KV cache, and the q8_0 format that both back ends share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.weights import Attention, Floats

KV_BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("codes", "i1", KV_BLOCK)])

KvCache = Mapping[Attention, NDArray[Any]]
"""For each layer, [slot, (K, V), KV head, element]. A slot is `page * PAGE_TOKENS + offset`.

The elements are fp16, or else the last axis counts Q8_0 blocks.
"""


def new_kv_cache(attentions: Sequence[Attention], pages: int, kv_type: KvType = "f16") -> KvCache:
    """Returns an empty cache, whose memory is committed only as its pages are written."""
    item, width = (Q8_0, KV_BLOCK) if kv_type == "q8_0" else (np.dtype(np.float16), 1)
    return {
        layer: np.zeros((pages * PAGE_TOKENS, 2, layer.kv_heads, layer.head_size // width), item)
        for layer in attentions
    }


def encode_kv(heads: Floats, item: np.dtype[Any]) -> NDArray[Any]:
    """Converts [..., element] to the form in which a cache of `item`s stores it."""
    if item != Q8_0:
        return heads.astype(item)
    blocks = heads.reshape(*heads.shape[:-1], -1, KV_BLOCK)
    stored = np.empty(blocks.shape[:-1], Q8_0)
    stored["scale"] = np.abs(blocks).max(axis=-1) / np.float32(127)
    with np.errstate(all="ignore"):  # under a scale of 0 or NaN, the codes do not matter
        codes = np.rint(blocks / stored["scale"][..., None])
    stored["codes"] = np.nan_to_num(codes).clip(-127, 127)
    return stored


def decode_kv(stored: NDArray[Any]) -> Floats:
    if stored.dtype != Q8_0:
        return stored.astype(np.float32)
    blocks: Floats = stored["scale"].astype(np.float32)[..., None] * stored["codes"]
    return blocks.reshape(*stored.shape[:-1], -1)
