"""Writes our reply as Anthropic's message, and as the events that build one."""

import hashlib
import secrets
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.anthropic.bodies import INVALID_JSON
from ggufleet_coordinator.api.http.blocks import Block, Kind, blocks_of, is_cut
from ggufleet_coordinator.api.http.exchange import Json

_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """Implements BlockEvents. Each block is one content block."""

    def __init__(self, model: str) -> None:
        id = f"msg_{secrets.token_hex(12)}"
        self._heading: Json = {"id": id, "type": "message", "role": "assistant", "model": model}

    def message(self, reply: api.Reply) -> Json:
        content = [_content(block) for block in blocks_of(reply)]
        ending = _stop(reply.finish, called=bool(reply.tool_calls))
        return self._heading | {"content": content, **ending, "usage": _usage(reply.finish)}

    def began(self, opening: api.Opening) -> Json:
        usage = _input_usage(opening) | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": self._heading | empty}

    def opened(self, block: Block) -> Iterator[Json]:
        yield _event("content_block_start", block, content_block=_content(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", block, delta={"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind is Kind.REASONING:
            delta = {"type": "signature_delta", "signature": _signature(block.text)}
            yield _event("content_block_delta", block, delta=delta)
        yield _event("content_block_stop", block)

    def ended(self, finish: api.Finish, *, called: bool) -> Iterator[Json]:
        delta = _stop(finish, called=called)
        yield {"type": "message_delta", "delta": delta, "usage": _usage(finish)}
        yield {"type": "message_stop"}


def _event(kind: str, block: Block, **fields: object) -> Json:
    return {"type": kind, "index": block.index, **fields}


def _content(block: Block) -> Json:
    text = block.text
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(text)}


def _input(arguments: str) -> object:
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Raw])
    except (msgspec.DecodeError, RecursionError):
        return {INVALID_JSON: arguments}


def _signature(thinking: str) -> str:
    """Clients send thinking back only if it has a signature. The coordinator never checks one."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def _stop(finish: api.Finish, *, called: bool) -> Json:
    if finish.limit == api.LENGTH_LIMIT_CONTEXT:
        reason = "model_context_window_exceeded"
    elif is_cut(finish):
        reason = "max_tokens"
    elif finish.stop:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if called else "end_turn"
    return {"stop_reason": reason, "stop_sequence": finish.stop or None}


def _input_usage(counts: api.Opening | api.Finish) -> Json:
    """Anthropic's input_tokens leaves out those that came from the cache."""
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
    }


def _usage(finish: api.Finish) -> Json:
    return _input_usage(finish) | {
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"thinking_tokens": finish.reasoning_tokens},
    }
