"""Serves /v1/rerank and /v2/rerank."""

from typing import Any

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import Int32, Strict, parse
from ggufleet_coordinator.api.http.errors import HttpError
from ggufleet_coordinator.api.http.exchange import Exchange, Json
from ggufleet_coordinator.api.openai.errors import openai_error
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.pooling import Pooling

_Document = str | dict[str, Any]


class _Body(Strict, kw_only=True):
    IGNORED = frozenset({"user", "priority"})
    UNSUPPORTED = {"max_chunks_per_doc": (1,), "return_embeddings": (False,)}  # noqa: RUF012

    model: str | None = None
    query: str
    documents: list[_Document]
    top_n: Int32 | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: Int32 | None = None
    truncate: bool | None = None
    truncation: bool | None = None
    """Jina's name for `truncate`."""


async def rerank(pooling: Pooling, exchange: Exchange) -> None:
    exchange.field_names = {"max_document_tokens": "max_tokens_per_doc"}
    body, request = await exchange.read(_read)
    response = await pooling.rerank(request)
    results: list[Json] = []
    for each in response.results:
        results.append({"index": each.index, "relevance_score": each.relevance_score})
        if body.return_documents:
            document = body.documents[each.index]
            results[-1]["document"] = {"text": document} if isinstance(document, str) else document
    tokens = response.prompt_tokens
    await exchange.send_json(
        {
            "id": current_request.get().request_id,
            "object": "list",
            "model": response.model,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }
    )


def rerank_error(error: HttpError) -> Json:
    """Cohere's clients read `message`, and Jina's `detail`."""
    return openai_error(error) | {"message": error.message, "detail": error.message}


def _read(payload: bytes) -> tuple[_Body, api.RerankRequest]:
    body = parse(_Body, payload)
    fields = body.rank_fields or ["text"]
    return body, api.RerankRequest(
        model=body.model or "",
        query=body.query,
        documents=[_text(each, index, fields) for index, each in enumerate(body.documents)],
        top_n=body.top_n or 0,
        truncate=bool(body.truncate or body.truncation),
        max_document_tokens=body.max_tokens_per_doc,
    )


def _text(document: _Document, index: int, fields: list[str]) -> str:
    """An object is ranked by one field's text, or by a line of `NAME: TEXT` for each of several."""
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            raise RequestError.about(
                f"documents[{index}]",
                f"has no string under {name[:100]!r}; add one, or name its fields in rank_fields",
            )
    if len(fields) == 1:
        return str(document[fields[0]])
    return "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(fields))
