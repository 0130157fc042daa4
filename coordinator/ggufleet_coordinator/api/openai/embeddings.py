"""Serves /v1/embeddings."""

from base64 import b64encode
from typing import Literal

import msgspec

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import Int32, Strict, parse
from ggufleet_coordinator.api.http.exchange import Exchange, run
from ggufleet_coordinator.requests.pooling import PooledReply, Pooling

_INLINE_FLOATS = 2**14
"""Writing this many as decimals holds the loop for about a millisecond."""

_FIELD_NAMES = {"texts": "input", r"tokens(\[\d+\])?(\.ids)?": r"input\1"}


class _Body(Strict, kw_only=True):
    IGNORED = frozenset({"user", "priority"})
    UNSUPPORTED = {"add_special_tokens": (True,), "normalize": (True,), "normalized": (True,)}  # noqa: RUF012

    model: str | None = None
    input: str | list[str | Int32 | list[Int32]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Int32 | None = None
    truncate: bool | None = None
    """Jina's and TEI's."""
    truncate_prompt_tokens: Int32 | None = None
    """vLLM's, in which -1 is the model's context."""


async def embeddings(pooling: Pooling, exchange: Exchange) -> None:
    exchange.field_names = _FIELD_NAMES | {"max_tokens": "truncate_prompt_tokens"}
    request, as_base64 = await exchange.read(_read)
    reply = await pooling.embed(request)
    slow = reply.values.size > _INLINE_FLOATS * (20 if as_base64 else 1)
    await exchange.send_json(await run(lambda: _write(reply, as_base64), slow=slow))


def _read(payload: bytes) -> tuple[api.EmbedRequest, bool]:
    body = parse(_Body, payload)
    cut = body.truncate_prompt_tokens
    request = api.EmbedRequest(
        model=body.model or "",
        dimensions=body.dimensions,
        truncate=bool(body.truncate) or cut == -1,
        max_tokens=None if cut == -1 else cut,
    )
    items = [body.input] if isinstance(body.input, str) else body.input
    texts = [each for each in items if isinstance(each, str)]
    rows = [each for each in items if isinstance(each, list)]
    ids = [each for each in items if isinstance(each, int)]
    if len(items) not in (len(texts), len(rows), len(ids)):
        raise RequestError.about("input", "is mixed; it must be texts, ids, or lists of ids")
    request.texts.extend(texts)
    request.tokens.extend(api.TokenIds(ids=row) for row in ([ids] if ids else rows))
    return request, body.encoding_format == "base64"


def _write(reply: PooledReply, as_base64: bool) -> bytes:
    # Each row is encoded alone, so that a thread gives up the GIL between rows.
    vectors = (
        b64encode(row.data).decode()
        if as_base64
        else msgspec.Raw(msgspec.json.encode(row.tolist()))
        for row in reply.values
    )
    return msgspec.json.encode(
        {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "model": reply.model,
            "usage": {"prompt_tokens": reply.prompt_tokens, "total_tokens": reply.prompt_tokens},
        }
    )
