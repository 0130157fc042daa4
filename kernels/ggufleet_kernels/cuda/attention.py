"""The launches of an attention layer, and how its kernel is cut into blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.cache_shape import head_page_bytes
from ggufleet_kernels.cuda.attention_tasks import SEGMENT, most_parts
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import TILE, ceil_div
from ggufleet_kernels.cuda.program import Define, Kernel, Target
from ggufleet_kernels.cuda.tiling import FEW_ROWS
from ggufleet_kernels.weights import Attention, Floats

_SLICE = 256  # the most of a head that src/heads.cuh caches in one piece


@dataclass(frozen=True)
class AttentionTiling:
    decoding: bool
    wgmma: bool
    slots: int
    resident: int
    shared_bytes: int


def qkv(graph: GraphBuilder, x: Value, attention: Attention) -> Value:
    """The result is Q, followed in each row by the gate's sigmoids if the attention has a gate."""
    storage, size, matrices = graph.storage, attention.head_size, attention.matrices
    context = storage.capacity.context
    rope = storage.constant(
        "RoPE table",
        (attention.rope, size),
        lambda: attention.rope.table(np.arange(context, dtype=np.int32), size),
    )
    columns = attention.q.rows * (2 if attention.gate else 1)
    q = Value(storage.activations("queries", columns, 2), columns)
    bias = gains = unnormed = None
    if (values := attention.bias) is not None:
        bias = storage.constant("bias", attention, lambda: _pad_bias(values, attention))

    norms = [*filter(None, (*(attention.head_norms or ()), attention.value_norm))]
    normed = list(zip(norms[:1] if attention.kv_source else norms, matrices, strict=False))
    if normed:
        parts = [np.resize(norm.gain, matrix.rows) for norm, matrix in normed]
        gains = storage.constant("head gains", attention, lambda: _pad_parts(parts))
        if TILE % size:
            unnormed = storage.activations("floats", gains.nbytes // 4, 4)
    epsilons = zip_longest("QKV", (norm.epsilon for norm in norms), fillvalue=0.0)
    defines = _heads(graph, attention) | {f"{part}_EPSILON": value for part, value in epsilons}
    defines["NORMED_PARTS"] = len(norms)

    heads = q.buffer, storage.cache(attention), rope, gains
    graph.matmul("qkv", x, matrices, "QKV", (bias, unnormed, *heads), defines)
    if unnormed:
        grid = graph.rows, ceil_div(sum(matrix.rows for _, matrix in normed) // size, 4), 1
        kernel = Kernel.of("norm_heads", **defines)
        graph.launch("norm_heads", kernel, grid, 128, (unnormed, *heads))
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
        SINKS=attention.sinks is not None,
        WINDOW=attention.window or 0,
        **_heads(graph, attention),
        **graph.activations,
    )
    out = storage.activations("attended", attention.q.rows, 2)
    sinks = None
    if (logits := attention.sinks) is not None:
        sinks = storage.constant("sinks", attention, lambda: logits)
    parts = most_parts(storage.capacity)
    arguments = (
        *(storage.cache(attention), storage.progress, q.buffer, sinks, out),
        storage.scratch("attention parts", parts * attention.heads * (size + 4) * 4),
        graph.counters(parts * attention.kv_heads),
    )
    grid = tiling.resident * target.multiprocessors, 1, 1
    graph.launch("attention", kernel, grid, 128, arguments, tiling.shared_bytes)
    return Value(out, attention.q.rows)


def task_rows(attention: Attention) -> int:
    """How many tokens one block of the attention kernel can take."""
    return _query_rows(attention.head_size) // (attention.heads // attention.kv_heads)


def _query_rows(head_size: int) -> int:
    return 64 if head_size <= _SLICE else 16


def tile_attention(
    head_size: int, group: int, kv_type: KvType, rows: int, decoding: bool, target: Target
) -> AttentionTiling:
    """For `group` query heads to a KV head."""
    if head_size not in (*range(16, _SLICE + 1, 16), 2 * _SLICE) or group > _query_rows(head_size):
        raise DeviceError(
            f"this model has heads of {head_size}, {group} to a KV head; the CUDA kernels take "
            "up to 64 heads of a multiple of 16 up to 256, or up to 16 of 512; use --device cpu"
        )
    decoding = decoding and group <= 16
    # As many as registers allow. A few decoding rows would rather have a deeper ring.
    resident = (3 if head_size <= 64 else 2 if head_size <= 128 else 1) + (
        decoding and rows > FEW_ROWS
    )
    width = min(head_size, _SLICE)
    narrow = decoding or head_size > width
    queries = 0 if decoding and head_size == width else 2 * _query_rows(head_size) * head_size
    widened = (kv_type != "f16") * 4 * head_page_bytes(width, "f16")
    fixed, exchange = queries + widened, 4096 * narrow  # the second is static
    slot = 4 * head_page_bytes(width, kv_type)
    slots = max(2, min(6, (target.shared_each(resident) - fixed - exchange) // slot))
    wgmma = target.hopper and not narrow and head_size.bit_count() == 1
    return AttentionTiling(decoding, wgmma, slots, resident, fixed + slots * slot)


def _heads(graph: GraphBuilder, attention: Attention) -> dict[str, Define]:
    """The macros of src/heads.cuh."""
    storage = graph.storage
    return {
        "HEAD_SIZE": attention.head_size,
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "WRITES_KV": attention.kv_source is None,
        "OUTPUT_GATE": attention.gate is not None,
        "KV_Q8": storage.capacity.kv_type == "q8_0",
        "PAGE_STRIDE": storage.cache_shape.page_stride(attention),
        "CACHE_GROUP": storage.cache_shape.windows.index(attention.window),
    }


def _pad_bias(bias: Floats, attention: Attention) -> Floats:
    q_rows, k_rows = attention.q.rows, attention.k.rows
    parts = [bias[:q_rows]] if attention.kv_source else np.split(bias, [q_rows, q_rows + k_rows])
    return _pad_parts([*parts, np.zeros(q_rows if attention.gate else 0, np.float32)])


def _pad_parts(parts: Sequence[Floats]) -> Floats:
    return np.concatenate([np.pad(part, (0, -len(part) % TILE)) for part in parts])
