"""Loads what drafts tokens for a model: its own MTP block, or a smaller model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufleet.modelfile import ModelFile
from ggufleet_kernels.drafter import Drafter, DraftOps, Pairing
from ggufleet_kernels.ops import T
from ggufleet_kernels.weights import Matrix, Norm
from ggufleet_worker.model.layers.attention import AttentionBlock, AttentionSpec
from ggufleet_worker.model.layers.delta_net import DeltaNetSpec
from ggufleet_worker.model.layers.layer import Layer, load_layer
from ggufleet_worker.model.load import load_model
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.transformer import Model


@dataclass(frozen=True, eq=False)
class MtpBlock:
    """A layer that predicts the next token from a token and the hidden state before it.

    That state is the model's, after its last norm, or for a later draft the block's own.
    """

    pairing: Pairing
    layer: Layer
    output_norm: Norm
    output: Matrix
    usable: NDArray[np.bool_]

    def forward(self, ops: DraftOps[T]) -> T:
        x = ops.embed_pair(self.pairing, self.layer.mixer.norm)
        x = self.layer.forward(ops, x, None, self.output_norm)
        ops.keep_hidden(x)
        return ops.logits(x, self.output, self.usable)

    def follow(self, ops: DraftOps[T], hidden: T) -> None:
        """The block has one layer, so its keys and values need nothing past `qkv`."""
        mixer = self.layer.mixer
        assert isinstance(mixer, AttentionBlock), "a family's `mtp` has no attention"
        ops.qkv(ops.embed_pair(self.pairing, mixer.norm, hidden), mixer.attention)


def load_mtp(file: ModelFile, model: Model) -> Drafter | None:
    """Returns the first MTP block of the file that `model` came from, or None if it has none.

    A block that is damaged, or has tensors of no known use, is a ModelError.
    """
    source, index = Source(file), len(model.layers)
    block = source.layer(index)
    if model.spec.mtp is None or not block.has_tensor("nextn.eh_proj.weight"):
        return None
    width, rows = source.width, model.embedding.rows

    def own_or(name: str, shared: Matrix) -> Matrix:
        return block.matrix(name, rows, width) if block.has_tensor(f"{name}.weight") else shared

    has_norm = block.has_tensor("nextn.shared_head_norm.weight")
    mtp = MtpBlock(
        Pairing(
            own_or("nextn.embed_tokens", model.embedding),
            block.norm("nextn.enorm"),
            block.norm("nextn.hnorm"),
            block.matrix("nextn.eh_proj", width, 2 * width),
        ),
        load_layer(block, model.spec.mtp, (), 0),
        block.norm("nextn.shared_head_norm") if has_norm else model.output_norm,
        own_or("nextn.shared_head_head", model.output),
        model.usable,
    )
    source.ignore(*(name for name in file.tensors if not name.startswith(f"blk.{index}.")))
    source.check_all_used()
    return Drafter(mtp.forward, mtp.follow)


def load_draft_model(file: ModelFile, model: Model) -> Drafter:
    """Returns the model in `file` as a drafter for `model`, whose vocabulary it must have.

    Past the context that it was trained for it still drafts, though as a rule badly.
    """
    source = Source(file)
    mixers = [layer.mixer for layer in model.spec.layers]
    if not any(isinstance(each, AttentionSpec) and each.window is None for each in mixers):
        raise source.error(
            "a draft model keeps its keys and values beside those of full attention, and the "
            "served model has no layer of that kind; leave out --draft-model"
        )
    context = min(model.context, source.count("context_length"))
    draft = load_model(file, np.trim_zeros(model.usable, "b"), context)
    recurrent = any(isinstance(layer.mixer, DeltaNetSpec) for layer in draft.spec.layers)
    if recurrent and not any(isinstance(each, DeltaNetSpec) for each in mixers):
        raise source.error(
            f"its family, {file.architecture}, has recurrent layers, and the served model has none "
            "to keep their state with; give --draft-model a smaller model of the same series"
        )
    rows = draft.embedding.rows
    vocabulary = rows if rows < model.embedding.rows else None
    return Drafter(draft.forward, vocabulary=vocabulary, recurrent=recurrent)
