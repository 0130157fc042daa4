"""Writes down the log-probabilities that a request asked for."""

import struct

from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Scores
from ggufleet_coordinator.requests.prepared import PreparedRequest

_TOP_LOGPROB = struct.Struct("<if")
"""A record of ggufleet.sampling.ALTERNATIVE."""


class Logprobs:
    """Collects one choice's log-probabilities between the pieces of its reply."""

    def __init__(self, request: PreparedRequest) -> None:
        self._tokenizer, self._prompt = request.text.tokenizer, request.prompt
        self._plain = request.options.logprobs
        self._detailed = request.options.HasField("top_logprobs")
        self._of_prompt = request.options.HasField("prompt_logprobs")
        self._unread = api.Reply()

    @staticmethod
    def wanted(options: api.GenerationOptions) -> bool:
        detailed = options.HasField("top_logprobs") or options.HasField("prompt_logprobs")
        return options.logprobs or detailed

    def add(self, token: int, logprob: float, top_logprobs: bytes | None) -> None:
        if self._plain:
            self._unread.logprobs.append(logprob)
        if self._detailed:
            self._describe(self._unread.tokens.add(), token, logprob, top_logprobs)

    def begin_prompt(self) -> range:
        """Returns the positions whose prompt logprobs are wanted. The first token has none."""
        if not self._of_prompt:
            return range(0)
        self._describe(self._unread.prompt.add(), self._prompt[0], None)
        return range(1, len(self._prompt))

    def add_prompt(self, positions: range, scores: Scores) -> None:
        tops = scores.alternatives or [b""] * len(scores.logprobs)
        for position, logprob, top in zip(positions, scores.logprobs, tops, strict=False):
            self._describe(self._unread.prompt.add(), self._prompt[position], logprob, top)

    def move_to(self, piece: api.Reply) -> None:
        """Hand over what has been added since the last piece."""
        piece.MergeFrom(self._unread)
        self._unread = api.Reply()

    def _describe(
        self, out: api.Token, token: int, logprob: float | None, top_logprobs: bytes | None = None
    ) -> None:
        data = self._tokenizer.token_bytes[token]
        out.id = token
        out.utf8 = data = data or self._tokenizer.vocabulary.tokens[token].encode()
        out.text = data.decode(errors="replace")
        if logprob is not None:
            out.logprob = logprob
        if top_logprobs:
            for other, other_logprob in _TOP_LOGPROB.iter_unpack(top_logprobs):
                self._describe(out.alternatives.add(), other, other_logprob)
