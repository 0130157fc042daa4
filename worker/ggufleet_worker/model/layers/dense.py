"""The dense feed-forward block: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Activation, Matrix, Norm
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.source import Source


@dataclass(frozen=True)
class DenseSpec:
    width: int  # of the hidden layer
    activation: Activation = "silu"
    fused: bool = False  # ffn_up holds the gate's rows and then its own


@dataclass(frozen=True, eq=False)
class DenseBlock:
    norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    update: Update

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        hidden = ops.gate_up(x, self.gate, self.up, self.activation)
        return self.update.project(ops, x, hidden, self.down, next_norm)


def read_dense(layer: Source, activation: Activation = "silu", fused: bool = False) -> DenseSpec:
    return DenseSpec(layer.count("feed_forward_length"), activation, fused)


def load_dense(layer: Source, spec: DenseSpec, norm: Norm, update: Update) -> DenseBlock:
    if spec.fused:
        gate, up = layer.matrices("ffn_up", layer.width, ffn_gate=spec.width, ffn_up=spec.width)
    else:
        gate, up = (layer.matrix(name, spec.width, layer.width) for name in ("ffn_gate", "ffn_up"))
    down = layer.matrix("ffn_down", layer.width, spec.width)
    return DenseBlock(norm, gate, up, down, spec.activation, update)
