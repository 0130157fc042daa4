"""The launches of an attention layer, and how its kernel is cut into blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.cache_shape import head_page_bytes
from ggufleet_kernels.cuda.attention_tasks import QUERY_ROWS, SEGMENT, most_parts
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Define, Kernel, Target
from ggufleet_kernels.cuda.tiling import FEW_ROWS
from ggufleet_kernels.weights import Attention, Floats, Matrix


@dataclass(frozen=True)
class AttentionTiling:
    decoding: bool
    wgmma: bool
    slots: int
    resident: int
    shared_bytes: int


def qkv(graph: GraphBuilder, x: Value, attention: Attention) -> Value:
    storage, size = graph.storage, attention.head_size
    matrices = attention.q, attention.k, attention.v
    context = storage.capacity.context
    rope = storage.constant(
        "RoPE table",
        (attention.rope, size),
        lambda: attention.rope.table(np.arange(context, dtype=np.int32), size),
    )
    q = Value(storage.activations("queries", attention.q.rows, 2), attention.q.rows)
    heads = q.buffer, storage.cache(attention), rope
    bias = None
    if (values := attention.bias) is not None:
        bias = storage.constant("bias", attention, lambda: _pad_parts(values, matrices))

    if attention.head_norms is None:
        graph.matmul("qkv", x, matrices, "QKV", (bias, *heads), _heads(graph, attention))
        return q
    floats = storage.activations("floats", sum(round_up(m.rows, TILE) for m in matrices), 4)
    graph.matmul("qkv", x, matrices, "FLOATS", (bias, floats))
    q_norm, k_norm = attention.head_norms
    kernel = Kernel.of(
        "norm_heads",
        Q_EPSILON=q_norm.epsilon,
        K_EPSILON=k_norm.epsilon,
        **_heads(graph, attention),
    )
    grid = graph.rows, ceil_div(attention.heads + 2 * attention.kv_heads, 4), 1
    arguments = floats, graph.gain(q_norm), graph.gain(k_norm), *heads
    graph.launch("norm_heads", kernel, grid, 128, arguments)
    return q


def attend(graph: GraphBuilder, q: Value, attention: Attention) -> Value:
    storage, target, size = graph.storage, graph.target, attention.head_size
    group = attention.heads // attention.kv_heads
    kv_type = storage.capacity.kv_type
    tiling = tile_attention(size, group, kv_type, graph.rows, graph.decoding, target)
    kernel = Kernel.of(
        "attention",
        DECODING=tiling.decoding,
        USE_WGMMA=tiling.wgmma,
        SLOTS=tiling.slots,
        RESIDENT=tiling.resident,
        SHARED_BYTES=tiling.shared_bytes,
        SEGMENT=SEGMENT,
        SCALE=attention.scale,
        WINDOW=attention.window or 0,
        **_heads(graph, attention),
        **graph.activations,
    )
    out = storage.activations("attended", q.columns, 2)
    parts = most_parts(storage.capacity)
    arguments = (
        *(q.buffer, storage.cache(attention), out),
        storage.scratch("attention parts", parts * attention.heads * (size + 4) * 4),
        graph.counters(parts * attention.kv_heads),
        storage.progress,
    )
    grid = tiling.resident * target.multiprocessors, 1, 1
    graph.launch("attention", kernel, grid, 128, arguments, tiling.shared_bytes)
    return Value(out, q.columns)


def task_rows(attention: Attention) -> int:
    """How many tokens one block of the attention kernel can take."""
    return QUERY_ROWS // (attention.heads // attention.kv_heads)


def tile_attention(
    head_size: int, group: int, kv_type: KvType, rows: int, decoding: bool, target: Target
) -> AttentionTiling:
    """For `group` query heads to a KV head."""
    if head_size % 16 or head_size > 256 or group > QUERY_ROWS:
        raise DeviceError(
            f"this model has heads of {head_size}, {group} to a KV head; the CUDA kernels take "
            f"multiples of 16 up to 256, and at most {QUERY_ROWS}; use --device cpu"
        )
    decoding = decoding and group <= 16
    # As many as registers allow. A few decoding rows would rather have a deeper ring.
    resident = (3 if head_size <= 64 else 2 if head_size <= 128 else 1) + (
        decoding and rows > FEW_ROWS
    )
    # Tiles of fp16: one for a prompt's queries, and one to widen a quantized cache into.
    fixed = ((not decoding) + (kv_type != "f16")) * 4 * head_page_bytes(head_size, "f16")
    exchange = 4096 * decoding  # static
    slot = 4 * head_page_bytes(head_size, kv_type)
    slots = max(2, min(6, (target.shared_each(resident) - fixed - exchange) // slot))
    wgmma = target.hopper and not decoding and head_size.bit_count() == 1
    return AttentionTiling(decoding, wgmma, slots, resident, fixed + slots * slot)


def _heads(graph: GraphBuilder, attention: Attention) -> dict[str, Define]:
    """The macros of src/heads.cuh."""
    storage = graph.storage
    return {
        "HEAD_SIZE": attention.head_size,
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "KV_Q8": storage.capacity.kv_type == "q8_0",
        "PAGE_STRIDE": storage.cache_shape.page_stride(attention),
        "CACHE_GROUP": storage.cache_shape.windows.index(attention.window),
    }


def _pad_parts(bias: Floats, matrices: Sequence[Matrix]) -> Floats:
    parts = np.split(bias, np.cumsum([matrix.rows for matrix in matrices[:-1]]))
    return np.concatenate([np.pad(part, (0, -len(part) % TILE)) for part in parts])
