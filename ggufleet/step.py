"""What the scheduler hands to a back end: one step's work, as flat arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import NO_ADJUSTMENTS, NO_MASKS

PAGE_TOKENS = 16
"""Tokens in one page of the KV cache, which is also the finest grain of prefix reuse."""

MAX_ADJUSTMENTS = 2**20
"""The most adjustment records in a step, all rows together."""

CONV_TAPS = 4
"""How many positions' inputs a recurrent layer's convolution reads, the token's own included."""

STATE_RING = 16
"""How many positions' inputs a slot of recurrent state keeps, each at `position % STATE_RING`."""

MAX_SNAPSHOTS = 3
"""The most snapshots of recurrent state that one run takes."""

NO_SLOT = -1

STATE = np.dtype(
    [
        ("source", "<i4"),
        ("position", "<i4"),
        ("slot", "<i4"),
        ("settle", "<i4"),
        ("snapshots", [("position", "<i4"), ("slot", "<i4")], MAX_SNAPSHOTS),
    ]
)
"""Where one run's recurrent state comes from, and where it goes.

State cannot be cut back as pages can, yet a guess may be overruled. So a slot holds each layer's
state after `position` tokens, all of them committed, and a ring of the inputs of later tokens and
of the CONV_TAPS - 1 before. A run does this, with the arithmetic of any other token:

1. It reads the state in `source`, or with NO_SLOT starts from zeros at position 0.
2. It replays the tokens from `position` up to its own start out of that slot's ring, and goes on
   through its own.
3. On the way it writes the state after `settle` tokens to `slot`. That may lie before its start,
   and if `slot` already holds that state, nothing is written. It also leaves in that slot's ring
   the inputs from `settle - CONV_TAPS + 1` to its end, which must fit. A run of one token must
   also end within the ring's length of `position - CONV_TAPS + 1`.
4. For each snapshot whose slot is not NO_SLOT, it writes there the state after that many tokens,
   with the inputs just before. These come first in the record, in rising order, after the run's
   start and no later than `settle`.

A slot that one run writes is used by no other run of that step.
"""

NO_STATES = np.empty(0, STATE)

MAX_DRAFTS = 7
"""The most drafts in a run. With the token before them, they fit split-KV attention and a ring."""

_NONE = np.empty(0, np.int32)


@dataclass(frozen=True)
class Drafting:
    """What a step asks of a back end's drafter: an MTP block, or a draft model.

    The drafter works before the model does. It draws each draft as the model will draw the token at
    that position: with the key, position and temperature of the proposal that the row before makes.
    Any token id is a correct draft, so nothing that a drafter reads can change the model's results.
    Its keys and values lie in the pages of full attention, beside the model's, and any
    recurrent state in the model's slots.
    """

    counts: NDArray[np.int32]
    """[sequence] How many of the run's last rows the drafter fills in, up to MAX_DRAFTS.

    Such a run has just one row before those, which holds a token id or a `~i`. All its rows are
    sampled, as consecutive proposals.
    """

    lanes: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    """[sequence] For an MTP block: the sequence's own number, below Capacity.sequences.

    The block reads every row of every step, with the model's hidden state of the position before.
    So a lane keeps those of its last STATE_RING positions. After a prefix hit it has another's.
    """

    backlog: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    """For a draft model: token ids that it reads first, for each sequence in turn.

    It reads nothing else but, in a run with drafts, all rows but the last. These and the first
    rows of such runs are at most Capacity.batch_tokens together.
    """

    backlog_starts: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    """[sequence] The position of its first token in `backlog`."""

    backlog_counts: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    """[sequence] How many it has there. They end by its run's start: just there, with drafts.

    A recurrent draft model can go back only to position 0, or as far as the model's own state can.
    """


@dataclass(frozen=True)
class Step:
    """A run of consecutive tokens from each of several sequences, laid end to end as rows.

    Prompts and decoding look the same here: a decoding sequence is a run of one. The back end
    trusts every index, so they are checked where they enter the worker.
    """

    tokens: NDArray[np.int32]
    """[row] A token id, or `~i` for the guess that an earlier step left at place `i`.

    The second form lets a step be submitted before the last is read. A negative guess is fed as 0.
    """

    counts: NDArray[np.int32]
    """[sequence] Rows in each run, at least 1."""

    starts: NDArray[np.int32]
    """[sequence] The position of each run's first token. All before it is in the cache."""

    pages: NDArray[np.int32]
    """Every sequence's page table, end to end. Each covers its run and no more than the context."""

    page_offsets: NDArray[np.int32]
    """[sequence] Where the page table of full attention begins in `pages`."""

    sampled_rows: NDArray[np.int32]
    """[proposal] The rows whose next token is wanted, in any order: none of a run's, or many."""

    sampling: NDArray[np.void]
    """[proposal] A ggufleet.sampling.SAMPLING record for each of them."""

    adjustments: NDArray[np.void] = field(default_factory=lambda: NO_ADJUSTMENTS)
    """The ggufleet.sampling.ADJUSTMENT records that `sampling` points into."""

    masks: NDArray[np.uint32] = field(default_factory=lambda: NO_MASKS)
    """[mask, word] At most one a proposal. Bit `t % 32` of word `t // 32` allows token `t`.

    The words cover the vocabulary, and logits past the last word are ruled out.
    """

    window_offsets: Mapping[int, NDArray[np.int32]] = field(default_factory=dict)
    """By window, [sequence] where the page table of the layers with that window would begin.

    Entries before the window of the run's first token are left out and must not be read, so an
    offset may be negative.
    """

    states: NDArray[np.void] = field(default_factory=lambda: NO_STATES)
    """[sequence] A STATE record for each, if the model has recurrent layers."""

    drafting: Drafting | None = None
    """None leaves the drafter idle, if there is one. Backend.drafts returns what it filled in."""

    first_guess: int = 0
    """The place of its first proposal's guess, which the others follow.

    On one device it is 0, so a `~i` is for the step just before. A split model has more steps in
    flight: they take turns at the first Capacity.flights multiples of Capacity.samples.
    """

    def table_offsets(self, window: int | None) -> NDArray[np.int32]:
        """[sequence] A position's page is `pages[offset + position // PAGE_TOKENS]`."""
        return self.window_offsets.get(window or 0, self.page_offsets)
