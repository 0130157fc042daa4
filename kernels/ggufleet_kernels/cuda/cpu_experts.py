"""The launches of a mixture whose routed experts the CPU runs. See ../mailbox.py."""

from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import HEADROOM, TILE, ceil_div
from ggufleet_kernels.cuda.program import Buffer, Kernel, Within
from ggufleet_kernels.mailbox import ROW_MULTIPLE, Mailbox
from ggufleet_kernels.weights import Experts


def run_on_cpu(
    graph: GraphBuilder, mailbox: Mailbox, x: Value, logits: Value, experts: Experts
) -> Buffer:
    """Returns [row, output], the mixture's result in floats."""
    storage, shared, grid = graph.storage, experts.shared, (graph.rows, 1, 1)
    signals, asked = storage.mailbox_memory, storage.scratch("layers asked for", 4)
    inputs, host_logits, results = (
        Within(signals, mailbox.offset(field)) for field in ("inputs", "logits", "results")
    )
    defines = graph.activations | {
        "EXPERTS": experts.count,
        "LOGITS": logits.columns,
        "ROW_MULTIPLE": ROW_MULTIPLE,
    }
    kernel = Kernel.of("mailbox_send", EPSILON=x.epsilon or 0.0, **defines)
    own = x.buffer, x.stats, logits.buffer, graph.counters(1), asked
    graph.launch("experts' send", kernel, grid, 1024, (*own, signals, inputs, host_logits))

    shared_results = None
    if shared:  # while the CPU works
        hidden = Value(storage.activations("hidden", shared.up.rows, 2), shared.up.rows, HEADROOM)
        shared_results = storage.activations("shared expert's result", x.columns, 4)
        gated, activation = (shared.gate, shared.up), {"ACTIVATION": experts.activation}
        graph.matmul("shared gate_up", x, gated, "GATED", (hidden.buffer,), activation)
        graph.matmul("shared down", hidden, (shared.down,), "FLOATS", (None, shared_results))

    kernel = Kernel.of("mailbox_wait", ROW_MULTIPLE=ROW_MULTIPLE)
    graph.launch("experts' wait", kernel, (1, 1, 1), 1, (asked, signals))
    out = graph.partials(graph.rows, 1, ceil_div(x.columns, TILE))
    has_router = bool(shared and shared.router)
    kernel = Kernel.of("mailbox_receive", SHARED=bool(shared), SHARED_ROUTER=has_router, **defines)
    graph.launch(
        "experts' receive", kernel, grid, 1024, (results, shared_results, logits.buffer, out)
    )
    return out
