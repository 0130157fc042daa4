"""Translates the bodies of OpenAI's completions into our requests."""

from typing import cast

from ggufleet.errors import RequestError
from ggufleet.sampling import MAX_ALTERNATIVES
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import NULL, embedded_json, text_of
from ggufleet_coordinator.api.http.errors import FieldNames
from ggufleet_coordinator.api.http.options import (
    ANY_OBJECT,
    first_given,
    generation_options,
    tool_choice,
)
from ggufleet_coordinator.api.openai import bodies
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.prepared import MAX_PROMPT_LOGPROBS

_CHAT_NAMES = {
    "template_options": "chat_template_kwargs",
    r"(.*(?:tools\[\d+]|tool_calls\[\d+]|tool_choice))\.(name|parameters|arguments|strict)": (
        r"\1.function.\2"
    ),
}
_COMPLETION_NAMES = {r"tokens\.ids": "prompt", "prompt_logprobs": "logprobs"}

_THINK_EFFORTS: dict[bool | str | None, str] = {False: "none", True: "medium"}


def chat_request(body: bodies.ChatBody) -> tuple[api.ChatRequest, FieldNames]:
    options, names = _options(body, {"max_completion_tokens": body.max_completion_tokens})
    if body.logprobs:
        options.top_logprobs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise RequestError.about(
            "top_logprobs", f"is {body.top_logprobs}; logprobs must then be true"
        )
    continues = bool(body.continue_final_message)
    if body.add_generation_prompt is continues:
        raise RequestError.about(
            "add_generation_prompt", "must be false exactly when continue_final_message is true"
        )
    reasoning = body.reasoning or bodies.Reasoning()
    effort_name, effort = first_given(
        {
            "reasoning_effort": body.reasoning_effort,
            "reasoning.effort": reasoning.effort,
            "think": body.think if isinstance(body.think, str) else _THINK_EFFORTS.get(body.think),
        }
    )
    budget_name, budget = first_given(
        {
            "max_reasoning_tokens": body.max_reasoning_tokens,
            "thinking_token_budget": body.thinking_token_budget,
            "thinking_budget_tokens": body.thinking_budget_tokens,
            "reasoning_budget_tokens": body.reasoning_budget_tokens,
            "reasoning.max_tokens": reasoning.max_tokens,
        }
    )
    request = api.ChatRequest(
        model=body.model or "",
        messages=(_message(each, index) for index, each in enumerate(body.messages)),
        options=options,
        tools=(tool_of(each.function) for each in body.tools or ()),
        tool_choice=_tool_choice(body),
        template_options=text_of(body.chat_template_kwargs),
        continue_final_message=continues,
        reasoning_effort=effort or "",
        max_reasoning_tokens=None if budget == -1 else budget,
    )
    if isinstance(choice := body.tool_choice, bodies.ToolChoice) and choice.allowed_tools:
        allowed = [each.function.name for each in choice.allowed_tools.tools]
        names = {**names, **keep_allowed_tools(request, allowed, "tool_choice.allowed_tools.tools")}
    reasoning_names = {"reasoning_effort": effort_name, "max_reasoning_tokens": budget_name}
    return request, {**names, **reasoning_names, **_CHAT_NAMES}


def completion_requests(
    body: bodies.CompletionBody,
) -> tuple[list[api.GenerateRequest], FieldNames]:
    """Returns a request for each prompt."""
    prompts, choices = _prompts(body), body.n or 1
    if body.echo and choices > 1:
        raise RequestError.about("echo", f"is true, so n must be 1, not {choices}")
    if len(prompts) > 1:
        _check_batch(body, prompts, choices)
    options, names = _options(body, {})
    if body.logprobs is not None and body.logprobs is not False:
        if not 0 <= body.logprobs <= MAX_ALTERNATIVES:
            raise RequestError.about(
                "logprobs", f"is {body.logprobs}; it must be from 0 to {MAX_ALTERNATIVES}"
            )
        options.top_logprobs = body.logprobs
    if body.echo:  # Even with no logprobs: this is how token ids come back as text.
        options.prompt_logprobs = body.logprobs or 0
    requests = [api.GenerateRequest(model=body.model or "", options=options) for _ in prompts]
    for request, prompt in zip(requests, prompts, strict=True):
        if isinstance(prompt, str):
            request.text = prompt
        else:
            request.tokens.SetInParent()  # Even with no ids.
            request.tokens.ids.extend(prompt)
    return requests, {**names, **_COMPLETION_NAMES}


