"""The launches of a Gated DeltaNet layer. src/delta_rule.cuh says how they compute it."""

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet.step import STATE_RING
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.program import Buffer, Define, Kernel
from ggufleet_kernels.weights import DeltaNet

_LANES = 8  # that share a column of state
_LONG_LANE_COLUMNS = 2
_CONVOLVERS = 256
_LONG_UNROLL = 4


def slot_bytes(layer: DeltaNet) -> int:
    """The size of one sequence's state in this layer, with its ring."""
    inputs = sum(round_up(matrix.rows, TILE) for matrix in (layer.qkv, layer.beta, layer.alpha))
    return 4 * layer.heads * layer.head_size**2 + 2 * STATE_RING * inputs


def delta_net(graph: GraphBuilder, x: Value, layer: DeltaNet) -> Value:
    storage, size = graph.storage, layer.head_size
    if size not in (32, 64, 128):
        raise DeviceError(
            f"this model's DeltaNet has heads of {size}; the CUDA kernels take 32, 64 and 128; "
            "use --device cpu"
        )
    matrices = layer.qkv, layer.beta, layer.alpha, layer.gate
    projections = storage.activations(
        "projections", sum(round_up(m.rows, TILE) for m in matrices), 2
    )
    graph.matmul("delta inputs", x, matrices, "FP16", (projections,))

    out = storage.activations("attended", layer.gate.rows, 2)
    arguments = (
        projections,
        storage.state(layer, slot_bytes(layer)),
        storage.constant("convolution", layer, lambda: layer.conv.T),
        storage.constant("decay", layer, lambda: np.stack([layer.decay_rate, layer.decay_bias], 1)),
        graph.gain(layer.norm),
        out,
    )
    defines: dict[str, Define] = {
        "HEAD_SIZE": size,
        "HEADS": layer.heads,
        "KEY_HEADS": layer.key_heads,
        "EPSILON": layer.norm.epsilon,
        "SLOT_BYTES": slot_bytes(layer),
        **graph.activations,
    }
    _short_runs(graph, layer, defines, arguments)
    if not graph.decoding:
        _long_runs(graph, layer, defines, arguments)
    return Value(out, layer.gate.rows)


def _short_runs(
    graph: GraphBuilder, layer: DeltaNet, defines: dict[str, Define], arguments: tuple[Buffer, ...]
) -> None:
    # A few sequences are bound by latency, so a head then gets twice the threads.
    resident, lane_columns = (1, 2) if graph.sequences <= 8 else (2, 4)
    places = resident * graph.target.multiprocessors
    kernel = Kernel.of(
        "delta_short",
        COLUMNS=layer.head_size,
        LANE_COLUMNS=lane_columns,
        RESIDENT=resident,
        **defines,
    )
    grid = min(graph.sequences * layer.heads, places), 1, 1
    threads = layer.head_size // lane_columns * _LANES
    graph.launch("delta short runs", kernel, grid, threads, arguments)


def _long_runs(
    graph: GraphBuilder, layer: DeltaNet, defines: dict[str, Define], arguments: tuple[Buffer, ...]
) -> None:
    target, width = graph.target, layer.gate.rows
    # One prompt should reach as many multiprocessors as it can, in one wave.
    columns = min(32 if width <= 32 * target.multiprocessors else 64, layer.head_size)
    defines = defines | {"COLUMNS": columns, "LANE_COLUMNS": _LONG_LANE_COLUMNS}
    arguments = *arguments, graph.storage.activations("delta results", width, 4)
    # Claiming all of the shared memory keeps two blocks from crowding one multiprocessor.
    shared = target.shared_per_block
    length = 48 if shared > 200 * 1024 else 24  # positions in a stretch
    kernel = Kernel.of(
        "delta_long",
        CONVOLVERS=_CONVOLVERS,
        LENGTH=length,
        UNROLL=_LONG_UNROLL,
        SHARED_BYTES=shared,
        **defines,
    )
    threads = _CONVOLVERS + columns // _LONG_LANE_COLUMNS * _LANES
    graph.launch(
        "delta long runs", kernel, (target.multiprocessors, 1, 1), threads, arguments, shared
    )
    grid = 4 * target.multiprocessors, 1, 1
    graph.launch("delta finish", Kernel.of("delta_finish", **defines), grid, 256, arguments)
