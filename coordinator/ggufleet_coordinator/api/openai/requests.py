"""OpenAI's requests as ours."""

from typing import cast

from ggufleet.errors import RequestError
from ggufleet.sampling import MAX_ALTERNATIVES
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.openai import bodies
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.prepared import MAX_PROMPT_LOGPROBS

_TOOL_MODES = {"none": api.TOOL_MODE_NONE, "required": api.TOOL_MODE_REQUIRED}


def chat_request(body: bodies.ChatBody) -> api.ChatRequest:
    options = _options(body)
    if body.max_completion_tokens is not None:
        options.max_tokens = body.max_completion_tokens
    if body.logprobs:
        options.top_logprobs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise RequestError.about(
            "top_logprobs", f"is {body.top_logprobs}; logprobs must then be true"
        )
    choice = _tool_choice(body)
    return api.ChatRequest(
        model=body.model or "",
        messages=(_message(each, index) for index, each in enumerate(body.messages)),
        options=options,
        tools=(_tool(each.function, index, choice) for index, each in enumerate(body.tools or ())),
        tool_choice=choice,
        template_options=bodies.text_of(body.chat_template_kwargs),
    )


def completion_requests(body: bodies.CompletionBody) -> list[api.GenerateRequest]:
    """One for each prompt."""
    prompts, choices = _prompts(body), body.n or 1
    if body.best_of not in (None, choices):
        raise RequestError.about("best_of", f"is {body.best_of}; it must equal n, or be left out")
    if body.echo and choices > 1:
        raise RequestError.about("echo", f"is true, so n must be 1, not {choices}")
    if len(prompts) > 1:
        _check_batch(body, prompts, choices)
    options = _options(body)
    if body.logprobs is not None:
        if not 0 <= body.logprobs <= MAX_ALTERNATIVES:
            raise RequestError.about(
                "logprobs", f"is {body.logprobs}; it must be from 0 to {MAX_ALTERNATIVES}"
            )
        options.top_logprobs = body.logprobs
    if body.echo:  # Even with no logprobs: this is how token ids come back as text.
        options.prompt_logprobs = body.logprobs or 0
    return [
        api.GenerateRequest(model=body.model or "", options=options, text=prompt)
        if isinstance(prompt, str)
        else api.GenerateRequest(
            model=body.model or "", options=options, tokens=api.TokenIds(ids=prompt)
        )
        for prompt in prompts
    ]


def _prompts(body: bodies.CompletionBody) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise RequestError.about(
            "prompt", "mixes token ids with prompts; it must hold one or the other"
        )
    return cast(list[str | list[int]], body.prompt)


def _check_batch(body: bodies.CompletionBody, prompts: list[str | list[int]], choices: int) -> None:
    """Several prompts may ask for no more than one could."""
    if body.stream:
        raise RequestError.about("prompt", f"has {len(prompts)} prompts; a stream takes only 1")
    if len(prompts) * max(choices, 1) > validation.MAX_CHOICES:
        raise RequestError.about(
            "prompt",
            f"has {len(prompts)} prompts, with n {choices}; "
            f"the limit is {validation.MAX_CHOICES} choices in all",
        )
    scores = sum(map(len, prompts)) * (1 + (body.logprobs or 0))
    if body.echo and scores > MAX_PROMPT_LOGPROBS:
        raise RequestError.about(
            "prompt",
            f"has up to {scores} log-probabilities to echo; the limit is {MAX_PROMPT_LOGPROBS}",
        )


def _options(body: bodies.Body) -> api.GenerationOptions:
    if body.seed is not None and not -(2**63) <= body.seed < 2**64:
        raise RequestError.about(
            "seed", f"is out of range; it must be from {-(2**63)} to {2**64 - 1}"
        )
    return api.GenerationOptions(
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty or 0,
        presence_penalty=body.presence_penalty or 0,
        logit_bias=body.logit_bias,
        seed=None if body.seed is None else body.seed % 2**64,
        n=body.n,
        max_tokens=body.max_tokens,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        ignore_eos=bool(body.ignore_eos),
        format=_format(body.response_format),
    )


def _format(asked: bodies.ResponseFormat | None) -> api.Format | None:
    if asked is None:
        return None
    schema = bodies.text_of(asked.json_schema.schema) if asked.json_schema else ""
    if bool(schema) != (asked.type == "json_schema"):
        raise RequestError.about(
            "response_format.json_schema", "must hold a schema exactly when the type is json_schema"
        )
    return None if asked.type == "text" else api.Format(json_schema=schema or '{"type": "object"}')


def _message(message: bodies.Message, index: int) -> api.Message:
    content = message.content or ""
    if message.content is None and message.role != "assistant":
        raise RequestError.about(
            f"messages[{index}].content", "is missing; only an assistant's may be"
        )
    return api.Message(
        role="system" if message.role == "developer" else message.role,
        content="\n".join(part.text for part in content) if isinstance(content, list) else content,
        reasoning=message.reasoning_content or "",
        tool_calls=(
            api.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
            for call in message.tool_calls or ()
        ),
        tool_call_id=message.tool_call_id or "",
        name=message.name or "",
    )


def _tool(function: bodies.Function, index: int, choice: api.ToolChoice) -> api.Tool:
    if function.strict and choice.mode == api.TOOL_MODE_UNSPECIFIED:
        raise RequestError.about(
            f"tools[{index}].function.strict",
            "is true, but arguments are held to their schema only "
            "where tool_choice is required or names a function",
        )
    parameters = bodies.text_of(function.parameters)
    return api.Tool(
        name=function.name, description=function.description or "", parameters=parameters
    )


def _tool_choice(body: bodies.ChatBody) -> api.ToolChoice:
    choice = api.ToolChoice(single_call=body.parallel_tool_calls is False)
    if isinstance(body.tool_choice, bodies.Tool):
        if not body.tool_choice.function.name:
            raise RequestError.about(
                "tool_choice.function.name", "is empty; it must name one of the tools"
            )
        choice.mode, choice.name = api.TOOL_MODE_REQUIRED, body.tool_choice.function.name
    elif body.tool_choice in _TOOL_MODES:
        choice.mode = _TOOL_MODES[body.tool_choice]
    return choice
