"""A request that has been checked and encoded: all that its choices have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from ggufleet.sampling import noise_key
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Start
from ggufleet_coordinator.requests.chat import Grammars, ReplyRules
from ggufleet_coordinator.requests.model_text import ModelText
from ggufleet_coordinator.requests.validation import defaulted

MAX_PROMPT_LOGPROBS = 2**19
"""This counts the prompt's top logprobs too. All travel in one message, at about 25 bytes each."""
MAX_WHOLE_LOGPROBS = 3 * 2**19
"""This limit is on all choices of an unstreamed reply. With the prompt's they fit one message."""


@dataclass(frozen=True)
class PreparedRequest:
    prompt: Sequence[int]
    options: api.GenerationOptions
    seed: int
    text: ModelText
    context: int
    arrival: float
    grammars: Grammars
    rules: ReplyRules | None
    """These are a chat's. A raw prompt has none."""
    branch_points: Sequence[int]
    cache_salt: bytes
    """The request shares cached prefixes only with those that have the same salt."""
    request_id: str
    origin: bytes

    @property
    def reasoning_budget(self) -> int | None:
        """The most tokens of reasoning, if the reply could have more."""
        budget = self.rules.max_reasoning_tokens if self.rules else None
        room = self.length_limit()[0] - len(self.prompt)
        return budget if budget is not None and budget < room else None

    @property
    def masked(self) -> bool:
        """Whether masks limit its tokens."""
        return any(self.grammars) or self.reasoning_budget is not None

    def length_limit(self) -> tuple[int, api.LengthLimit.ValueType]:
        """Returns the most tokens that prompt and reply may have, and which limit that is."""
        wanted = len(self.prompt) + self.options.max_tokens
        if self.options.HasField("max_tokens") and wanted <= self.context:
            return wanted, api.LENGTH_LIMIT_MAX_TOKENS
        return self.context, api.LENGTH_LIMIT_CONTEXT

    def start(self, choice: int, stop_ids: frozenset[int]) -> Start:
        """Returns the part of a choice's Start that is the same on any worker, at any time."""
        options = self.options
        temperature, top_p, repetition = defaulted(options)
        start = Start(
            max_length=self.length_limit()[0],
            stop_ids=sorted(stop_ids),
            noise_key=noise_key(self.seed, choice),
            temperature=temperature,
            top_k=options.top_k if options.top_k < self.text.tokenizer.size else 0,
            top_p=top_p,
            min_p=options.min_p,
            repetition_penalty=repetition,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            alternatives=options.top_logprobs,
            masked=self.masked,
            grammar_key=sum(each.key for each in self.grammars if each) % 2**64,
            score_alternatives=options.prompt_logprobs,
            branch_points=self.branch_points,
            cache_salt=self.cache_salt,
            request_id=self.request_id,
        )
        start.logit_bias.MergeFrom(options.logit_bias)
        return start


def check_fit(length: int, context: int, options: api.GenerationOptions, *, whole: bool) -> None:
    """Refuse a prompt of `length` tokens that outgrows the context, or a message of its reply."""
    if length == 0:
        raise RequestError("the prompt has 0 tokens; it must have at least 1")
    if length > context:
        raise RequestError(
            f"the prompt has {length} tokens; the model's context holds {context}",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
    count = length * (1 + options.prompt_logprobs)
    if options.HasField("prompt_logprobs") and count > MAX_PROMPT_LOGPROBS:
        raise RequestError.about(
            "prompt_logprobs",
            f"is {options.prompt_logprobs}, which for {length} tokens makes "
            f"{count} log-probabilities; the limit is {MAX_PROMPT_LOGPROBS}",
        )
    # A single choice is exempt, or on a long context top logprobs would always need max_tokens.
    if whole and options.n > 1 and options.HasField("top_logprobs"):
        most = MAX_WHOLE_LOGPROBS // (options.n * (1 + options.top_logprobs))
        given = options.HasField("max_tokens")
        if context - length > most and (options.max_tokens > most or not given):
            raise RequestError.about(
                "max_tokens",
                f"is {options.max_tokens if given else 'not set'}; it must be at most "
                f"{most} for a whole reply of {options.n} choices with {options.top_logprobs} "
                "alternatives to a token",
            )
