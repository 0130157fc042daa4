"""The grammar of one tool's arguments, in each syntax.

llguidance compiles a schema for JSON alone. For the other syntaxes, objects and strings are spelled
out here, and any value that is written as JSON is still left to llguidance. A keyword that is not
spelled out here is left to the check of the finished call.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from ggufleet_coordinator.grammar.patterns import has_branches
from ggufleet_coordinator.json_text import quoted
from ggufleet_coordinator.tool_calls.formats import Arguments, LiteralArguments, TaggedArguments
from ggufleet_coordinator.tool_calls.lark_writer import ANY_TEXT, LarkWriter, either
from ggufleet_coordinator.tool_calls.parameters import Node, Parameters, properties, required

# Spaced as templates write arguments, which also leaves a model no way to pad them without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PYTHON_SPELLINGS = {True: '"True"', False: '"False"', None: '"None"'}
_FREE_KEY = r"""/[^\[\]{}(),:=<>"'\s][^\[\]{}(),:=<>"\x00-\x1f]{0,127}/"""
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_FORMATS["uuid"] = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_UNESCAPED = r"/[^'\\\n]*/"
_FLAGS = 64
"""A parametric rule has this many bits, each of which records that a key has been written."""
# Anchors within a pattern, word boundaries, look-around and backreferences.
_BEYOND_A_LEXEME = re.compile(r"(?<![\[\\])\^|(?<!\\)\$|\\[bBAZz1-9k]|\(\?<?[=!]")

_Member = Callable[[str, object], str]
"""The expression for an object's member, given that for its key and the schema of its value."""


def arguments_grammar(lark: LarkWriter, syntax: Arguments, schema: Node) -> str:
    if isinstance(syntax, TaggedArguments):
        return _Tagged(lark, Parameters(schema), syntax).arguments()
    if isinstance(syntax, LiteralArguments):
        return _Literal(lark, Parameters(schema), syntax).arguments()
    return _json(lark, schema)


def _json(lark: LarkWriter, schema: Node) -> str:
    return lark.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}")


