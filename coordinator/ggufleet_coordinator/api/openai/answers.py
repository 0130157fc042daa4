"""Writes our replies as OpenAI's completions and chunks."""

import codecs
import secrets
import time

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.exchange import Json

_FINISH_REASONS = {
    api.FINISH_REASON_END_OF_TURN: "stop",
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_DEADLINE: "length",
}

_LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for -inf, which JSON lacks."""


class ChatChoices:
    """Writes the choices of a chat completion."""

    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: api.ChatRequest) -> None:
        self._logprobs = request.options.HasField("top_logprobs")
        self._count = request.options.n or 1

    def openings(self) -> list[Json]:
        """A stream's first chunks. OpenAI's own client joins the rest wrongly without them."""
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [_choice(api.Reply(choice=index), None) | opening for index in range(self._count)]

    def whole(self, reply: api.Reply) -> Json:
        content = reply.text if reply.text or not reply.tool_calls else None
        message: Json = {"role": "assistant", "content": content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        return self._choice(reply) | {"message": message}

    def piece(self, piece: api.Reply) -> Json:
        delta: Json = {}
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [_call(part) | {"index": part.index} for part in piece.tool_calls]
        return self._choice(piece) | {"delta": delta}

    def _choice(self, reply: api.Reply) -> Json:
        logprobs = None
        if self._logprobs:
            logprobs = {
                "content": [
                    _token(token) | {"top_logprobs": list(map(_token, token.alternatives))}
                    for token in reply.tokens
                ]
            }
        return _choice(reply, logprobs)


class TextChoices:
    """Writes the choices of one prompt's completion."""

    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: api.GenerateRequest) -> None:
        self._request = request
        self._logprobs = request.options.HasField("top_logprobs")
        self._offsets: dict[int, _Offsets] = {}

    def openings(self) -> list[Json]:
        return []

    def piece(self, piece: api.Reply) -> Json:
        text, tokens = piece.text, list(piece.tokens)
        if piece.HasField("opening"):
            spelled = b"".join(token.utf8 for token in piece.prompt).decode(errors="replace")
            echo = spelled and (self._request.text or spelled)
            text, tokens = echo + text, [*piece.prompt, *tokens]
            # The tokens may spell more than the caller wrote: a BOS, or a leading space.
            self._offsets[piece.choice] = _Offsets(len(echo) - len(spelled))
        logprobs = None
        if self._logprobs:
            logprobs = {
                "tokens": list(map(_spelling, tokens)),
                "token_logprobs": list(map(_logprob, tokens)),
                "top_logprobs": list(map(_likeliest, tokens)),
                "text_offset": list(map(self._offsets[piece.choice].next, tokens)),
            }
        return _choice(piece, logprobs) | {"text": text}

    whole = piece


class _Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self, start: int) -> None:
        self._offset = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, token: api.Token) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(token.utf8))
        return max(offset, 0)


def heading(prefix: str, kind: str, model: str) -> Json:
    """What an answer, or each chunk of it, begins with."""
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


class UsageTotals:
    """Adds up replies, or pieces as they come. A prompt counts once, whatever its choices."""

    def __init__(self) -> None:
        self._prompt = self._cached = self._completion = self._reasoning = 0

    def add(self, reply: api.Reply) -> None:
        self._completion += len(reply.token_ids)
        self._reasoning += reply.finish.reasoning_tokens
        if reply.choice == 0:
            self._prompt += reply.opening.prompt_tokens
            self._cached += reply.opening.cached_tokens

    def json(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }


def _choice(reply: api.Reply, logprobs: Json | None) -> Json:
    choice: Json = {"index": reply.choice, "logprobs": logprobs, "finish_reason": None}
    if reply.HasField("finish"):
        choice |= {"finish_reason": _FINISH_REASONS[reply.finish.reason], "seed": reply.finish.seed}
        if odds := reply.choice_probabilities:
            choice["choice_probabilities"] = {each.text: each.probability for each in odds}
    return choice


def _call(call: api.ToolCall) -> Json:
    """A whole call, or a part of one. Clients join whatever a later part repeats."""
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _token(token: api.Token) -> Json:
    return {"token": token.text, "logprob": _logprob(token), "bytes": list(token.utf8)}


def _logprob(token: api.Token) -> float | None:
    return max(token.logprob, _LEAST_LOGPROB) if token.HasField("logprob") else None


def _likeliest(token: api.Token) -> Json | None:
    if not token.HasField("logprob"):
        return None
    likeliest: Json = {}
    for each in (*token.alternatives, token):
        likeliest.setdefault(_spelling(each), _logprob(each))
    return likeliest


def _spelling(token: api.Token) -> str:
    """Parts of characters are spelled out as OpenAI does, or they would be one key."""
    if token.text.encode() == token.utf8:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
