"""Lays out the runs that the scheduler chose as one step."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import ADJUSTMENT, NO_ADJUSTMENTS, NO_MASKS, SAMPLING, make_sampling
from ggufleet.step import Drafting, Step
from ggufleet_worker.kv_cache.manager import KvCacheManager
from ggufleet_worker.scheduler.drafts import Draft
from ggufleet_worker.scheduler.sequence import Sequence


class Scoring(NamedTuple):
    """Consecutive tokens of a prompt whose logprobs one step computes."""

    sequence: Sequence
    position: int  # of the first
    proposals: slice


@dataclass(slots=True)
class Batch:
    """A step, and what it takes to read its result."""

    number: int
    step: Step
    sampled: list[Sequence]  # whose next tokens the first proposals are
    positions: list[int]  # of each proposal's token
    scorings: list[Scoring]  # what the other proposals are
    drafts: dict[int, Draft]  # by the first of their runs' proposals, which end `sampled`
    mask_digests: dict[int, int]  # by proposal, of the cached masks that any are drawn under
    awaited: bool = False  # whether it should be read before the next is scheduled
    lag: int = 1  # how many steps, up to this one, may be unread when the next is scheduled


def lay_out(
    number: int,
    decoding: list[Sequence],
    chunks: dict[Sequence, int],
    drafts: list[Draft],
    drafting: Drafting | None,
    cache: KvCacheManager,
    first_guess: int,
) -> Batch:
    """The last token of each of `decoding`, so many uncomputed tokens of each of `chunks`, and
    then each draft after its sequence's last token.

    All but the drafts count as computed afterwards.
    """
    tokens = array("i", [sequence.tokens[-1] for sequence in decoding])
    starts = [sequence.computed for sequence in decoding]
    sampled, sampled_rows, scored = decoding.copy(), list(range(len(decoding))), []
    for sequence, count in chunks.items():
        start, end = sequence.computed, sequence.computed + count
        if span := sequence.scored_by(end):
            scored.append((sequence, span, len(tokens) + span.start - 1 - start))
            sequence.unscored = sequence.unscored[len(span) :]
        tokens += sequence.tokens[start:end]
        starts.append(start)
        sequence.computed = end
        if end == len(sequence.tokens):
            sampled.append(sequence)
            sampled_rows.append(len(tokens) - 1)

    positions, special, first_place = [], [], ~first_guess
    for index, sequence in enumerate(sampled):
        sequence.computed = position = len(sequence.tokens)
        positions.append(position)
        sequence.tokens.append(first_place - index)
        if not sequence.plain:
            special.append(index)

    runs, counts = [*decoding, *chunks], [1] * len(decoding) + [*chunks.values()]
    drafted = {}
    for draft in drafts:
        sequence, first, count = draft.sequence, len(sampled), 1 + draft.length
        drafted[first] = draft
        runs.append(sequence)
        counts.append(count)
        starts.append(sequence.computed)
        sampled += [sequence] * count
        sampled_rows.extend(range(len(tokens), len(tokens) + count))
        tokens.append(sequence.tokens[-1])
        tokens.extend(draft.tokens[: draft.length] or [0] * draft.length)
        sequence.computed = position = len(sequence.tokens)
        positions.extend(range(position, position + count))
        sequence.tokens.append(first_place - first)
        sequence.verifying = True
        if not sequence.plain:
            special.append(first)

    records, scorings = [each.sampling for each in sampled], []
    for sequence, span, row in scored:
        proposals = slice(len(positions), len(positions) + len(span))
        scorings.append(Scoring(sequence, span.start, proposals))
        records.append(_forcing(sequence, span))
        sampled_rows.extend(range(row, row + len(span)))
        positions.extend(span)

    sampling = np.frombuffer(bytearray().join(records), SAMPLING)
    sampling["position"] = positions
    adjustments, masks = NO_ADJUSTMENTS, NO_MASKS
    digests = {index: digest for index in special if (digest := sampled[index].mask_digest)}
    if special:
        adjustments = _join_adjustments(sampled, special, sampling)
        masks = _join_masks(sampled, special, sampling)
        _adjust_drafts(drafted.items(), sampling)
    memory = cache.place(runs)
    step = Step(
        tokens=np.frombuffer(tokens, np.int32),
        counts=np.array(counts, np.int32),
        starts=np.array(starts, np.int32),
        pages=memory.pages,
        page_offsets=memory.page_offsets,
        window_offsets=memory.window_offsets,
        states=memory.states,
        sampled_rows=np.array(sampled_rows, np.int32),
        sampling=sampling,
        adjustments=adjustments,
        masks=masks,
        drafting=drafting,
        first_guess=first_guess,
    )
    return Batch(number, step, sampled, positions, scorings, drafted, digests)


def _forcing(sequence: Sequence, span: range) -> bytes:
    forced = np.array(sequence.tokens[span.start : span.stop]) + 1
    count = sequence.prompt_top_logprobs
    return make_sampling(len(span), forced=forced, alternatives=count).tobytes()


def _join_adjustments(
    sampled: list[Sequence], special: list[int], sampling: NDArray[np.void]
) -> NDArray[np.void]:
    """The step's adjustments, which `sampling` is made to point into."""
    own = {index: each for index in special if (each := sampled[index].adjustments)}
    rows = np.array(list(own), np.intp)
    sizes = np.array([each.size for each in own.values()], np.int32)
    reply_starts = [each.reply_start for each in own.values()]
    sampling["adjustment_offset"][rows] = sizes.cumsum() - sizes
    sampling["adjustment_count"][rows] = sizes
    sampling["input_in_reply"][rows] = sampling["position"][rows] > reply_starts
    return np.frombuffer(b"".join([each.words for each in own.values()]), ADJUSTMENT)


def _adjust_drafts(drafts: Iterable[tuple[int, Draft]], sampling: NDArray[np.void]) -> None:
    """A draft's rows share the records of their run's first row, and any mask that it keeps."""
    for first, draft in drafts:
        own, later = sampling[first], sampling[first + 1 : first + 1 + draft.length]
        if draft.sequence.adjustments:
            later["adjustment_offset"] = own["adjustment_offset"]
            later["adjustment_count"] = own["adjustment_count"]
            later["input_in_reply"] = own["input_in_reply"] + np.arange(1, 1 + draft.length)
        if draft.sequence.keeps_mask:
            later["mask"] = own["mask"]


def _join_masks(
    sampled: list[Sequence], special: list[int], sampling: NDArray[np.void]
) -> NDArray[np.uint32]:
    """The step's masks, which `sampling` is made to point into."""
    rows = [index for index in special if sampled[index].mask]
    if not rows:
        return NO_MASKS
    sampling["mask"][rows] = range(1, len(rows) + 1)
    words = b"".join([sampled[index].mask for index in rows])
    for index in rows:
        if not sampled[index].verifying:  # Such a run may have to be computed again.
            sampled[index].use_up_mask()
    return np.frombuffer(words, np.uint32).reshape(len(rows), -1)
