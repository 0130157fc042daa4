"""What a back end drafts tokens with: a model's multi-token prediction (MTP) block, or a draft
model. ggufleet.step.Drafting says what a step asks of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Matrix, Norm


@dataclass(frozen=True, eq=False)
class Pairing:
    """An MTP block's input: `projection @ (token_norm(table[token]) | hidden_norm(hidden))`.

    `hidden` is a normed residual stream of the position before, and zeros at position 0.
    """

    table: Matrix
    token_norm: Norm
    hidden_norm: Norm
    projection: Matrix


class DraftOps(Ops[T], Protocol[T]):
    """The operations that an MTP block needs beside a model's.

    Lane `i` keeps a sequence's latest hidden states from the model, and lane `~i` the block's own.
    """

    def embed_pair(self, pairing: Pairing, next_norm: Norm, x: T | None = None) -> T:
        """Starts a residual stream. Each row takes `hidden` from its run's lane.

        With the model's stream `x`, only a run's first row does. Each later one takes `norm(x)` of
        the row before, and the lane keeps those as `keep_hidden` does.
        """

    def keep_hidden(self, x: T) -> None:
        """Writes `norm(x)` to the block's own lanes, by position, with 0 for what is not finite."""


@dataclass(frozen=True, eq=False)
class Drafter:
    forward: Callable[[DraftOps[Any]], Any]
    """One pass of the drafter, which returns `logits` as a model's Forward does."""

    follow: Callable[[DraftOps[Any], Any], None] | None = None
    """Of an MTP block: fills its KV cache from the residual stream that the model's head read."""

    vocabulary: int | None = None
    """How many token ids it knows, if the model's embeddings are padded to more."""

    recurrent: bool = False
    """Whether it has recurrent layers. The model must then have some too."""

    @property
    def follows(self) -> bool:
        """Whether it reads every row of every step, and so needs Drafting.lanes."""
        return self.follow is not None


class DraftInventory(Inventory):
    """Lists a drafter's weights, or none if there is no drafter."""

    def __init__(self, drafter: Drafter | None) -> None:
        super().__init__()
        if drafter:
            drafter.forward(self)

    def embed_pair(self, pairing: Pairing, next_norm: Norm, x: None = None) -> None:
        self.embed(pairing.table, next_norm)
        self.matrices.append(pairing.projection)

    def keep_hidden(self, x: None) -> None:
        pass
