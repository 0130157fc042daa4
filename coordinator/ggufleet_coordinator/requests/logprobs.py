"""Writes down the log-probabilities that a request asked for."""

import struct

from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Scores
from ggufleet_coordinator.requests.prepared import Plan

_ALTERNATIVE = struct.Struct("<if")
"""A record of ggufleet.sampling.ALTERNATIVE."""


class Logprobs:
    """Those of one choice. The prompt is scored only if it `opens` the reply."""

    def __init__(self, plan: Plan, *, opens: bool) -> None:
        self._tokenizer, self._prompt = plan.tokenizer, plan.prompt
        self._plain = plan.options.logprobs
        self._detailed = plan.options.HasField("top_logprobs")
        self._unread = api.Reply()
        self.unscored = range(0)
        """The positions in the prompt whose scores have yet to come."""
        if opens and plan.options.HasField("prompt_logprobs"):
            self._describe(self._unread.prompt.add(), plan.prompt[0], None)
            self.unscored = range(1, len(plan.prompt))

    @staticmethod
    def wanted(options: api.GenerationOptions) -> bool:
        detailed = options.HasField("top_logprobs") or options.HasField("prompt_logprobs")
        return options.logprobs or detailed

    def add(self, token: int, logprob: float, alternatives: bytes | None) -> None:
        if self._plain:
            self._unread.logprobs.append(logprob)
        if self._detailed:
            self._describe(self._unread.tokens.add(), token, logprob, alternatives)

    def add_scores(self, scores: Scores) -> None:
        alternatives = scores.alternatives or [b""] * len(scores.logprobs)
        for position, logprob, packed in zip(
            self.unscored, scores.logprobs, alternatives, strict=False
        ):
            self._describe(self._unread.prompt.add(), self._prompt[position], logprob, packed)
        self.unscored = self.unscored[len(scores.logprobs) :]

    def move_to(self, piece: api.Reply) -> None:
        """Hand over what has been added since the last piece."""
        piece.MergeFrom(self._unread)
        self._unread = api.Reply()

    def _describe(
        self, out: api.Token, token: int, logprob: float | None, alternatives: bytes | None = None
    ) -> None:
        data = self._tokenizer.token_bytes[token]
        out.id = token
        out.utf8 = data = data or self._tokenizer.vocabulary.tokens[token].encode()
        out.text = data.decode(errors="replace")
        if logprob is not None:
            out.logprob = logprob
        if alternatives:
            for other, other_logprob in _ALTERNATIVE.iter_unpack(alternatives):
                self._describe(out.alternatives.add(), other, other_logprob)
