"""Gemma 4's feed-forward block, in which a mixture of experts runs beside a dense block."""

from dataclasses import dataclass

import numpy as np

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Norm, ParallelExperts
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.layers.dense import DenseBlock, DenseSpec, load_dense
from ggufleet_worker.model.layers.experts import ExpertsSpec, load_experts
from ggufleet_worker.model.source import Source


@dataclass(frozen=True)
class ParallelExpertsSpec:
    dense: DenseSpec
    experts: ExpertsSpec


@dataclass(frozen=True, eq=False)
class ParallelExpertsBlock:
    dense: DenseBlock
    experts: ParallelExperts

    @property
    def norm(self) -> Norm:
        return self.dense.norm

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        dense = self.dense
        hidden = ops.gate_up(x, dense.gate, dense.up, dense.activation)
        scale = dense.update.output_scale
        return ops.parallel_experts(x, hidden, dense.down, self.experts, next_norm, scale)


def load_parallel_experts(
    layer: Source, spec: ParallelExpertsSpec, norm: Norm, update: Update
) -> ParallelExpertsBlock:
    router_gain = layer.floats("ffn_gate_inp.scale", layer.width) * np.float32(layer.width**-0.5)
    experts = ParallelExperts(
        load_experts(layer, spec.experts),
        router_norm=Norm(router_gain, norm.epsilon),
        input_norm=layer.norm("pre_ffw_norm_2"),
        dense_norm=layer.norm("post_ffw_norm_1"),
        mixture_norm=layer.norm("post_ffw_norm_2"),
        post_norm=layer.norm("post_ffw_norm"),
    )
    return ParallelExpertsBlock(load_dense(layer, spec.dense, norm, update), experts)
