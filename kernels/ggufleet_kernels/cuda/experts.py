"""The launches of a mixture of experts, and how its grouped matmuls are cut into blocks."""

import math
from dataclasses import replace

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.cuda import layout
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.cpu_experts import run_on_cpu
from ggufleet_kernels.cuda.layout import CHUNK, PANEL_ROWS, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Buffer, Define, Kernel
from ggufleet_kernels.cuda.tiling import FEW_ROWS
from ggufleet_kernels.weights import Experts, Floats, Matrix, Norm, ParallelExperts

_WARP = 32  # a lane of route.cu holds each of a row's experts
_MEMBER_BYTES = 16
_DEEPEST_RING = 16


def mix(graph: GraphBuilder, x: Value, experts: Experts, next_norm: Norm, scale: float) -> Value:
    results, routes = _run_experts(graph, x, x, experts)
    new, residual = graph.residual(next_norm, x)
    tiles = ceil_div(x.columns, TILE)
    defines = graph.finishing(Value(results, x.columns, scale), "RESIDUAL", routes, tiles)
    kernel = Kernel.of("combine", BIASED=False, OUTPUT_SCALE=1.0, **defines)
    grid = 1, ceil_div(graph.rows, 16), tiles
    graph.launch("experts' sum", kernel, grid, 256, (results, x.stats, *residual, None))
    return new


def mix_beside(
    graph: GraphBuilder,
    x: Value,
    dense: Buffer,
    block: ParallelExperts,
    next_norm: Norm,
    output_scale: float,
) -> Value:
    """`dense` holds the dense block's result, as floats."""
    storage, grid = graph.storage, (graph.rows, 1, 1)
    copies, arguments = [], [storage.residual, x.stats]
    for name, norm in ("router input", block.router_norm), ("experts' input", block.input_norm):
        copies.append(
            replace(x, buffer=storage.activations(name, x.columns, 2), epsilon=norm.epsilon)
        )
        arguments += graph.gain(norm), copies[-1].buffer
    graph.launch("regain", Kernel.of("regain", **graph.activations), grid, 1024, arguments)

    results, routes = _run_experts(graph, copies[0], copies[1], block.experts)
    new, residual = graph.residual(next_norm, x)
    kernel = Kernel.of(
        "add_branches",
        ROUTES=routes,
        DENSE_EPSILON=block.dense_norm.epsilon,
        MIXTURE_EPSILON=block.mixture_norm.epsilon,
        EPSILON=block.post_norm.epsilon,
        OUTPUT_SCALE=output_scale,
        **graph.activations,
    )
    branches = dense, graph.gain(block.dense_norm), results, graph.gain(block.mixture_norm)
    graph.launch(
        "experts' sum", kernel, grid, 1024, (*branches, graph.gain(block.post_norm), *residual)
    )
    return new


def _run_experts(
    graph: GraphBuilder, router_input: Value, x: Value, experts: Experts
) -> tuple[Buffer, int]:
    """Returns [row, route, output], each route's weighted result in floats, and how many routes."""
    storage, routes = graph.storage, _routes(experts)
    logits = _router_logits(graph, router_input, experts)
    if storage.mailbox and experts in storage.mailbox.mixtures:
        return run_on_cpu(graph, storage.mailbox, x, logits, experts), 1
    if routes > _WARP:
        raise DeviceError(
            f"this model runs {routes} experts for each token; the CUDA kernels take up to "
            f"{_WARP}; use --device cpu"
        )
    tokens = _bucket_tokens(graph, experts)
    routing = {
        "EXPERTS": experts.count,
        "USED": experts.used,
        "ROUTES": routes,
        "TOKENS": tokens,
        "BUCKETS": _most_buckets(graph.rows, tokens, experts),
    }
    buckets = storage.scratch("buckets", routing["BUCKETS"] * (1 + tokens) * _MEMBER_BYTES)
    _route(graph, logits.buffer, x, experts, routing, buckets)

    widths = _hidden_widths(experts)
    each_row = routes * round_up(max(widths), CHUNK) * 2
    hidden = storage.scratch(f"experts' hidden {routes} {widths}", storage.rows * each_row)
    results = graph.partials(graph.rows, routes, ceil_div(x.columns, TILE))
    _multiply(graph, experts, routing, (buckets, x.buffer, hidden), down=False)
    _multiply(graph, experts, routing, (buckets, hidden, results), down=True)
    return results, routes


