"""Puts a step's results into the events of the worker protocol."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import NO_TOKEN, NONE_LEFT, SHORTLIST
from ggufleet.v1.worker_pb2 import AttachResponse, Failure, Scores
from ggufleet_worker.scheduler.batch import Batch
from ggufleet_worker.scheduler.sequence import Sequence

_SHORTLIST_BYTES = np.dtype((np.void, SHORTLIST.itemsize))  # far quicker to copy than its fields


def proposals(
    sequences: list[Sequence], positions: list[int], records: NDArray[np.void], rows: list[int]
) -> AttachResponse:
    """Proposes a token of each sequence. `rows` finds their PROPOSALs in `records`."""
    response = AttachResponse()
    message = response.proposals
    message.ids.extend([sequence.id for sequence in sequences])
    message.epochs.extend([sequence.epoch for sequence in sequences])
    message.positions.extend(positions)
    shortlists = np.ndarray(len(records), _SHORTLIST_BYTES, records, strides=records.strides)
    message.records = shortlists.take(rows).tobytes()
    for index, sequence in enumerate(sequences):
        if count := sequence.top_logprobs:
            message.alternatives[index] = _pack(records["alternatives"][rows[index], :count])
    return response


def add_drafts(response: AttachResponse, batch: Batch, rows: list[int]) -> None:
    """Says how the drafts fared whose proposals are among `rows`."""
    for first in sorted(batch.drafts.keys() & rows):
        draft = batch.drafts[first]
        response.proposals.drafts.add(
            id=draft.sequence.id,
            position=batch.positions[first],
            drafted=draft.length,
            accepted=draft.accepted,
        )


def prompt_logprobs(sequence: Sequence, position: int, records: NDArray[np.void]) -> AttachResponse:
    """`records` holds a forced PROPOSAL for each of the prompt's tokens from `position` on."""
    message = Scores(id=sequence.id, position=position, logprobs=records["logprob"][:, 0].tolist())
    if count := sequence.prompt_top_logprobs:
        message.alternatives.extend(map(_pack, records["alternatives"][:, :count]))
    return AttachResponse(scores=message)


def failure(sequence: Sequence, position: int, guess: int) -> AttachResponse:
    """Explains a negative guess: NO_TOKEN or NONE_LEFT."""
    invalid = guess == NONE_LEFT
    message = (
        f"the grammar and logit_bias leave no token at position {position}; loosen them"
        if invalid
        else f"the model's logits at position {position} are not finite; its weights may be damaged"
    )
    return AttachResponse(failure=Failure(id=sequence.id, invalid=invalid, message=message))


def _pack(top_logprobs: NDArray[np.void]) -> bytes:
    return top_logprobs[: np.count_nonzero(top_logprobs["token"] != NO_TOKEN)].tobytes()
