"""Writes our reply as a response object, and as the events that build one."""

import itertools
import re
import secrets
import time
from collections.abc import Iterator, Sequence

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.blocks import Block, Kind, is_cut
from ggufleet_coordinator.api.http.errors import HttpError
from ggufleet_coordinator.api.http.exchange import Json
from ggufleet_coordinator.api.openai.errors import openai_error
from ggufleet_coordinator.api.openai.responses.bodies import ResponsesBody

_ITEM_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_ITEM_ID = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{32})_(\d{1,9})", re.ASCII)
_EVENT_STEMS = {
    Kind.REASONING: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}


def locate_item(item_id: str) -> tuple[str, int] | None:
    """Returns the id of the response that has an item of ours, and the item's place in it."""
    found = _ITEM_ID.fullmatch(item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else None


class ResponseWriter:
    """Implements BlockEvents. Each block is one output item."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        self._token = secrets.token_hex(16)
        self.id = f"resp_{self._token}"
        self._numbers = itertools.count()
        self._begun: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "store": body.store is not False,
            "temperature": body.temperature,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": body.top_p,
            "truncation": "disabled",
        }

    def response(self, blocks: Sequence[Block], finish: api.Finish) -> Json:
        cut = is_cut(finish)
        return self._begun | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(block, done=True) for block in blocks],
            "usage": _usage(finish),
            "seed": finish.seed,
        }

    def began(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._begun)
        yield self._event("response.in_progress", response=self._begun)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, done=False)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind is not Kind.CALL:
            yield self._within(block, "response.content_part.added", part=_part(block.kind, ""))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        logprobs: Json = {"logprobs": []} if block.kind is Kind.TEXT else {}
        yield self._within(block, f"{_EVENT_STEMS[block.kind]}.delta", delta=text, **logprobs)

    def closed(self, block: Block) -> Iterator[Json]:
        name, text = f"{_EVENT_STEMS[block.kind]}.done", block.text
        if block.kind is Kind.CALL:
            yield self._within(block, name, name=block.call.name, arguments=text)
        else:
            logprobs: Json = {"logprobs": []} if block.kind is Kind.TEXT else {}
            yield self._within(block, name, text=text, **logprobs)
            yield self._within(block, "response.content_part.done", part=_part(block.kind, text))
        item = self._item(block, done=True)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def ended(self, response: Json) -> Json:
        return self._event(f"response.{response['status']}", response=response)

    def failed(self, error: HttpError) -> list[Json]:
        """OpenAI's client raises on the first event's `error`. Others wait for the second event."""
        details = {"code": error.code, "message": error.message, "param": error.field}
        # A response's own error code is one of a fixed few.
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response = self._begun | {"status": "failed", "error": details | {"code": code}}
        return [self._event("error", **details, **openai_error(error)), self.ended(response)]

    def _item(self, block: Block, *, done: bool) -> Json:
        status = "in_progress" if not done else "incomplete" if block.cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_part(block.kind, block.text)] if done else []
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._token}_{block.index}"

    def _within(self, block: Block, kind: str, /, **fields: object) -> Json:
        if block.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _part(kind: Kind, text: str) -> Json:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(finish: api.Finish) -> Json:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
    }
