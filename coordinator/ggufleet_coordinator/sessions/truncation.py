"""What happens to a session that outgrows the model's context or a request's limits."""

from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from ggufleet.v1.inference_pb2 import ChatRequest
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.validation import MAX_MESSAGES, MAX_REQUEST_BYTES
from ggufleet_coordinator.sessions.turn import Turn

_REFILL = 0.75
"""A drop loses the prefix cache, so it leaves the prompt only this full, for the turns to come."""


def check_size(chat: ChatRequest) -> None:
    """Refuse a conversation that is larger than any request may be."""
    if (size := chat.ByteSize()) > MAX_REQUEST_BYTES:
        raise RequestError(
            f"the session and this turn have {size} bytes; the limit is {MAX_REQUEST_BYTES}",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
    if (count := len(chat.messages)) > MAX_MESSAGES:
        raise RequestError.about(
            "messages",
            f"has {count} entries with the session's; the limit is {MAX_MESSAGES}",
            code=CONTEXT_LENGTH_EXCEEDED,
        )


def with_ways_on(error: RequestError, *, drops: bool) -> RequestError:
    """Adds to the error of a full session what its caller can do. `drops` is its setting."""
    ways = (
        "no more turns can be dropped, so send less, or start another session"
        if drops
        else "fork the session with drop_oldest_turns, fork it at an earlier turn, or start another"
    )
    return RequestError(f"{error}; {ways}", code=error.code, field=error.field)


async def turns_to_drop(turn: Turn, inference: Inference) -> int:
    """Returns how many of the oldest turns the prompt must leave out for its reply to have room."""
    cuts = turn.cuts()
    chat = turn.chat(cuts[0])
    context = inference.model(chat.model, exact=True).context_length
    reply = chat.options.max_tokens if chat.options.HasField("max_tokens") else context // 4
    room = context - min(max(reply, context // 8), context // 2)

    async def fits(chat: ChatRequest, share: float) -> bool:
        if max(chat.ByteSize() / MAX_REQUEST_BYTES, len(chat.messages) / MAX_MESSAGES) > share:
            return False
        return len((await inference.tokenize_chat(chat, exact=True)).token_ids) <= room * share

    if len(cuts) == 1 or await fits(chat, 1):
        return cuts[0]
    low, high = 1, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(turn.chat(cuts[middle]), _REFILL):
            high = middle
        else:
            low = middle + 1
    return cuts[low]