class _Spelled:
    """What the tagged and the literal syntax have in common."""

    def __init__(self, lark: LarkWriter, parameters: Parameters) -> None:
        self._lark, self._parameters = lark, parameters

    def _members(self, node: Node, member: _Member, separator: str) -> str:
        """An object's members in any order, since models differ in that, and each at most once."""
        lark, needed, others = self._lark, required(node), node.get("additionalProperties", True)
        schemas = dict.fromkeys(needed, others) | properties(node)
        allowed = {key: each for key, each in schemas.items() if self._parameters.variants(each)}
        members = [lark.rule(member(quoted(key), each)) for key, each in allowed.items()]
        once, repeatable = members[:_FLAGS], members[_FLAGS:]
        if not properties(node) and self._parameters.variants(others):
            key = f"{_FREE_KEY} & ~{either(map(quoted, needed))}" if needed else _FREE_KEY
            repeatable.append(lark.rule(member(lark.rule(key, "KEY"), others)))
        if not once:
            return f"({repeatable[0]} ({separator} {repeatable[0]})*)?" if repeatable else ""
        rest, count = lark.new_name(), min(sum(key in allowed for key in needed), _FLAGS)
        steps = [f'"" %if is_ones([0:{count}])' if count else '""']
        steps += [f"{separator} {each} {rest}::_" for each in repeatable]
        firsts = [f"{each} {rest}::0x0" for each in repeatable]
        for bit, each in enumerate(once):
            steps.append(f"{separator} {each} {rest}::set_bit({bit}) %if bit_clear({bit})")
            firsts.append(f"{each} {rest}::{1 << bit:#x}")
        lark.define(f"{rest}::_", " | ".join(steps))
        return lark.rule(" | ".join(firsts)) + ("" if count else "?")

    def _json_value(self, node: object) -> str:
        """A part of the schema as JSON, with Python's spellings of the constants that it allows."""
        part = node if isinstance(node, dict) else {}
        if '"$ref": "#' in json.dumps(part):
            rooted = json.dumps({"allOf": [part], "$defs": {"root": self._parameters.schema}})
            part = json.loads(rooted.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        constants: list[Any] = []
        for each in self._parameters.variants(node):
            constants += each.get("enum", [True, False]) if each["type"] == "boolean" else []
            constants += [None] if each["type"] == "null" else []
        return either([_json(self._lark, part), *(_PYTHON_SPELLINGS[each] for each in constants)])


def _bare_string(node: Node) -> str:
    """A lexeme for the characters of a string, with no quotes or escapes."""
    if "enum" in node:
        return either(map(quoted, node["enum"]))
    least, most = int(node.get("minLength", 0)), node.get("maxLength")
    lexeme = ANY_TEXT
    if least or most is not None:
        lexeme = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
    if node.get("format") in _FORMATS:
        lexeme += f" & /{_FORMATS[node['format']]}/"
    pattern = node.get("pattern", "")
    inner = pattern.removeprefix("^").removesuffix("$")
    # An anchor binds to one side of a bare alternation only, so such a pattern is left out too.
    ambiguous = inner != pattern and has_branches(inner)
    if inner and not (ambiguous or _BEYOND_A_LEXEME.search(inner) or inner.endswith("\\")):
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if pattern.endswith("$") else ANY_TEXT
        lexeme += f" & ({before} /{regex_to_lark(inner, 'dw')}/ {after})"
    return f"({lexeme})"


class _Tagged(_Spelled):
    def __init__(self, lark: LarkWriter, parameters: Parameters, tags: TaggedArguments) -> None:
        super().__init__(lark, parameters)
        self._tags = tags

    def arguments(self) -> str:
        separator = self._lark.literal(self._tags.separator)
        options = [
            self._members(each, self._member, separator) for each in self._parameters.objects
        ]
        return either(option or '""' for option in options)

    def _member(self, key: str, node: object) -> str:
        lark, tags = self._lark, self._tags
        variants = self._parameters.variants(node)
        strings = [_bare_string(each) for each in variants if each["type"] == "string"]
        others = [each for each in variants if each["type"] != "string"]
        options = []
        if strings:
            text = lark.text_before(either(strings), tags.after_value)
            options.append(f"{lark.literal(tags.before_string)} {text}")
        # Where nothing marks a string, any text already covers the other types.
        covered = tags.before_other == (tags.before_string,) and f"({ANY_TEXT})" in strings
        if others and not covered:
            value = either(map(self._json_value, others if strings else [node]))
            words = either(map(quoted, re.findall(r"\w+", tags.before_string) or [""]))
            before = lark.pattern(
                tags.before_other, lark.rule(f"/[a-z]{{1,8}}/ & ~{words}", "TYPE")
            )
            options.append(f"{before} {value} {lark.literal(tags.after_value)}")
        return f"{lark.literal(tags.before_key)} {key} {either(options)}"


class _Literal(_Spelled):
    def __init__(self, lark: LarkWriter, parameters: Parameters, syntax: LiteralArguments) -> None:
        super().__init__(lark, parameters)
        self._syntax = syntax
        self._separator = lark.literal(syntax.separator)
        self._rules: dict[str, str] = {}
        self._undefined: list[tuple[str, object]] = []

    def arguments(self) -> str:
        objects = either(map(self._object, self._parameters.objects))
        while self._undefined:  # A schema may refer to itself, so rules get their names first.
            name, node = self._undefined.pop()
            variants = self._parameters.variants(node)
            self._lark.define(name, " | ".join(map(self._variant, variants)))
        return objects

    def _object(self, node: Node) -> str:
        members = self._members(node, self._member, self._separator)
        return f"{quoted(self._syntax.opening)} {members} {quoted(self._syntax.closing)}"

    def _member(self, key: str, node: object) -> str:
        return f"{key} {quoted(self._syntax.assign)} {self._value(node)}"

    def _value(self, node: object) -> str:
        if not self._syntax.quote:  # Python's syntax takes JSON's values, and single quotes.
            strings = [each for each in self._parameters.variants(node) if each["type"] == "string"]
            single = [f'"\'" ({_bare_string(each)} & {_UNESCAPED}) "\'"' for each in strings]
            lexemes = [self._lark.rule(each, "TEXT") for each in single]
            return either([self._json_value(node), *lexemes])
        key = json.dumps(node)
        if key not in self._rules:
            self._rules[key] = self._lark.new_name()
            self._undefined.append((self._rules[key], node))
        return self._rules[key]

    def _variant(self, node: Node) -> str:
        lark, quote, kind = self._lark, self._syntax.quote, node["type"]
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_before(_bare_string(node), quote)}"
        if kind not in ("object", "array"):
            return self._json_value(node)
        if "enum" in node:
            return either(self._variant(_only(value)) for value in node["enum"])
        return self._object(node) if kind == "object" else f'"[" {self._items(node)} "]"'

    def _items(self, node: Node) -> str:
        first, rest = node.get("prefixItems", []), node.get("items", True)
        if isinstance(rest, list):  # before JSON Schema 2020
            first, rest = rest, node.get("additionalItems", True)
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if not self._parameters.variants(rest):
            most = len(first)
        if most == 0:
            return ""
        values = [self._value(each) for each in first[: None if most is None else int(most)]]
        values = values or [self._value(rest)]
        items = f" {self._separator} ".join(values)
        if most is None or most > len(values):
            counts = max(least - len(values), 0), "" if most is None else int(most) - len(values)
            items += f" ({self._separator} {self._value(rest)}){{{counts[0]},{counts[1]}}}"
        return items if least else f"({items})?"


def _only(value: dict[str, Any] | list[Any]) -> Node:
    """The schema that allows one object or array alone."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    members = {key: {"const": each} for key, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": members} | closed
