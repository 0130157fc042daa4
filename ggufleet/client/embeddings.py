"""The requests and results of `embed` and `rerank`."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from ggufleet.client.options import build
from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api

Inputs = str | Iterable[str] | Iterable[int] | Iterable[Iterable[int]]
"""One text or many, or the token ids of one input or of many."""


class EmbedOptions(TypedDict, total=False):
    """None is the same as leaving one out."""

    model: str | None
    """May be left out while the fleet serves only one embedding model."""
    dimensions: int | None
    """Keeps this many of each vector's first values, and scales them to a length of 1."""
    truncate: bool | None
    """Cuts an input that exceeds the context, where it would otherwise be refused."""
    max_tokens: int | None
    """Cuts each input to this many tokens, or to the context if that is shorter."""


class RerankOptions(TypedDict, total=False):
    """None is the same as leaving one out."""

    model: str | None
    """May be left out while the fleet serves only one reranker."""
    top_n: int | None
    """Keeps only the best n."""
    truncate: bool | None
    """Cuts a query and a document that exceed the context together, the longer first."""
    max_document_tokens: int | None
    """Cuts each document to this many tokens, and implies `truncate`."""


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    """A vector of length 1 for each input. `numpy.asarray` makes a matrix of it with no copy."""

    packed: bytes = field(repr=False)
    """The vectors end to end, as little-endian float32."""
    dimensions: int
    model: str
    fingerprint: str
    """Names the model's file. Vectors from different files do not belong in one index."""
    prompt_tokens: int
    truncated: list[int]
    """The indexes of the inputs that were cut."""

    @cached_property
    def vectors(self) -> list[list[float]]:
        return list(map(list, struct.iter_unpack(f"<{self.dimensions}f", self.packed)))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = len(self.packed) // (4 * self.dimensions), self.dimensions
        return {"version": 3, "shape": shape, "typestr": "<f4", "data": self.packed}


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int
    """Its place among the documents that were given."""
    relevance_score: float
    """From 0 to 1."""
    document: str


@dataclass(frozen=True, kw_only=True)
class Ranking:
    results: list[RankedDocument]
    """The best first."""
    model: str
    prompt_tokens: int
    truncated: list[int]
    """The indexes of the documents whose pairs were cut."""


def embed_request(inputs: Inputs, options: EmbedOptions) -> api.EmbedRequest:
    listed: list[Any] = [inputs] if isinstance(inputs, str | bytes) else list(inputs)
    if not listed or isinstance(listed[0], str | bytes):
        return build(api.EmbedRequest, texts=listed, **options)
    rows = listed if isinstance(listed[0], Iterable) else [listed]
    return build(api.EmbedRequest, tokens=[{"ids": row} for row in rows], **options)


def rerank_request(
    query: str, documents: Iterable[str], options: RerankOptions
) -> api.RerankRequest:
    if isinstance(documents, str):  # Protobuf would make a document of each character.
        raise RequestError.about("documents", "is a string; it must be a list of strings")
    return build(api.RerankRequest, query=query, documents=documents, **options)


def read_embeddings(response: api.EmbedResponse) -> Embeddings:
    dimensions = len(response.embeddings[0].values)
    # On the wire an Embedding ends with its floats, which spares making an object of each.
    rows = (each.SerializeToString()[-4 * dimensions :] for each in response.embeddings)
    return Embeddings(
        packed=b"".join(rows),
        dimensions=dimensions,
        model=response.model,
        fingerprint=response.fingerprint,
        prompt_tokens=response.prompt_tokens,
        truncated=list(response.truncated),
    )


def read_ranking(request: api.RerankRequest, response: api.RerankResponse) -> Ranking:
    return Ranking(
        results=[
            RankedDocument(
                index=each.index,
                relevance_score=each.relevance_score,
                document=request.documents[each.index],
            )
            for each in response.results
        ],
        model=response.model,
        prompt_tokens=response.prompt_tokens,
        truncated=list(response.truncated),
    )
