"""Checks commands where they enter the worker, because the back end trusts every index."""

from array import array

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import RequestError
from ggufleet.sampling import (
    MAX_ALTERNATIVES,
    check_bias,
    check_penalties,
    check_sampling,
    pack_sampling,
)
from ggufleet.v1.worker_pb2 import AfterMask, InputBatch, Mask, Rewind, Start
from ggufleet_worker.scheduler.adjustments import Adjustments
from ggufleet_worker.scheduler.packer import PoolingJob
from ggufleet_worker.scheduler.sequence import Sequence


def read_start(
    start: Start, stream: int, arrival: float, *, vocabulary_size: int, context: int
) -> Sequence:
    """The sequence that `start` describes, or a RequestError."""
    _check_lengths(start, context)
    if start.run_ahead < 0:
        raise RequestError(f"run_ahead is {start.run_ahead}; it must be at least 0")
    check_sampling(start.temperature, start.top_k, start.top_p, start.min_p)
    check_penalties(start.repetition_penalty or 1, start.frequency_penalty, start.presence_penalty)
    check_bias(start.logit_bias, vocabulary_size)
    _check_count("alternatives", start.alternatives, MAX_ALTERNATIVES)
    _check_count("score_alternatives", start.score_alternatives, MAX_ALTERNATIVES)
    for point in start.branch_points:
        _check_count("a branch point", point, len(start.tokens))
    tokens = np.array(start.tokens, np.int32)
    _check_tokens(tokens, vocabulary_size)
    stop_ids = frozenset(start.stop_ids)
    for token in stop_ids:
        _check_token("stop_ids", token, vocabulary_size)

    prompt = tokens[: len(tokens) - start.reply_length]
    repetition = 0 if start.repetition_penalty == 1 else start.repetition_penalty
    penalties = repetition, start.frequency_penalty, start.presence_penalty
    cuts = start.top_k, start.top_p, start.min_p
    sampling = pack_sampling(
        start.noise_key, start.temperature, *cuts, penalties, start.alternatives
    )
    return Sequence(
        stream=stream,
        id=start.id,
        tokens=array("i", tokens.tobytes()),
        max_length=start.max_length,
        stop_ids=stop_ids,
        run_ahead=start.run_ahead,
        sampling=sampling,
        arrival=arrival,
        adjustments=_adjustments(start, prompt),
        masked=start.masked,
        grammar_key=start.grammar_key if start.masked else 0,
        top_logprobs=start.alternatives,
        unscored=range(start.score_from, len(prompt)) if start.score_from else range(0),
        prompt_top_logprobs=start.score_alternatives,
        cache_salt=start.cache_salt,
        branch_points=tuple(start.branch_points),
        priority=start.priority,
        request_id=start.request_id,
    )


def check_rewind(rewind: Rewind, sequence: Sequence, vocabulary_size: int) -> None:
    """Raise a RequestError unless `rewind` replaces a guess that has been proposed."""
    if rewind.epoch <= sequence.epoch:
        raise RequestError(f"a rewind's epoch is {rewind.epoch}; it must be above {sequence.epoch}")
    if not sequence.committed <= rewind.position < sequence.known:
        raise RequestError(
            f"a rewind's position is {rewind.position}, which is not that of an uncommitted guess: "
            f"{sequence.committed} of {sequence.known} tokens are committed"
        )
    _check_token("a rewind", rewind.token, vocabulary_size)


