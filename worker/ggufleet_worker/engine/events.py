"""Puts a step's results into the messages of the worker protocol."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import NO_TOKEN, NONE_LEFT, SHORTLIST
from ggufleet.v1.worker_pb2 import AttachResponse, Failure, Scores
from ggufleet_worker.scheduler.sequence import Sequence

_SHORTLIST_BYTES = np.dtype((np.void, SHORTLIST.itemsize))  # far quicker to copy than its fields


def proposals(
    sequences: list[Sequence], records: NDArray[np.void], rows: list[int]
) -> AttachResponse:
    """From the PROPOSAL for each sequence's last known token, which `rows` finds in `records`."""
    response = AttachResponse()
    message = response.proposals
    message.ids.extend([sequence.id for sequence in sequences])
    message.epochs.extend([sequence.epoch for sequence in sequences])
    message.positions.extend([sequence.known - 1 for sequence in sequences])
    shortlists = np.ndarray(len(records), _SHORTLIST_BYTES, records, strides=records.strides)
    message.records = shortlists.take(rows).tobytes()
    for index, sequence in enumerate(sequences):
        if count := sequence.alternatives:
            message.alternatives[index] = _pack(records["alternatives"][rows[index], :count])
    return response


def scores(sequence: Sequence, position: int, records: NDArray[np.void]) -> AttachResponse:
    """From a forced PROPOSAL for each token from `position` on."""
    message = Scores(id=sequence.id, position=position, logprobs=records["logprob"][:, 0].tolist())
    if count := sequence.score_alternatives:
        message.alternatives.extend(map(_pack, records["alternatives"][:, :count]))
    return AttachResponse(scores=message)


def failure(sequence: Sequence, position: int, guess: int) -> AttachResponse:
    """From a negative guess."""
    invalid = guess == NONE_LEFT
    message = (
        f"the grammar and logit_bias leave no token at position {position}; loosen them"
        if invalid
        else f"the model's logits at position {position} are not finite; its weights may be damaged"
    )
    return AttachResponse(failure=Failure(id=sequence.id, invalid=invalid, message=message))


def _pack(alternatives: NDArray[np.void]) -> bytes:
    return alternatives[: np.count_nonzero(alternatives["token"] != NO_TOKEN)].tobytes()
