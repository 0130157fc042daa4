"""All that tells one family of models from another."""

from dataclasses import dataclass

from ggufleet_kernels.weights import Activation, Rope


@dataclass(frozen=True)
class LocalAttention:
    """Layers that see only the latest `window` positions, their own included."""

    window: int
    rope: Rope
    global_every: int | None = None  # every nth layer sees all positions after all


@dataclass(frozen=True)
class Spec:
    """A decoder-only transformer. The defaults are Llama's."""

    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    attention_scale: float  # multiplies Q.K
    local: LocalAttention | None = None
    rotates_halves: bool = False  # element i of a head pairs with i + n / 2, not with its neighbour
    qkv_bias: bool = False
    head_norms: bool = False  # over each head of Q and of K
    post_norms: bool = False  # over each block's result, before it joins the residual stream
    fused: bool = False  # Q, K and V share a tensor, and so do gate and up
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's result
    logit_scale: float = 1.0

    def local_attention(self, layer: int) -> LocalAttention | None:
        """How `layer` attends, or None if it sees all positions."""
        if self.local and self.local.global_every and (layer + 1) % self.local.global_every == 0:
            return None
        return self.local
