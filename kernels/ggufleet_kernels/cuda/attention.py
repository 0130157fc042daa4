"""The launches of an attention layer."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from ggufleet_kernels.cuda.attention_tasks import SEGMENT, most_parts
from ggufleet_kernels.cuda.attention_tiling import tile_attention
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import TILE, ceil_div
from ggufleet_kernels.cuda.program import Buffer, Define, Kernel
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.weights import Attention, Floats


def qkv(graph: GraphBuilder, x: Value, attention: Attention) -> Value:
    """The result is Q, followed in each row by the gate's sigmoids if the attention has a gate."""
    storage, size, matrices = graph.storage, attention.head_size, attention.matrices
    rope = rope_table(storage, attention)
    columns = attention.q.rows * (2 if attention.gate else 1)
    q = Value(storage.activations("queries", columns, 2), columns)
    bias = gains = unnormed = None
    if (values := attention.bias) is not None:
        bias = storage.constant("bias", attention, lambda: pad_bias(values, attention))

    norms = [*filter(None, (*(attention.head_norms or ()), attention.value_norm))]
    normed = list(zip(norms[:1] if attention.kv_source else norms, matrices, strict=False))
    if normed:
        parts = [np.resize(norm.gain, matrix.rows) for norm, matrix in normed]
        gains = storage.constant("head gains", attention, lambda: pad_parts(parts))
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
    tiling = tile_attention(attention, storage.capacity.kv_type, graph.rows, graph.decoding, target)
    kernel = Kernel.of(
        tiling.kernel,
        **tiling.defines,
        SHARED_BYTES=tiling.shared_bytes,
        SEGMENT=SEGMENT,
        ONLY_SAMPLED=graph.tail is not None and attention is graph.tail.mixer,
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
    part_bytes = attention.heads * (size + 4) * 4
    arguments = [
        *(storage.cache(attention), storage.progress, q.buffer, sinks, out),
        storage.scratch("attention parts", parts * part_bytes),
        graph.counters(parts * attention.kv_heads),
    ]
    if tiling.kernel == "attention":
        arguments.append(graph.handed(int(tiling.defines["FEW_TASKS"]) * part_bytes))
    grid = tiling.resident * target.multiprocessors, 1, 1
    graph.launch("attention", kernel, grid, tiling.threads, arguments, tiling.shared_bytes)
    return Value(out, attention.q.rows)


def rope_table(storage: Storage, attention: Attention) -> Buffer:
    rope, size, context = attention.rope, attention.head_size, storage.capacity.context

    def make() -> Floats:
        return rope.table(np.arange(context, dtype=np.int32), size)

    return storage.deferred("RoPE table", (rope, size), context * size, make)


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


def pad_bias(bias: Floats, attention: Attention) -> Floats:
    q_rows, k_rows = attention.q.rows, attention.k.rows
    parts = [bias[:q_rows]] if attention.kv_source else np.split(bias, [q_rows, q_rows + k_rows])
    return pad_parts([*parts, np.zeros(q_rows if attention.gate else 0, np.float32)])


def pad_parts(parts: Sequence[Floats]) -> Floats:
    return np.concatenate([np.pad(part, (0, -len(part) % TILE)) for part in parts])
