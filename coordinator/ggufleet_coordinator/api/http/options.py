"""The generation options that every route takes, as the clients of each server spell them."""

from typing import Any, ClassVar, Literal, TypeVar

from msgspec import Raw

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import NULL, Int32, Strict, embedded_json, text_of
from ggufleet_coordinator.api.http.errors import FieldNames

ANY_OBJECT = '{"type": "object"}'

_NO_TOKEN_LIMIT = (-1, -2)
"""To llama-server and Ollama, -1 is no limit and -2 is until the context is full."""

_TOOL_MODES: dict[str | None, api.ToolMode.ValueType] = {
    "none": api.TOOL_MODE_NONE,
    "required": api.TOOL_MODE_REQUIRED,
    "any": api.TOOL_MODE_REQUIRED,
}

_Value = TypeVar("_Value")


class StructuredOutputs(Strict, kw_only=True):
    """vLLM's newer spelling of its guided_* fields."""

    IGNORED = frozenset({"disable_fallback"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json: Raw = NULL
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationBody(Strict, kw_only=True):
    IGNORED = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        # vLLM's
        | {"guided_decoding_backend", "priority", "request_id"}
        # llama-server's and Ollama's
        | {"cache_prompt", "id_slot", "keep_alive", "n_cache_reuse", "n_keep", "return_progress"}
        | {"sse_ping_interval", "timings_per_token"}
        # These only tune samplers that UNSUPPORTED keeps switched off.
        | {"dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"}
        | {"dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"}
    )
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "early_stopping": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "lora": ([],),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "mirostat": (0,),
        "n_probs": (0,),
        "options": ({},),
        "post_sampling_probs": (False,),
        "return_token_ids": (False,),
        "return_tokens": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True, False),
        "t_max_predict_ms": (0, -1),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "xtc_probability": (0,),
    }

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Int32 | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Int32, float] | list[tuple[Int32, float | Literal[False]]] | None = None
    seed: int | None = None
    max_tokens: Int32 | None = None
    n_predict: Int32 | None = None
    num_predict: Int32 | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Int32] | None = None
    ignore_eos: bool | None = None

    json_schema: Raw = NULL
    grammar: str | None = None
    guided_json: Raw = NULL
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None


def generation_options(
    body: GenerationBody, limits: dict[str, int | None], schemas: dict[str, str]
) -> tuple[api.GenerationOptions, FieldNames]:
    """Returns the options, and the client's names for those that gRPC calls something else.

    `limits` and `schemas` hold the route's own fields for max_tokens and for a JSON Schema.
    """
    if body.seed is not None and not -(2**63) <= body.seed < 2**64:
        raise RequestError.about(
            "seed", f"is out of range; it must be from {-(2**63)} to {2**64 - 1}"
        )
    # A completion's max_tokens has a default, so every other spelling goes before it.
    limits = limits | {"n_predict": body.n_predict, "num_predict": body.num_predict}
    limit_name, limit = first_given(limits | {"max_tokens": body.max_tokens})
    penalty_name, penalty = first_given(
        {"repetition_penalty": body.repetition_penalty, "repeat_penalty": body.repeat_penalty}
    )
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    format_name, format = _format(body, schemas)
    options = api.GenerationOptions(
        temperature=body.temperature,
        top_k=0 if body.top_k == -1 else body.top_k or 0,
        top_p=body.top_p,
        min_p=body.min_p or 0,
        top_k_is_set=body.top_k is not None,
        min_p_is_set=body.min_p is not None,
        repetition_penalty=penalty,
        frequency_penalty=body.frequency_penalty or 0,
        presence_penalty=body.presence_penalty or 0,
        logit_bias={
            token: float("-inf") if bias is False else bias
            for token, bias in dict(body.logit_bias or {}).items()
        },
        seed=None if body.seed is None else body.seed % 2**64,
        max_tokens=None if limit in _NO_TOKEN_LIMIT else limit,
        stop=filter(None, stops),
        stop_ids=body.stop_token_ids,
        ignore_eos=bool(body.ignore_eos),
        format=format,
    )
    if body.top_p == 0:  # Only the likeliest token is left.
        options.top_k, options.top_p = 1, 1
    _apply_penalty_window(body.repeat_last_n, options)
    names = {"max_tokens": limit_name, "repetition_penalty": penalty_name}
    return options, names | {"stop_ids": "stop_token_ids", r"format(\.\w+)?": format_name}


def tool_choice(
    mode: str | None, *, single: bool, named: tuple[str, str] | None = None
) -> api.ToolChoice:
    """`named` is the path and the value of the field that names the one tool to call."""
    if named and not named[1]:
        raise RequestError.about(named[0], "is empty; it must name one of the tools")
    return api.ToolChoice(
        mode=_TOOL_MODES.get(mode, api.TOOL_MODE_UNSPECIFIED),
        name=named[1] if named else "",
        single_call=single,
        # An unstreamed request sets this too, so that it gets the same answer as a streamed one.
        stream_arguments=True,
        calls_with_format=True,
    )


def first_given(spellings: dict[str, _Value | None]) -> tuple[str, _Value | None]:
    """Returns the name and value of the first spelling that is not null, or else the last's."""
    given = (pair for pair in spellings.items() if pair[1] is not None)
    return next(given, next(reversed(spellings.items())))


def _apply_penalty_window(tokens: int | None, options: api.GenerationOptions) -> None:
    """Our penalties see the whole sequence, which llama-server spells -1. Its 0 turns them off."""
    if tokens == 0:
        options.repetition_penalty, options.frequency_penalty, options.presence_penalty = 1, 0, 0
    repeats = options.HasField("repetition_penalty") and options.repetition_penalty != 1
    if tokens not in (None, -1) and (
        repeats or options.frequency_penalty or options.presence_penalty
    ):
        raise RequestError.about(
            "repeat_last_n", f"is {tokens}; penalties have no window, so it must be -1 or 0"
        )


def _format(body: GenerationBody, schemas: dict[str, str]) -> tuple[str, api.Format | None]:
    nested = body.structured_outputs or StructuredOutputs()
    schemas = schemas | {
        "json_schema": text_of(body.json_schema),
        "guided_json": embedded_json(body.guided_json),
        "structured_outputs.json": embedded_json(nested.json),
        "structured_outputs.json_object": ANY_OBJECT if nested.json_object else "",
    }
    regexes = {"guided_regex": body.guided_regex, "structured_outputs.regex": nested.regex}
    lists = {"guided_choice": body.guided_choice, "structured_outputs.choice": nested.choice}
    grammars = {"guided_grammar": body.guided_grammar, "structured_outputs.grammar": nested.grammar}
    formats = {name: api.Format(json_schema=text) for name, text in schemas.items() if text}
    formats |= {name: api.Format(regex=text) for name, text in regexes.items() if text}
    for name, texts in lists.items():
        if texts is not None:
            formats[name] = api.Format(choices=api.Choices(texts=texts))
    for name, text in grammars.items():
        if text:  # vLLM takes either dialect in one field, and tells them apart in this way.
            formats[name] = api.Format(gbnf=text) if "::=" in text else api.Format(lark=text)
    if body.grammar:
        formats["grammar"] = api.Format(gbnf=body.grammar)
    if len(formats) > 1:
        first, second, *_ = formats
        raise RequestError.about(second, f"is given beside {first}; a reply has only one format")
    return next(iter(formats.items()), ("format", None))
