"""Writes formats as Lark, and refuses whatever llguidance would accept and then not enforce."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from ggufleet.errors import RequestError
from ggufleet.v1.inference_pb2 import Format
from ggufleet_coordinator.json_text import parse_json, parse_json_at

_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "discriminator"}
)
"""They constrain nothing, and are dropped: an old $schema would switch newer keywords off."""

_HOLD_VALUES = frozenset(
    {"$id", "$anchor", "$ref", "type", "const", "enum", "required"}
    | {"minProperties", "maxProperties", "minItems", "maxItems"}
    | {"minLength", "maxLength", "pattern", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_HOLD_SCHEMAS = frozenset(
    {"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})

_JSON_STYLE = {"x-guidance": {"whitespace_pattern": r"[ \t]|\n[ \t]{0,32}"}}
"""Room to indent. With no bound, a model that is denied its choice writes blanks for ever."""

_LARK_WORD = re.compile(
    r"""  "(?:\\.|[^"\\\n])*+"?  |  (?://|\#).*  |  /(?:\\.|[^/\\])*+/?  |  <[^<>\s]*+>
        | (?P<schema>%json\s*+(?=\{))  |  \b(?P<attribute>stop|temperature)\s*+=""",
    re.VERBOSE,
)


def lark_of(format: Format, field: str) -> str:
    """The grammar of any format but GBNF."""
    match format.WhichOneof("kind"):
        case "json_schema":
            return f"start: {_json_rule(parse_json(format.json_schema, field), field)}"
        case "regex":
            regex = regex_to_lark(format.regex, "dw")  # \d and \w are ASCII, as in a schema
            return f"start: /{regex}/" if regex else 'start: ""'
        case "choices":
            texts = (json.dumps(text, ensure_ascii=False) for text in format.choices.texts)
            return f"start: CHOICE\nCHOICE: {' | '.join(texts)}"
    return _checked_lark(format.lark, field)


def enforceable(schema: Any, where: str) -> Any:
    """A schema without its annotations. RequestError if a keyword in it would not be enforced."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise RequestError(f"{where} is {json.dumps(schema)[:40]}; it must be a JSON Schema object")
    kept = {}
    for keyword, value in schema.items():
        inside = f"{where}.{keyword}"
        if keyword in _HOLD_VALUES:
            kept[keyword] = value
        elif keyword in _HOLD_NAMED_SCHEMAS:
            if not isinstance(value, dict):
                raise RequestError(f"{inside} is {json.dumps(value)[:40]}; it must be an object")
            kept[keyword] = {
                name: enforceable(each, f"{inside}[{name[:40]!r}]") for name, each in value.items()
            }
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            kept[keyword] = [enforceable(each, f"{inside}[{i}]") for i, each in enumerate(value)]
        elif keyword in _HOLD_SCHEMAS:
            kept[keyword] = enforceable(value, inside)
        elif keyword not in _ANNOTATIONS:
            raise _unsupported(keyword, where)

    types = kept.get("type", "string")
    if "format" in kept and "string" not in (types if isinstance(types, list) else [types]):
        raise _unsupported("format", where, " on what is not a string")
    # A grammar cannot keep a model from reaching the count by repeating a key.
    least, required = kept.get("minProperties"), kept.get("required")
    certain = len(required) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > max(certain, 1):
        raise _unsupported("minProperties", where, " above 1 and the number of required keys")
    return kept


def _json_rule(schema: Any, field: str) -> str:
    schema = enforceable(schema, field)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    return f"%json {json.dumps(schema | _JSON_STYLE)}"


def _checked_lark(lark: str, field: str) -> str:
    """The same grammar, with the schemas in it treated like any other."""
    parts, copied, at = [], 0, 0
    while word := _LARK_WORD.search(lark, at):
        at = word.end()
        if word["attribute"]:
            raise _unsupported(word["attribute"], field)
        if word["schema"]:
            schema, at = parse_json_at(lark, at, f"%json in {field}")
            parts += [lark[copied : word.start()], _json_rule(schema, f"%json in {field}")]
            copied = at
    return "".join([*parts, lark[copied:]])


def _unsupported(keyword: str, where: str, case: str = "") -> RequestError:
    return RequestError(
        f"the keyword {keyword[:40]!r} cannot be enforced{case}; remove it from {where}"
    )
