"""Works out how likely the model is to answer with each text of a `choices` format.

Each text is scored as a continuation of the prompt and the reply's reasoning. The prefix cache
holds those by then, so a text costs little more than its own tokens.
"""

import asyncio
import math
from collections.abc import Sequence

from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED, GgufleetError, RequestError
from ggufleet.rpc.status import INTERNAL_ERROR, ServerError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Scores, Start
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.prepared import PreparedRequest
from ggufleet_coordinator.workers.catalog import ModelFile
from ggufleet_coordinator.workers.sequence import TokenSequence

_AT_ONCE = 8
"""Scoring skips the queue, since its request was admitted. So it takes few places at a time."""


class _Scoring(TokenSequence):
    """A sequence that generates nothing, and sums the log-probabilities of its last tokens."""

    def __init__(self, request: PreparedRequest, context: list[int], ending: Sequence[int]) -> None:
        tokens = [*context, *ending]
        start = Start(
            max_length=len(tokens),
            top_p=1,
            cache_salt=request.cache_salt,
            request_id=request.request_id,
        )
        super().__init__(tokens, (), start)
        self.prompt_logprobs_due = range(len(context), len(tokens))
        self.logprob = 0.0
        self.error: GgufleetError | None = None
        self.done = asyncio.Event()

    def begin(self, cached_tokens: int) -> None:
        """Only a faulty worker proposes a token here, which `accept` reports."""

    def accept(self, token: int, logprob: float, top_logprobs: bytes | None, now: float) -> None:
        self.fail(ServerError(INTERNAL_ERROR))

    def accept_prompt_logprobs(self, scores: Scores) -> None:
        self.logprob += sum(scores.logprobs)
        self.prompt_logprobs_due = self.prompt_logprobs_due[len(scores.logprobs) :]
        if not self.prompt_logprobs_due:
            self.end()

    def fail(self, error: GgufleetError) -> None:
        if not self.ended:
            self.error = error
            self.end()

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self.done.set()
            if self.on_change:
                self.on_change()
                self.on_change = None


async def choice_probabilities(
    request: PreparedRequest, reasoning: Sequence[int], pool: ModelFile
) -> list[api.ChoiceProbability]:
    """`reasoning` is the reply's tokens before its answer."""
    texts = list(dict.fromkeys(request.options.format.choices.texts))
    endings: list[list[int]] = await asyncio.to_thread(
        list, map(request.text.tokenizer.encode_continuation, texts)
    )
    if not all(endings):
        raise RequestError.about("format.choices", "has a text that the model cannot spell")
    context = [*request.prompt, *reasoning]
    if (length := len(context) + max(map(len, endings))) > request.context:
        raise RequestError.about(
            "format.choices",
            f"needs {length} tokens to be scored; the model's context holds {request.context}",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
    # The texts count as prompt in the caller's usage. Their context is in the prefix cache.
    current_request.get().usages[-1].prompt_tokens += sum(map(len, endings))
    logprobs: list[float] = []
    for start in range(0, len(endings), _AT_ONCE):
        batch = [_Scoring(request, context, each) for each in endings[start : start + _AT_ONCE]]
        logprobs += await _score(batch, pool)
    return [
        api.ChoiceProbability(text=text, probability=probability)
        for text, probability in zip(texts, _shares(endings, logprobs), strict=True)
    ]


async def _score(batch: Sequence[_Scoring], pool: ModelFile) -> list[float]:
    try:
        for scoring in batch:
            pool.place(scoring)
        for scoring in batch:
            await scoring.done.wait()
            if scoring.error:
                raise scoring.error
        return [scoring.logprob for scoring in batch]
    finally:
        for scoring in batch:
            scoring.end()


def _shares(endings: Sequence[list[int]], logprobs: Sequence[float]) -> list[float]:
    """Scales the probabilities to add up to 1.

    The probability of "no" includes that of "no way", so the longer text's is taken out of it.
    """
    if (most := max(logprobs)) == -math.inf:
        raise RequestError.about("format.choices", "has only texts that the model rules out")
    masses = [math.exp(logprob - most) for logprob in logprobs]
    longest_first = sorted(range(len(endings)), key=lambda index: -len(endings[index]))
    for rank, index in enumerate(longest_first):
        stem = endings[index]
        longer = (i for i in longest_first[:rank] if endings[i][: len(stem)] == stem)
        masses[index] = max(masses[index] - sum(masses[i] for i in longer), 0.0)
    total = sum(masses)
    return [mass / total for mass in masses]