def read_mask(mask: Mask, sequence: Sequence, vocabulary_size: int) -> bytes:
    """Its words. Raises RequestError unless the sequence waits for it, or it replaces a guess."""
    if not sequence.masked:
        raise RequestError("a mask came for a sequence that was not started as masked")
    if mask.after not in AfterMask.values():
        raise RequestError(f"a mask's `after` is {mask.after}, which this worker does not know")
    redraws = mask.epoch > sequence.epoch
    if (redraws or mask.forced) and not sequence.redrawable:
        raise RequestError("a mask has a new epoch or forced tokens before any guess is committed")
    committed = sequence.committed
    due = committed < sequence.known if redraws else committed == sequence.open_length
    if not (due and mask.position == committed + len(mask.forced) < sequence.max_length):
        raise RequestError(
            f"a mask's position is {mask.position}, where none is due: {committed} of at "
            f"most {sequence.max_length} tokens are committed, and each position takes one mask"
        )
    for token in (*mask.forced, *mask.tokens):
        _check_token("a mask", token, vocabulary_size)
    size = -(-vocabulary_size // 32) * 4
    if mask.tokens:
        listed = bytearray(size)
        for token in mask.tokens:
            listed[token // 8] |= 1 << token % 8
        return bytes(listed)
    if len(words := mask.words) not in (0, size):
        raise RequestError(f"a mask has {len(words)} bytes; {vocabulary_size} tokens take {size}")
    return words


def read_batch(batch: InputBatch, stream: int, vocabulary_size: int, context: int) -> PoolingJob:
    """The job that `batch` describes, or a RequestError."""
    lengths, data = np.array(batch.lengths, np.int32), batch.tokens
    if not len(lengths):
        raise RequestError("the batch is empty; give at least one input")
    for index in np.flatnonzero((lengths < 1) | (lengths > context))[:1]:
        raise RequestError(
            f"input {index} has {lengths[index]} tokens; it must have from 1 to {context}"
        )
    if len(data) != 4 * (count := int(lengths.sum(dtype=np.int64))):
        raise RequestError(f"the batch has {len(data)} bytes for its {count} tokens of 4 each")
    tokens = np.frombuffer(data, np.int32)
    _check_tokens(tokens, vocabulary_size)
    firsts = np.array(batch.first_segment_lengths or lengths, np.int32)
    if len(firsts) != len(lengths) or ((firsts < 0) | (firsts > lengths)).any():
        raise RequestError("first_segment_lengths must have one for each input, up to its length")
    bounds = np.append(0, lengths).cumsum(dtype=np.int32)
    return PoolingJob(stream, batch.id, tokens, bounds, firsts, batch.priority, batch.request_id)


def _check_lengths(start: Start, context: int) -> None:
    length = len(start.tokens)
    if not length:
        raise RequestError("the prompt is empty; give at least one token")
    only_scored = start.score_from > 0 and start.max_length == length <= context
    if length >= context and not only_scored:
        raise RequestError(
            f"the prompt has {length} tokens, which leaves no room in a context of {context}"
        )
    if not (length < start.max_length <= context or only_scored):
        raise RequestError(
            f"max_length is {start.max_length}; it must be above the prompt's {length} tokens "
            f"and at most the context of {context}"
        )
    _check_count("reply_length", start.reply_length, length - 1)
    _check_count("score_from", start.score_from, length - start.reply_length - 1)


def _adjustments(start: Start, prompt: NDArray[np.int32]) -> Adjustments | None:
    repetition = start.repetition_penalty not in (0, 1)
    reply = bool(repetition or start.frequency_penalty or start.presence_penalty)
    if not (reply or start.logit_bias):
        return None
    return Adjustments(dict(start.logit_bias), prompt, repetition=repetition, reply=reply)


def _check_count(name: str, value: int, most: int) -> None:
    if not 0 <= value <= most:
        raise RequestError(f"{name} is {value}; it must be from 0 to {most}")


def _check_tokens(tokens: NDArray[np.int32], vocabulary_size: int) -> None:
    highest = tokens.view(np.uint32).argmax()  # A negative id reads as higher than any other.
    _check_token("tokens", int(tokens[highest]), vocabulary_size)


def _check_token(where: str, token: int, vocabulary_size: int) -> None:
    if not 0 <= token < vocabulary_size:
        raise RequestError(
            f"{where} holds the token id {token}; ids run from 0 to {vocabulary_size - 1}"
        )
