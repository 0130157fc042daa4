"""The operations on a GPU: each records the launches that compute it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import DeviceError
from ggufleet.sampling import CANDIDATES, GREEDY_BELOW, MAX_ALTERNATIVES
from ggufleet_kernels.cuda import layout
from ggufleet_kernels.cuda.attention import attend, qkv
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.delta_net import delta_net
from ggufleet_kernels.cuda.experts import mix, mix_beside
from ggufleet_kernels.cuda.inputs import step_words
from ggufleet_kernels.cuda.layout import HEADROOM, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Buffer, Kernel, Within
from ggufleet_kernels.draft_passes import guess_places
from ggufleet_kernels.weights import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Floats,
    LayerEmbeddings,
    Matrix,
    Norm,
    ParallelExperts,
)

_SLICE = 8192  # logits for a block of summarize.cu, or a multiple of it
_MOST_SLICES = 1024 // MAX_ALTERNATIVES  # select.cu has a thread for each slice's alternatives


class Recorder:
    """Ops that add to `graph.launches`. Run those in order to compute the step."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self._storage = graph.storage

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Value:
        graph = self.graph
        x, residual = graph.residual(next_norm, None)
        kernel = Kernel.of("embed", FORMAT=table.type.name, SCALE=scale, **graph.activations)
        arguments = *self._tokens(), self._storage.matrix(table), *residual
        graph.launch("embed", kernel, (graph.rows, 1, 1), 1024, arguments)
        return x

    def qkv(self, x: Value, attention: Attention) -> Value:
        return qkv(self.graph, x, attention)

    def attend(self, q: Value, attention: Attention) -> Value:
        return attend(self.graph, q, attention)

    def delta_net(self, x: Value, layer: DeltaNet) -> Value:
        return delta_net(self.graph, x, layer)

    def gate_up(self, x: Value, gate: Matrix, up: Matrix, activation: Activation = "silu") -> Value:
        out = self._storage.activations("hidden", gate.rows, 2)
        self.graph.matmul("gate_up", x, (gate, up), "GATED", (out,), {"ACTIVATION": activation})
        return Value(out, gate.rows, HEADROOM)

    def project(
        self,
        x: Value,
        inputs: Value,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> Value:
        if self.graph.tail and weight is self.graph.tail.projection:
            self.graph, x, inputs = self.graph.gather(x, inputs, with_stream=True)
        graph, label = self.graph, f"project {weight.columns}"
        new, residual = graph.residual(next_norm, x)
        biases = None
        if bias is not None:
            factor = 1.0 if post_norm else scale
            biases = self._storage.constant("bias", weight, lambda: bias * np.float32(factor))
        if post_norm is None:
            inputs = Value(inputs.buffer, inputs.columns, inputs.scale * scale, x.stats)
            defines = {"BIASED": bias is not None, "OUTPUT_SCALE": output_scale}
            graph.matmul(label, inputs, (weight,), "RESIDUAL", (*residual, biases), defines)
            return new
        floats = self._storage.activations("floats", weight.rows, 4)
        graph.matmul(label, inputs, (weight,), "FLOATS", (biases, floats))
        kernel = Kernel.of(
            "add_normed",
            EPSILON=post_norm.epsilon,
            SCALE=scale,
            OUTPUT_SCALE=output_scale,
            **graph.activations,
        )
        arguments = floats, graph.gain(post_norm), *residual
        graph.launch("add_normed", kernel, (graph.rows, 1, 1), 1024, arguments)
        return new

    def experts(self, x: Value, experts: Experts, next_norm: Norm, scale: float = 1.0) -> Value:
        return mix(self.graph, x, experts, next_norm, scale)

    def parallel_experts(
        self,
        x: Value,
        hidden: Value,
        down: Matrix,
        block: ParallelExperts,
        next_norm: Norm,
        output_scale: float = 1.0,
    ) -> Value:
        dense = self._storage.activations("floats", down.rows, 4)
        self.graph.matmul(f"project {down.columns}", hidden, (down,), "FLOATS", (None, dense))
        return mix_beside(self.graph, x, dense, block, next_norm, output_scale)

    def embed_layers(self, table: Matrix, scale: float, embeddings: LayerEmbeddings) -> Value:
        graph, storage, projection = self.graph, self._storage, embeddings.projection
        size = len(embeddings.norm.gain)
        if size % 4:
            raise DeviceError(
                f"this model's layers have embeddings of {size}; the CUDA kernels take multiples "
                "of 4; use --device cpu"
            )
        x = self.embed(table, storage.unit_norm, scale)
        x = replace(x, scale=embeddings.projection_scale, epsilon=None)
        out = storage.activations("layer embeddings", projection.rows, 4)
        graph.matmul("embed_layers", x, (projection,), "FLOATS", (None, out), {"UNNORMED": 1})
        kernel = Kernel.of(
            "embed_layers",
            FORMAT=embeddings.table.type.name,
            LAYERS=projection.rows // size,
            SIZE=size,
            TABLE_SCALE=embeddings.table_scale,
            EPSILON=embeddings.norm.epsilon,
        )
        _, tokens = self._tokens()
        arguments = tokens, storage.matrix(embeddings.table), graph.gain(embeddings.norm), out
        graph.launch("embed_layers", kernel, (graph.rows, 1, 1), 1024, arguments)
        return Value(out, projection.rows)

    def gate_embedding(self, x: Value, gate: Matrix, embeddings: Value, layer: int) -> Value:
        out = self._storage.activations("hidden", gate.rows, 2)
        arguments = Within(embeddings.buffer, 4 * layer * gate.rows), out
        defines = {"UNNORMED": 1, "SIZE": gate.rows, "ROW_SIZE": round_up(embeddings.columns, TILE)}
        x = replace(x, epsilon=None)
        self.graph.matmul("gate_embedding", x, (gate,), "EMBEDDING_GATE", arguments, defines)
        return Value(out, gate.rows, HEADROOM)

    def logits(
        self,
        x: Value,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> Value:
        graph, storage = self.graph, self._storage
        if not graph.only_sampled:
            graph, stream, inputs = graph.gather(x, x, with_stream=False)
            x = replace(stream, buffer=inputs.buffer)
        mask = storage.constant("usable tokens", weight, lambda: usable.astype(np.float32))
        out = storage.scratch("logits", storage.capacity.samples * mask.nbytes)
        defines = {"SOFTCAP": softcap} if softcap else {}
        graph.matmul("logits", replace(x, scale=scale), (weight,), "LOGITS", (mask, out), defines)
        return Value(out, weight.rows)

    def select(self, logits: Value) -> None:
        """Fills `storage.proposals`."""
        storage, tokens = self._storage, round_up(logits.columns, TILE)
        size = _SLICE * ceil_div(tokens, _SLICE * _MOST_SLICES)
        slices, most = ceil_div(tokens, size), storage.capacity.samples
        storage.scratch("step", 4 * step_words(storage.cache_shape, tokens))
        defines = {
            "TOKENS": tokens,
            "SLICE": size,
            "ALTERNATIVES": MAX_ALTERNATIVES,
            "GREEDY_BELOW": GREEDY_BELOW,
        }
        rows = (
            logits.buffer,
            storage.scratch("adjusted logits", logits.buffer.nbytes),
            storage.scratch("logit slices", most * slices * (24 + 8 * MAX_ALTERNATIVES)),
        )
        graph, (guesses, inputs) = self.graph, self._tokens()
        kernel = Kernel.of("summarize", THREADS=256, **defines)
        graph.launch("select", kernel, (slices, graph.sequences, 1), 256, (*rows, inputs))
        kernel = Kernel.of("select", THREADS=1024, CANDIDATES=CANDIDATES, **defines)
        arguments = *rows, guesses, storage.proposals
        graph.launch("select", kernel, (graph.sequences, 1, 1), 1024, arguments)

    def _tokens(self) -> tuple[Buffer, Buffer]:
        """The last step's guesses followed by this step's drafts, and its input tokens."""
        guesses = self._storage.scratch("guesses", 4 * guess_places(self._storage.capacity))
        return guesses, self._storage.scratch("input tokens", 4 * self._storage.rows)


def repack_kernel(matrix: Matrix) -> Kernel:
    return Kernel.of("repack", **layout.repack_defines(matrix))
