"""A request that has been checked and encoded: all that its choices have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggufleet.sampling import noise_key
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Start
from ggufleet_coordinator.grammar.constraint import Grammar
from ggufleet_coordinator.requests.validation import defaulted
from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.reply_parser import TurnParser


@dataclass(frozen=True)
class Answering:
    """How a chat's reply is read."""

    markup: Markup
    tools: frozenset[str]
    """The names of those that it may call."""
    single_call: bool


@dataclass(frozen=True)
class Plan:
    prompt: Sequence[int]
    options: api.GenerationOptions
    seed: int
    tokenizer: Tokenizer
    context: int
    arrival: float
    grammar: Grammar | None
    chat: Answering | None
    cache_salt: bytes
    request_id: str
    origin: bytes

    def length_limit(self) -> tuple[int, api.LengthLimit.ValueType]:
        """The most tokens that prompt and reply may have together, and what says so."""
        wanted = len(self.prompt) + self.options.max_tokens
        if self.options.HasField("max_tokens") and wanted <= self.context:
            return wanted, api.LENGTH_LIMIT_MAX_TOKENS
        return self.context, api.LENGTH_LIMIT_CONTEXT

    def reader(self, choice: int) -> ReplyText:
        """What makes text of a choice's tokens: a TurnParser only if there can be markup."""
        stops = list(self.options.stop)
        if self.chat is None:
            return ReplyText(self.tokenizer, stops, self.prompt, constrained=bool(self.grammar))
        if not (self.chat.tools or self.chat.markup.think_tags or self.grammar):
            return ReplyText(self.tokenizer, stops)
        return TurnParser(
            self.chat.markup,
            self.prompt,
            stops,
            tools=self.chat.tools,
            seed=self.seed,
            choice=choice,
            constrained=self.grammar is not None,
        )

    def start(self, choice: int, stop_ids: frozenset[int]) -> Start:
        """The part of a choice's Start that is the same on any worker, at any time."""
        options = self.options
        temperature, top_p, repetition = defaulted(options)
        start = Start(
            max_length=self.length_limit()[0],
            stop_ids=sorted(stop_ids),
            noise_key=noise_key(self.seed, choice),
            temperature=temperature,
            top_k=options.top_k if options.top_k < self.tokenizer.size else 0,
            top_p=top_p,
            min_p=options.min_p,
            repetition_penalty=repetition,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            alternatives=options.top_logprobs,
            masked=self.grammar is not None,
            score_alternatives=options.prompt_logprobs,
        )
        start.logit_bias.MergeFrom(options.logit_bias)
        return start
