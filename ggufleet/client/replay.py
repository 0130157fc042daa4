"""A retried stream starts over. Its reader is to get only what it has not had."""

from collections import defaultdict
from typing import Any

from ggufleet.aliases import keep_old_names
from ggufleet.client.streams import join_pieces
from ggufleet.rpc.status import ServerError
from ggufleet.v1.inference_pb2 import Reply

_EXACT = ("text", "reasoning", "token_ids", "tool_calls")
_SCORES = ("logprobs", "tokens", "prompt")
"""Their last bits may differ between kinds of device, which does no harm."""


class ReplayFilter:
    """A StreamProgress for a session's turn."""

    def __init__(self) -> None:
        self._heard = defaultdict[int, list[Reply]](list)
        self._repeats: dict[int, Reply] = {}
        """By choice, what was heard before and this attempt has yet to say again."""

    def news(self, piece: Reply) -> Reply | None:
        if (repeat := self._repeats.get(piece.choice)) is not None:
            piece, self._repeats[piece.choice] = _cancel_out(piece, repeat)
            if repeat.HasField("finish") or piece == Reply(choice=piece.choice):
                return None
        self._heard[piece.choice].append(piece)
        return piece

    def rewind(self) -> None:
        self._repeats = {choice: join_pieces(choice, each) for choice, each in self._heard.items()}


def _cancel_out(piece: Reply, repeat: Reply) -> tuple[Reply, Reply]:
    """What is left of each, without the start that they share."""
    left, owed = {}, {}
    for name in _EXACT + _SCORES:
        new, old = getattr(piece, name), getattr(repeat, name)
        shared = min(len(new), len(old))
        left[name], owed[name] = new[shared:], old[shared:]
        if name in _EXACT and (
            new[:shared] != old[:shared]
            or (owed[name] and piece.HasField("finish"))
            or (left[name] and repeat.HasField("finish"))
        ):
            raise ServerError(
                "the turn's coordinator was lost, and its reply on the next differs from what was "
                "already received; read the session to see whether the turn was stored"
            )
    return _remade(piece, left), _remade(repeat, owed)


def _remade(reply: Reply, fields: dict[str, Any]) -> Reply:
    finish = reply.finish if reply.HasField("finish") else None
    return Reply(choice=reply.choice, finish=finish, **fields)


keep_old_names(__name__)
