"""Cuts a reply into consecutive blocks, as the Responses and Messages protocols present one."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.exchange import Json


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Block:
    index: int
    kind: Kind
    call: api.ToolCall
    """A call's first part, which has its id and name. It is empty for other kinds."""
    parts: list[str] = field(default_factory=list)
    cut: bool = False
    """Whether a length or time limit ended the reply within this block."""

    @property
    def text(self) -> str:
        """The reasoning, the text or the call's arguments so far."""
        return "".join(self.parts)


class BlockEvents(Protocol):
    """Writes one protocol's events. Only one block is open at a time."""

    def opened(self, block: Block) -> Iterator[Json]: ...

    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    def closed(self, block: Block) -> Iterator[Json]: ...


def is_cut(finish: api.Finish) -> bool:
    return finish.reason in (api.FINISH_REASON_LENGTH, api.FINISH_REASON_DEADLINE)


def blocks_of(reply: api.Reply) -> list[Block]:
    """Returns the blocks of a whole reply."""
    blocks = [
        Block(index, kind, call, [text]) for index, (kind, call, text) in enumerate(_parts(reply))
    ]
    if blocks:
        blocks[-1].cut = is_cut(reply.finish)
    return blocks


class BlockStream:
    """Turns the pieces of a streamed reply into events."""

    def __init__(self, events: BlockEvents) -> None:
        self.blocks: list[Block] = []
        self._events = events

    def push(self, piece: api.Reply) -> Iterator[Json]:
        blocks = self.blocks
        for kind, call, text in _parts(piece):
            if not blocks or blocks[-1].kind is not kind or call.name:
                if blocks:
                    yield from self._events.closed(blocks[-1])
                blocks.append(Block(len(blocks), kind, call))
                yield from self._events.opened(blocks[-1])
            if text:
                blocks[-1].parts.append(text)
                yield from self._events.grew(blocks[-1], text)
        if blocks and piece.HasField("finish"):
            blocks[-1].cut = is_cut(piece.finish)
            yield from self._events.closed(blocks[-1])


_NO_CALL = api.ToolCall()


def _parts(piece: api.Reply) -> Iterator[tuple[Kind, api.ToolCall, str]]:
    """The rest of a call that an earlier piece began was written before all else in this one."""
    calls = list(piece.tool_calls)
    while calls and not calls[0].name:
        yield Kind.CALL, calls[0], calls.pop(0).arguments
    if piece.reasoning:
        yield Kind.REASONING, _NO_CALL, piece.reasoning
    if piece.text:
        yield Kind.TEXT, _NO_CALL, piece.text
    for call in calls:
        yield Kind.CALL, call, call.arguments