def tool_of(function: bodies.Function) -> api.Tool:
    return api.Tool(
        name=function.name,
        description=function.description or "",
        parameters=text_of(function.parameters),
        strict=bool(function.strict),
    )


def keep_allowed_tools(request: api.ChatRequest, allowed: list[str], field: str) -> FieldNames:
    """Removes the other tools. Returns what gives an error the index that a tool was sent at."""
    wanted, given = set(allowed), list(request.tools)
    if unknown := wanted - {tool.name for tool in given}:
        raise RequestError.about(field, f"has {min(unknown)[:130]!r}, which is not among the tools")
    kept = [index for index, tool in enumerate(given) if tool.name in wanted]
    request.ClearField("tools")
    request.tools.extend(given[index] for index in kept)
    return {r"tools\[(\d+)]": lambda found: f"tools[{kept[int(found[1])]}]"}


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


def _options(
    body: bodies.Body, limits: dict[str, int | None]
) -> tuple[api.GenerationOptions, FieldNames]:
    options, names = generation_options(body, limits, _schemas(body.response_format))
    if body.n is not None:
        options.n = body.n
    if body.best_of not in (None, body.n or 1):
        raise RequestError.about("best_of", f"is {body.best_of}; it must equal n, or be left out")
    if body.choice_probabilities:
        if not options.format.HasField("choices"):
            raise RequestError.about("choice_probabilities", "is true; it needs guided_choice")
        options.format.choices.probabilities = True
    return options, names


def _schemas(asked: bodies.ResponseFormat | None) -> dict[str, str]:
    """Returns the schema that `asked` holds, under the path of the field that holds it."""
    if asked is None:
        return {}
    if asked.schema != NULL and asked.type != "text" and not asked.json_schema:
        return {"response_format.schema": text_of(asked.schema)}
    schema = text_of(asked.json_schema.schema if asked.json_schema else asked.schema)
    if bool(schema) != (asked.type == "json_schema"):
        raise RequestError.about(
            "response_format.json_schema", "must hold a schema exactly when the type is json_schema"
        )
    if asked.type == "json_object":
        return {"response_format": ANY_OBJECT}
    return {"response_format.json_schema.schema": schema}


def _message(message: bodies.Message, index: int) -> api.Message:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise RequestError.about(
            f"messages[{index}].content", "is missing; only an assistant's or a tool's may be"
        )
    for name in ("audio", "function_call"):
        if getattr(message, name) != NULL:
            raise RequestError.about(f"messages[{index}].{name}", "is not supported; leave it out")
    texts = []
    thoughts = [
        message.reasoning_content,
        message.reasoning,
        message.reasoning_text,
        message.thinking,
    ]
    content = message.content or []
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, bodies.ThinkingPart):
            thought = part.thinking
            thoughts.append(
                thought if isinstance(thought, str) else "".join(t.text for t in thought)
            )
        else:
            texts.append(part.text if isinstance(part, bodies.TextPart) else part.refusal)
    return api.Message(
        role="system" if message.role == "developer" else message.role,
        content="\n".join(texts),
        reasoning=next((each for each in thoughts if each and isinstance(each, str)), ""),
        tool_calls=map(_call, message.tool_calls or ()),
        tool_call_id=message.tool_call_id or "",
        name=message.name or "",
    )


def _call(call: bodies.ToolCall) -> api.ToolCall:
    arguments = embedded_json(call.function.arguments)
    return api.ToolCall(id=call.id or "", name=call.function.name, arguments=arguments)


def _tool_choice(body: bodies.ChatBody) -> api.ToolChoice:
    single = body.parallel_tool_calls is False
    choice = body.tool_choice
    if not isinstance(choice, bodies.ToolChoice):
        return tool_choice(choice, single=single)
    if choice.type == "function" and choice.function:
        named = "tool_choice.function.name", choice.function.name
        return tool_choice("required", single=single, named=named)
    if choice.type == "allowed_tools" and choice.allowed_tools:
        return tool_choice(choice.allowed_tools.mode, single=single)
    raise RequestError.about(f"tool_choice.{choice.type}", "is missing")
