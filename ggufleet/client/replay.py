"""Skips the prefix that a session's turn replays when it is retried on another coordinator."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from ggufleet.aliases import keep_old_names
from ggufleet.client.streams import join_pieces
from ggufleet.rpc.status import ServerError
from ggufleet.v1.inference_pb2 import Reply, ToolCall
from ggufleet.v1.session_pb2 import StreamContinueSessionRequest

_Part = TypeVar("_Part", str, list[int])

_EXACT = ("text", "reasoning", "token_ids", "tool_calls")
_LOGPROBS = ("logprobs", "tokens", "prompt")
"""These are not compared, since their last bits may differ between kinds of device."""


class ReplayFilter:
    """The StreamProgress of a session's turn, whose retry starts from the first token again.

    It fills in the `request`'s origin, so that the retry goes to the same file of the model.
    """

    def __init__(self, request: StreamContinueSessionRequest | None = None) -> None:
        self._request = request
        self._delivered = defaultdict[int, list[Reply]](list)
        self._to_skip: dict[int, Reply] = {}
        """By choice, what the reader already has and this attempt has not yet replayed."""

    def news(self, piece: Reply) -> Reply | None:
        if (known := self._to_skip.get(piece.choice)) is not None:
            piece, self._to_skip[piece.choice] = _drop_common_prefix(piece, known)
            if known.HasField("finish") or piece == Reply(choice=piece.choice):
                return None
        self._delivered[piece.choice].append(piece)
        return piece

    def rewind(self) -> None:
        delivered = self._delivered.items()
        self._to_skip = {choice: join_pieces(choice, pieces) for choice, pieces in delivered}
        if self._request is not None and self._to_skip:
            self._request.origin = next(iter(self._to_skip.values())).opening.origin


def _drop_common_prefix(piece: Reply, known: Reply) -> tuple[Reply, Reply]:
    """Return what remains of each. Raise ServerError if the replay contradicts what is known."""
    fresh: dict[str, Any] = {}
    unreplayed: dict[str, Any] = {}
    for name in ("text", "reasoning"):
        fresh[name], unreplayed[name] = _remainders(getattr(piece, name), getattr(known, name))
    fresh["token_ids"], unreplayed["token_ids"] = _remainders(
        [*piece.token_ids], [*known.token_ids]
    )
    fresh["tool_calls"], unreplayed["tool_calls"] = _call_remainders(
        piece.tool_calls, known.tool_calls
    )
    for name in _LOGPROBS:
        new, old = getattr(piece, name), getattr(known, name)
        fresh[name], unreplayed[name] = new[len(old) :], old[len(new) :]
    for reply, others_remainder in ((piece, unreplayed), (known, fresh)):
        if reply.HasField("finish") and any(others_remainder[name] for name in _EXACT):
            raise _diverged()
    return _rebuilt(piece, fresh), _rebuilt(known, unreplayed)


def _remainders(new: _Part, old: _Part) -> tuple[_Part, _Part]:
    shared = min(len(new), len(old))
    if new[:shared] != old[:shared]:
        raise _diverged()
    return new[shared:], old[shared:]


def _call_remainders(
    parts: Iterable[ToolCall], known: Iterable[ToolCall]
) -> tuple[list[ToolCall], list[ToolCall]]:
    """A replay may cut a call's streamed arguments into other parts than before."""
    fresh, unreplayed = [], {call.index: call for call in known}
    for part in parts:
        if (old := unreplayed.pop(part.index, None)) is None:
            fresh.append(part)
            continue
        if (part.id, part.name) != (old.id, old.name):
            raise _diverged()
        new_text, old_text = _remainders(part.arguments, old.arguments)
        if new_text:
            fresh.append(ToolCall(index=part.index, arguments=new_text))
        if old_text:
            unreplayed[part.index] = ToolCall(index=part.index, arguments=old_text)
    return fresh, list(unreplayed.values())


def _rebuilt(reply: Reply, fields: dict[str, Any]) -> Reply:
    finish = reply.finish if reply.HasField("finish") else None
    probabilities = reply.choice_probabilities
    return Reply(choice=reply.choice, finish=finish, choice_probabilities=probabilities, **fields)


def _diverged() -> ServerError:
    return ServerError(
        "the turn's coordinator was lost, and its reply on the next differs from what was "
        "already received; read the session to see whether the turn was stored"
    )


keep_old_names(__name__)
