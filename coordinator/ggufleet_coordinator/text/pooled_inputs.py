"""Lays out the token ids that an embedding model or a reranker reads, and cuts them to fit.

A caller's text never yields a control token.
"""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED, ModelError, RequestError
from ggufleet.modelfile.vocabulary import WORDPIECE
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet_coordinator.text.tokenizer import Tokenizer

MAX_TOKENS = 2**21
"""The limit on all of a request's inputs together. Each pair repeats the query, so a request's size
in bytes does not bound them."""

_TEMPLATE = re.compile(r"(.*?)\{query\}(.*?)( ?)\{document\}(.*)", re.DOTALL)


@dataclass(eq=False)
class PooledInputs:
    """A request's inputs, end to end. Errors call them `name`."""

    name: str
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    lengths: list[int] = field(default_factory=list)
    first_segment_lengths: list[int] = field(default_factory=list)
    """For pairs, where each document begins."""
    truncated: list[int] = field(default_factory=list)

    def add(self, ids: list[int], *, truncated: bool) -> None:
        if not ids:
            raise RequestError.about(self._next, "has 0 tokens; it must have at least 1")
        if len(self.tokens) + len(ids) > MAX_TOKENS:
            raise RequestError.about(
                self.name, f"has over {MAX_TOKENS} tokens in all; split it into several requests"
            )
        if truncated:
            self.truncated.append(len(self.lengths))
        self.tokens.fromlist(ids)
        self.lengths.append(len(ids))

    def too_long(self, count: str, limit: int) -> RequestError:
        """Refuses the input that would be added next."""
        return RequestError.about(
            self._next,
            f"has {count}, and the model takes at most {limit}; shorten it, or set truncate",
            code=CONTEXT_LENGTH_EXCEEDED,
        )

    @property
    def _next(self) -> str:
        return f"{self.name}[{len(self.lengths)}]"


class InputLayout:
    """Puts a model's special tokens, or its reranking template, around texts.

    An input may have `limit` tokens. A longer one is refused, or with `truncate` is cut at its end,
    and keeps the special tokens that close it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer = Tokenizer(vocabulary)
        self._opening = [vocabulary.bos_id] if vocabulary.add_bos else []
        self.closing = [vocabulary.closing_id] if vocabulary.HasField("closing_id") else []
        self._template = _TEMPLATE.fullmatch(vocabulary.rerank_template)
        if vocabulary.rerank_template and not self._template:
            raise ModelError(
                "the model's reranking template lacks {query} followed by {document}; "
                "download or convert the model again"
            )

    def texts(self, texts: Iterable[str], limit: int, *, truncate: bool) -> PooledInputs:
        if limit < (least := len(self._opening + self.closing) + 1):
            raise RequestError.about("max_tokens", f"is {limit}; it must be at least {least}")
        encoded = self.tokenizer.encode_plain(list(texts))
        framed = (self._opening + ids + self.closing for ids in encoded)
        return self._fit("texts", framed, limit, truncate)

    def token_ids(self, rows: Iterable[list[int]], limit: int, *, truncate: bool) -> PooledInputs:
        """Nothing is added to ids."""
        return self._fit("tokens", rows, limit, truncate)

    def pairs(
        self,
        query: str,
        documents: Iterable[str],
        limit: int,
        *,
        truncate: bool,
        document_limit: int | None = None,
    ) -> PooledInputs:
        """Truncation takes from the longer of the two, as transformers' `longest_first` does."""
        head, between, tail, space = self._around(query)
        query_length = len(head) - len(self._around("")[0])
        room = limit - (len(head) - query_length) - len(tail)
        inputs = PooledInputs("documents")
        for whole in self.tokenizer.encode_plain([space + each for each in documents]):
            ids, first = whole[:document_limit], head
            if query_length + len(ids) > room:
                if not truncate or room < 2:
                    count = f"{len(head) + len(ids) + len(tail)} tokens with the query"
                    raise inputs.too_long(count, limit)
                half = (room + (query_length > len(ids))) // 2
                kept = min(query_length, max(room - len(ids), half))
                end = len(head) - between
                first, ids = head[: end - query_length + kept] + head[end:], ids[: room - kept]
            truncated = len(first) + len(ids) < len(head) + len(whole)
            inputs.add(first + ids + tail, truncated=truncated)
            inputs.first_segment_lengths.append(len(first))
        return inputs

    def _fit(
        self, name: str, rows: Iterable[list[int]], limit: int, truncate: bool
    ) -> PooledInputs:
        inputs = PooledInputs(name)
        for ids in rows:
            if too_long := len(ids) > limit:
                if not truncate:
                    raise inputs.too_long(f"{len(ids)} tokens", limit)
                closing = self.closing if ids[-1:] == self.closing else []
                ids = ids[: limit - len(closing)] + closing
            inputs.add(ids, truncated=too_long)
        return inputs

    def _around(self, query: str) -> tuple[list[int], int, list[int], str]:
        """Returns what a pair has around its document.

        That is the ids before it, how many of those follow the query, the ids after it, and a space
        that is tokenized with it, since BPE joins a space to the next word.
        """
        tokenizer = self.tokenizer
        if not self._template:
            between = self.closing * (1 if tokenizer.vocabulary.kind == WORDPIECE else 2)
            [ids] = tokenizer.encode_plain([query])
            return self._opening + ids + between, len(between), self.closing, ""
        before, middle, space, after = self._template.groups()
        *left, lead = tokenizer.control_pattern.split(before)
        trail, *right = tokenizer.control_pattern.split(middle)
        head = tokenizer.encode_parts([*left, lead + query + trail, *right], add_bos=True)
        between, tail = (
            tokenizer.encode(text, add_bos=False, parse_control=True) for text in (middle, after)
        )
        return head, len(between), tail, space