def _router_logits(graph: GraphBuilder, inputs: Value, experts: Experts) -> Value:
    """Returns rows of floats: the router's logits and, from the next tile on, any shared one's."""
    storage, shared_router = graph.storage, experts.shared.router if experts.shared else None
    routers = [experts.router, *filter(None, [shared_router])]
    columns = sum(round_up(matrix.rows, TILE) for matrix in routers)
    logits, bias = storage.activations("router logits", columns, 4), None
    if (added := experts.router_bias) is not None:
        bias = storage.constant("bias", experts, lambda: np.pad(added, (0, columns - len(added))))
    graph.matmul("router", inputs, routers, "FLOATS", (bias, logits))
    return Value(logits, columns)


def _route(
    graph: GraphBuilder,
    logits: Buffer,
    x: Value,
    experts: Experts,
    routing: dict[str, int],
    buckets: Buffer,
) -> None:
    storage, scales = graph.storage, None
    if (factors := experts.scales) is not None:
        scales = storage.constant("scales", experts, lambda: factors)
    warps = min(graph.rows, _WARP)
    kernel = Kernel.of(
        "route",
        WARPS=warps,
        ONE_BLOCK=graph.rows == warps,
        SHARED_ROUTER=bool(experts.shared and experts.shared.router),
        SCALED=scales is not None,
        EPSILON=x.epsilon or 0.0,
        **routing,
        **graph.activations,
    )
    members = storage.scratch("members", graph.rows * routing["ROUTES"] * _MEMBER_BYTES)
    arguments = logits, scales, x.stats, members, graph.counters(1), buckets
    graph.launch("route", kernel, (ceil_div(graph.rows, warps), 1, 1), _WARP * warps, arguments)


def _multiply(
    graph: GraphBuilder,
    experts: Experts,
    routing: dict[str, int],
    buffers: tuple[Buffer, Buffer, Buffer],
    down: bool,
) -> None:
    storage, target, tokens = graph.storage, graph.target, routing["TOKENS"]
    shared = experts.shared or experts
    matrices = [
        m
        for each in (experts, shared)
        for m in ((each.down,) * 2 if down else (each.gate, each.up))
    ]
    biases: list[Buffer | None] = [None, None]
    if experts.biases:
        values = [experts.biases[2]] * 2 if down else experts.biases[:2]
        biases = [
            _bias(graph, matrix, each) for matrix, each in zip(matrices, values, strict=False)
        ]

    stage = CHUNK * 2 * tokens + TILE * max(map(layout.chunk_bytes, matrices)) + 16
    exchange = 1024 * (1 if down else tokens // 4)
    can_pair = tokens <= (
        32 if target.hopper else 16
    ) and 3 * stage + exchange <= target.shared_each(2)
    resident = 2 if can_pair else 1
    room = target.shared_each(resident)
    threads = 320 if target.hopper and tokens <= 32 else 352
    hidden, shared_hidden = _hidden_widths(experts)
    defines: dict[str, Define] = {f"FORMAT_{i}": m.type.name for i, m in enumerate(matrices)}
    kernel = Kernel.of(
        "experts",
        DOWN=down,
        HIDDEN=hidden,
        SHARED_HIDDEN=shared_hidden,
        ACTIVATION=experts.activation,
        BIASED=bool(experts.biases),
        STAGES=min((room - exchange) // stage, _DEEPEST_RING),
        THREADS=threads,
        RESIDENT=resident,
        SHARED_BYTES=room,
        HOPPER=target.hopper,
        USE_WGMMA=target.hopper and tokens > FEW_ROWS,
        **defines,
        **routing,
        **graph.activations,
    )
    buckets, inputs, out = buffers
    arguments = buckets, inputs, *map(storage.matrix, matrices), *biases, out
    grid = resident * target.multiprocessors, 1, 1
    graph.launch(
        "experts' down" if down else "experts' gate_up", kernel, grid, threads, arguments, room
    )


def _bias(graph: GraphBuilder, matrix: Matrix, values: Floats) -> Buffer:
    padding = (0, 0), (0, -values.shape[1] % PANEL_ROWS)
    return graph.storage.constant("bias", matrix, lambda: np.pad(values, padding))


def _routes(experts: Experts) -> int:
    return experts.used + bool(experts.shared)


def _hidden_widths(experts: Experts) -> tuple[int, int]:
    return experts.down.columns, experts.shared.down.columns if experts.shared else 0


def _bucket_tokens(graph: GraphBuilder, experts: Experts) -> int:
    """Wide enough that few experts need a second bucket, which unpacks their weights again."""
    mean = graph.rows * experts.used / experts.count
    wanted = min(math.ceil(mean + 3 * math.sqrt(mean)), graph.rows)
    return min(max(8, 1 << (wanted - 1).bit_length()), 128 if graph.target.hopper else 64)


def _most_buckets(rows: int, tokens: int, experts: Experts) -> int:
    chosen = rows * experts.used
    started = min(experts.count, chosen)
    return started + (chosen - started) // tokens + bool(experts.shared) * ceil_div(rows, tokens)
