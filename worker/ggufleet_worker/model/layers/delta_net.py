"""Gated DeltaNet as a layer's mixer: linear attention, whose state does not grow with the text."""

from dataclasses import dataclass

from ggufleet.step import CONV_TAPS
from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import DeltaNet, Matrix, Norm
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.source import Source


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: int  # of V
    key_heads: int  # of Q and of K
    head_size: int


@dataclass(frozen=True, eq=False)
class DeltaNetBlock:
    norm: Norm
    delta_net: DeltaNet
    output: Matrix
    update: Update

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        mixed = ops.delta_net(x, self.delta_net)
        return self.update.project(ops, x, mixed, self.output, next_norm)


def read_delta_net(layer: Source) -> DeltaNetSpec:
    """GGUF keeps these sizes under the keys that it made for Mamba."""
    heads, key_heads = layer.count("ssm.time_step_rank"), layer.count("ssm.group_count")
    head_size = layer.count("ssm.state_size")
    if heads % key_heads:
        raise layer.error(f"its {heads} DeltaNet heads cannot share {key_heads} key heads equally")
    if layer.count("ssm.inner_size") != heads * head_size:
        raise layer.unsupported("ssm.inner_size", "DeltaNet values of another size than keys")
    if layer.count("ssm.conv_kernel") != CONV_TAPS:
        raise layer.unsupported("ssm.conv_kernel", f"a convolution that is not {CONV_TAPS} wide")
    return DeltaNetSpec(heads, key_heads, head_size)


def load_delta_net(layer: Source, spec: DeltaNetSpec, norm: Norm, update: Update) -> DeltaNetBlock:
    width, heads = layer.width, spec.heads
    value_rows = heads * spec.head_size
    qkv_rows = 2 * spec.key_heads * spec.head_size + value_rows
    qkv, gate = layer.matrices("attn_qkv_gate", width, attn_qkv=qkv_rows, attn_gate=value_rows)
    beta, alpha = layer.matrices("ssm_beta_alpha", width, ssm_beta=heads, ssm_alpha=heads)
    delta_net = DeltaNet(
        *(qkv, gate, beta, alpha),
        conv=layer.floats("ssm_conv1d.weight", qkv_rows, CONV_TAPS),
        decay_rate=layer.floats("ssm_a", heads),
        decay_bias=layer.floats("ssm_dt.bias", heads),
        norm=layer.norm("ssm_norm", spec.head_size),
    )
    return DeltaNetBlock(norm, delta_net, layer.matrix("ssm_out", width, value_rows), update)
