"""The results that a client returns, and the functions that read them from protobuf messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ggufleet.v1 import inference_pb2 as api


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that the fleet serves. `devices` has an entry for each of its workers."""

    name: str
    architecture: str
    context_length: int
    vocabulary_size: int
    devices: list[str]
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    """The options that its file recommends, such as {"temperature": 0.6, "top_k": 20}."""
    task: Literal["generate", "embed", "rerank"] = "generate"
    dimensions: int | None = None
    """For an embedding model, the number of values in a vector."""


@dataclass(frozen=True, kw_only=True)
class Finish:
    """How a reply ended and what it took."""

    reason: Literal["end_of_turn", "stop", "tool_calls", "length", "deadline", "cancelled"]
    limit: Literal["max_tokens", "context"] | None = None
    """With "length", the limit that was reached."""
    stop: str | None = None
    """With "stop", the string that matched."""
    stop_id: int | None = None
    """With "stop", the one of `stop_ids` that came."""
    seed: int | None
    """It is None, and the counts are 0, only when a stream was cancelled before its first piece."""
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    """How many of `completion_tokens` came before the answer began."""
    drafted_tokens: int = field(default=0, compare=False)
    """How many tokens speculation drafted. That depends on the load, and changes no token."""
    accepted_tokens: int = field(default=0, compare=False)
    """How many of `completion_tokens` were such drafts."""
    first_token_seconds: float
    total_seconds: float
    request_id: str = field(compare=False)
    """What the logs of the coordinator and the worker call the request."""


@dataclass(frozen=True, kw_only=True)
class Token:
    """A token and its log-probability in the model's own distribution."""

    id: int
    text: str
    """With U+FFFD for part of a character. `utf8` is exact."""
    utf8: bytes
    logprob: float | None
    """None for a prompt's first token."""
    alternatives: list["Token"]
    """The likeliest tokens in its place, likeliest first."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call of a tool. In a Piece it is a part: the first with each index has the id and name."""

    id: str
    name: str
    arguments: str
    """A JSON object, as text."""
    index: int = 0


@dataclass(frozen=True, kw_only=True)
class _Content:
    choice: int
    """Which of the `n` choices this is, from 0."""
    text: str
    reasoning: str
    """What the model wrote between think tags."""
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[float]
    """With `logprobs`, one for each of `token_ids`."""
    tokens: list[Token]
    """With `top_logprobs`, one for each of `token_ids`."""
    prompt: list[Token]
    """With `prompt_logprobs`, the prompt's tokens. Only choice 0 has them, in its first piece."""
    choice_probabilities: dict[str, float] = field(default_factory=dict)
    """With the option of that name, the probability of each of `choices`, in the last piece."""


@dataclass(frozen=True, kw_only=True)
class Piece(_Content):
    """The next part of a streamed reply: one token, or several if they came faster than read."""

    finish: Finish | None
    """Set on a choice's last piece."""


@dataclass(frozen=True, kw_only=True)
class Reply(_Content):
    """A whole reply."""

    finish: Finish
    other_choices: list["Reply"] = field(default_factory=list)
    """On choice 0, the others in order."""


def read_models(response: api.ListModelsResponse) -> list[Model]:
    return [
        Model(
            name=model.name,
            architecture=model.architecture,
            context_length=model.context_length,
            vocabulary_size=model.vocabulary_size,
            devices=list(model.devices),
            sampling_defaults=read_sampling(model.sampling_defaults),
            task=task_name(model.task),
            dimensions=model.dimensions or None,
        )
        for model in response.models
    ]


def task_name(task: api.Task.ValueType) -> Literal["generate", "embed", "rerank"]:
    name: Any = api.Task.Name(task or api.TASK_GENERATE).removeprefix("TASK_").lower()
    return name  # type: ignore[no-any-return]


def read_sampling(defaults: api.SamplingDefaults) -> dict[str, float]:
    """Seven digits turn a float32 back into the 0.6 that its author wrote."""
    return {
        option.name: float(f"{value:.7g}") if isinstance(value, float) else value
        for option, value in defaults.ListFields()
    }


def read_response(response: api.GenerateResponse | api.ChatResponse) -> Reply:
    choices = response.reply, *response.other_choices
    return gather_choices([read_reply(each, read_finish(each.finish)) for each in choices])


def gather_choices(choices: Sequence[Reply]) -> Reply:
    return replace(choices[0], other_choices=list(choices[1:]))


def read_reply(reply: api.Reply, finish: Finish) -> Reply:
    return Reply(**_read_content(reply), finish=finish)


def read_piece(piece: api.Reply) -> Piece:
    finish = read_finish(piece.finish) if piece.HasField("finish") else None
    return Piece(**_read_content(piece), finish=finish)


def read_finish(finish: api.Finish) -> Finish:
    reason: Any = api.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()
    limit: Any = api.LengthLimit.Name(finish.limit).removeprefix("LENGTH_LIMIT_").lower()
    return Finish(
        reason=reason,
        limit=limit if finish.limit else None,
        stop=finish.stop or None,
        stop_id=finish.stop_id if finish.HasField("stop_id") else None,
        seed=finish.seed,
        prompt_tokens=finish.prompt_tokens,
        cached_tokens=finish.cached_tokens,
        completion_tokens=finish.completion_tokens,
        reasoning_tokens=finish.reasoning_tokens,
        drafted_tokens=finish.drafted_tokens,
        accepted_tokens=finish.accepted_tokens,
        first_token_seconds=finish.first_token_seconds,
        total_seconds=finish.total_seconds,
        request_id=finish.request_id,
    )


def _read_content(reply: api.Reply) -> dict[str, Any]:
    return {
        "choice": reply.choice,
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [
            ToolCall(id=call.id, name=call.name, arguments=call.arguments, index=call.index)
            for call in reply.tool_calls
        ],
        "token_ids": list(reply.token_ids),
        "logprobs": list(reply.logprobs),
        "tokens": _read_tokens(reply.tokens),
        "prompt": _read_tokens(reply.prompt),
        "choice_probabilities": {c.text: c.probability for c in reply.choice_probabilities},
    }


def _read_tokens(tokens: Iterable[api.Token]) -> list[Token]:
    return [
        Token(
            id=token.id,
            text=token.text,
            utf8=token.utf8,
            logprob=token.logprob if token.HasField("logprob") else None,
            alternatives=_read_tokens(token.alternatives),
        )
        for token in tokens
    ]
