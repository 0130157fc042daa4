"""A mixture of experts as a layer's feed-forward block."""

from dataclasses import dataclass, replace

import numpy as np

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Activation, Experts, Matrix, Norm, SharedExpert
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.source import Source


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    used: int  # by each token
    width: int  # of an expert's hidden layer
    activation: Activation = "silu"
    shared_width: int = 0  # of the expert that every token takes, if there is one
    shared_gate: bool = False  # the shared expert has a router of its own
    biases: bool = False  # on the router and on each expert's matrices
    scales: bool = False  # each expert's result is multiplied by a number of its own


@dataclass(frozen=True, eq=False)
class ExpertsBlock:
    norm: Norm
    experts: Experts
    update: Update  # only its scale applies

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        return ops.experts(x, self.experts, next_norm, self.update.scale)


def read_experts(layer: Source) -> ExpertsSpec:
    count, used = layer.count("expert_count"), layer.count("expert_used_count")
    if used > count:
        raise layer.error(f"it routes each token to {used} experts, but has only {count}")
    # Mixtral's and Granite's files give an expert's width under the dense block's key.
    width = layer.optional_count("expert_feed_forward_length") or layer.count("feed_forward_length")
    shared_width = layer.optional_count("expert_shared_feed_forward_length")
    return ExpertsSpec(count, used, width, shared_width=shared_width)


def load_experts(layer: Source, spec: ExpertsSpec) -> Experts:
    if layer.has_tensor("ffn_gate.0.weight"):
        raise layer.error(
            "it has a tensor for each expert, as files had before April 2024, and needs them "
            "merged into ffn_gate_exps and so on; download a newer file or convert the model again"
        )
    count, width = spec.count, layer.width
    gate, up = _load_gate_and_up(layer, spec)
    experts = Experts(
        router=layer.matrix("ffn_gate_inp", count, width),
        gate=gate,
        up=up,
        down=layer.matrix("ffn_down_exps", width, spec.width, count),
        used=spec.used,
        activation=spec.activation,
        shared=_load_shared_expert(layer, spec) if spec.shared_width else None,
        scales=layer.floats("ffn_down_exps.scale", count) if spec.scales else None,
    )
    if not spec.biases:
        return experts
    biases = (
        layer.floats("ffn_gate_exps.bias", count, spec.width),
        layer.floats("ffn_up_exps.bias", count, spec.width),
        layer.floats("ffn_down_exps.bias", count, width),
    )
    return replace(experts, router_bias=layer.floats("ffn_gate_inp.bias", count), biases=biases)


def _load_gate_and_up(layer: Source, spec: ExpertsSpec) -> list[Matrix]:
    if not layer.has_tensor("ffn_gate_up_exps.weight"):
        names = "ffn_gate_exps", "ffn_up_exps"
        return [layer.matrix(name, spec.width, layer.width, spec.count) for name in names]
    both = layer.matrix("ffn_gate_up_exps", 2 * spec.width, layer.width, spec.count)
    rows = np.arange(both.rows).reshape(spec.count, 2, spec.width)
    return [
        replace(both, name=f"{both.name}[{name}]", order=rows[:, half].ravel())
        for half, name in enumerate(["gate", "up"])
    ]


def _load_shared_expert(layer: Source, spec: ExpertsSpec) -> SharedExpert:
    return SharedExpert(
        gate=layer.matrix("ffn_gate_shexp", spec.shared_width, layer.width),
        up=layer.matrix("ffn_up_shexp", spec.shared_width, layer.width),
        down=layer.matrix("ffn_down_shexp", layer.width, spec.shared_width),
        router=layer.matrix("ffn_gate_inp_shexp", 1, layer.width) if spec.shared_gate else None,
    )
