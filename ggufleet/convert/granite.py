"""How Granite 3, dense or with experts, is spelled in GGUF."""

import numpy as np
from gguf import GGUFWriter

from ggufleet.convert.checkpoint import Checkpoint
from ggufleet.convert.llama import Llama, Part, Weight
from ggufleet.convert.settings import Settings


class Granite(Llama):
    """A Llama with scaled embeddings, attention, residuals and logits."""

    architecture = "granite"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._embedding_scale = config.number("embedding_multiplier", 1.0)
        self._attention_scale = config.number("attention_multiplier", 1.0)
        self._residual_scale = config.number("residual_multiplier", 1.0)
        self._logit_divisor = config.number("logits_scaling", 1.0)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_embedding_scale(self._embedding_scale)
        writer.add_attention_scale(self._attention_scale)
        writer.add_residual_scale(self._residual_scale)
        writer.add_logit_scale(self._logit_divisor)


class GraniteMoe(Granite):
    """A Granite whose feed-forward blocks are mixtures of experts."""

    architecture = "granitemoe"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._experts = config.count("num_local_experts", 8)
        self._used = config.count("num_experts_per_tok", 2)
        if self._used > self._experts:
            raise config.refusal("num_experts_per_tok", "at most 'num_local_experts'")

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_expert_count(self._experts)
        writer.add_expert_used_count(self._used)

    def weights(self, checkpoint: Checkpoint) -> list[Weight]:
        """llama.cpp reads Granite's gate and up only as two tensors, so this splits them."""
        weights = []
        for weight in super().weights(checkpoint):
            if "gate_up" not in weight.name:
                weights.append(weight)
                continue
            for half, values in zip(["gate", "up"], np.split(weight.values, 2, 1), strict=True):
                weights.append(Weight(weight.name.replace("gate_up", half), values, weight.order))
        return weights

    def _feed_forward(self) -> list[Part]:
        experts, width, ffn = self._experts, self._width, self._ffn_width
        return [
            Part("block_sparse_moe.router.layer", "ffn_gate_inp", (experts, width)),
            Part("block_sparse_moe.input_linear", "ffn_gate_up_exps", (experts, 2 * ffn, width)),
            Part("block_sparse_moe.output_linear", "ffn_down_exps", (experts, width, ffn)),
        ]
