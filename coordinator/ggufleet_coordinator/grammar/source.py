"""Writes formats as Lark."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from ggufleet.errors import RequestError
from ggufleet.v1.inference_pb2 import Format
from ggufleet_coordinator.grammar.schema import Schema
from ggufleet_coordinator.json_text import parse_json, parse_json_at, quoted

_JSON_STYLE = {"x-guidance": {"whitespace_pattern": r"[ \t]|\n[ \t]{0,32}"}}
"""This leaves room to indent. With no bound, a model that is denied a token writes only blanks."""

_LARK_WORD = re.compile(
    r"""  "(?:\\.|[^"\\\n])*+"?  |  (?://|\#).*  |  /(?:\\.|[^/\\])*+/?  |  <[^<>\s]*+>
        | (?P<schema>%json\s*+(?=\{))  |  \b(?P<attribute>stop|temperature)\s*+=""",
    re.VERBOSE,
)


def lark_of(format: Format, field: str) -> tuple[str, Schema | None]:
    """Returns the grammar of any format but GBNF, and its schema if the format is one."""
    match format.WhichOneof("kind"):
        case "json_schema":
            schema = Schema(parse_json(format.json_schema, field), field)
            return f"start: {_json_rule(schema.enforced)}", schema
        case "regex":
            regex = regex_to_lark(format.regex, "dw")  # \d and \w are ASCII, as in a schema
            return f"start: /{regex}/" if regex else 'start: ""', None
        case "choices":
            texts = map(quoted, format.choices.texts)
            return f"start: CHOICE\nCHOICE: {' | '.join(texts)}", None
    return _checked_lark(format.lark, field), None


def _enforceable(value: Any, field: str) -> dict[str, Any]:
    """Returns a schema for a Lark grammar. No check follows, so all of it must be enforced.

    llguidance refuses by name the keywords that it lacks, but lets repeated keys meet
    minProperties.
    """
    schema = Schema(value, field)
    if "minProperties" in schema.unenforced:
        raise _unsupported("minProperties", field)
    return schema.whole if schema.needs_check else schema.enforced


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _JSON_STYLE)}"


def _checked_lark(lark: str, field: str) -> str:
    """Returns the same grammar, with the annotations and unknown keywords of its schemas gone."""
    parts, copied, at = [], 0, 0
    while word := _LARK_WORD.search(lark, at):
        at = word.end()
        if word["attribute"]:
            raise _unsupported(word["attribute"], field)
        if word["schema"]:
            schema, at = parse_json_at(lark, at, field)
            parts += [lark[copied : word.start()], _json_rule(_enforceable(schema, field))]
            copied = at
    return "".join([*parts, lark[copied:]])


def _unsupported(keyword: str, field: str) -> RequestError:
    return RequestError.about(field, f"has {keyword!r}, which cannot be enforced; remove it")
