"""Looks into a tool's JSON Schema, for the formats whose arguments are not JSON."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]
"""A schema, or a part of one."""

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")

_MAX_STEPS = 512
"""Bounds the work on one node, whose references may loop and whose unions may multiply."""
_MAX_DEPTH = 32
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_PYTHON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_PYTHON_TYPES |= {type(None): "null", list: "array", dict: "object"}


class Parameters:
    """A tool's schema, which may be malformed: only a strict or required tool's is checked."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = dict(schema)

    @cached_property
    def objects(self) -> list[Node]:
        """The alternatives for the arguments as a whole. There is usually one."""
        return [each for each in self.variants(self.schema) if each["type"] == "object"] or [{}]

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. An unknown argument may have any."""
        objects = self.objects
        declared = [properties(each)[key] for each in objects if key in properties(each)]
        nodes = declared or [each.get("additionalProperties") or {} for each in objects]
        return {each["type"] for node in nodes for each in self.variants(node)} or set(ALL_TYPES)

    def variants(self, node: object) -> list[Node]:
        """The alternatives that a node allows, each with one `type` and no union or reference.

        They may allow more than the node does, where `allOf` repeats a keyword or a bound on the
        work is met.
        """
        return [typed for each in _Flattener(self.schema).flatten(node) for typed in _by_type(each)]


def properties(node: Node) -> Node:
    found = node.get("properties")
    return found if isinstance(found, dict) else {}


def required(node: Node) -> list[str]:
    return [key for key in _listed(node.get("required")) if isinstance(key, str)]


class _Flattener:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._steps = 0

    def flatten(self, node: object, depth: int = 0) -> list[Node]:
        self._steps += 1
        if node is False:
            return []
        if not isinstance(node, dict) or self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            return [{}]
        own = dict(node)
        unions = [[each] for each in _listed(own.pop("allOf", None))]
        unions += filter(None, (_listed(own.pop(keyword, None)) for keyword in ("anyOf", "oneOf")))
        if "$ref" in own:
            unions.append([self._target(own.pop("$ref"))])
        flat = [own]
        for union in unions:
            options = [each for option in union for each in self.flatten(option, depth + 1)]
            self._steps += len(flat) * len(options)
            if self._steps > _MAX_STEPS:
                return [{}]
            flat = [_merged(first, second) for first in flat for second in options]
        return flat

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
            return {}
        node: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _merged(first: Node, second: Node) -> Node:
    merged = second | first
    if "type" in first and "type" in second:
        a, b = _type_names(first), _type_names(second)
        whole = ["integer"] if {"integer", "number"} <= {*a, *b} else []
        merged["type"] = [name for name in a if name in b] or whole
    if "properties" in merged:
        merged["properties"] = properties(second) | properties(first)
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(required(first) + required(second)))
    return merged


def _by_type(node: Node) -> list[Node]:
    names = _type_names(node)
    if "const" not in node and not isinstance(node.get("enum"), list):
        return [node | {"type": name} for name in names]
    values: dict[str, list[Any]] = {}
    for value in [node["const"]] if "const" in node else node["enum"]:
        name = _PYTHON_TYPES[type(value)]
        if name in names or (name == "integer" and "number" in names):
            values.setdefault(name, []).append(value)
    return [{"type": name, "enum": each} for name, each in values.items()]


def _type_names(node: Node) -> list[str]:
    declared = node.get("type")
    if declared is None:
        implied = [name for keyword, name in _IMPLIED_TYPES.items() if keyword in node]
        return implied[:1] or list(ALL_TYPES)
    names = declared if isinstance(declared, list) else [declared]
    return [name for name in (*ALL_TYPES, "integer") if name in names]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
