"""Rewords a tool's schema for a template that would fail on it. Grammars get it unchanged."""

import json
from collections.abc import Callable

from ggufleet_coordinator.tool_calls.parameters import Node, properties

Repair = Callable[[Node], Node]


def _with_properties(schema: Node) -> Node:
    """Seed-OSS's template loops over the properties, even if there are none."""
    return schema | {"properties": properties(schema)}


def _without_true(schema: Node) -> Node:
    """Command R's and GigaChat's templates take every property's schema for an object."""
    spelled: Node = {key: {} if each is True else each for key, each in properties(schema).items()}
    return schema | {"properties": spelled} if spelled else schema


def _with_descriptions(schema: Node) -> Node:
    """Command R's template joins each property's description to other text."""
    return _each_property(schema, lambda x: x | {"description": x.get("description") or ""})


def _without_null(schema: Node) -> Node:
    """Hermes's and Command R's templates recurse without end on the type "null"."""

    def repair(node: Node) -> Node:
        kinds = node.get("type")
        if isinstance(kinds, list):
            return node | {"type": [kind for kind in kinds if kind != "null"]}
        return {key: value for key, value in node.items() if (key, value) != ("type", "null")}

    return _each_property(schema, repair)


def _with_open_objects(schema: Node) -> Node:
    """Command R's template reads the additionalProperties of every object."""

    def repair(node: Node) -> Node:
        return {"additionalProperties": {}} | node if node.get("type") == "object" else node

    return _each_property(schema, repair)


def _with_defaults_as_text(schema: Node) -> Node:
    """gpt-oss's template joins the default of an enum or a union to other text."""

    def repair(node: Node) -> Node:
        if isinstance(node.get("default", ""), str) or not node.keys() & {"enum", "oneOf"}:
            return node
        return node | {"default": json.dumps(node["default"], ensure_ascii=False)}

    return _each_property(schema, repair)


def _each_property(schema: Node, repair: Repair) -> Node:
    repaired = {k: repair(v) if isinstance(v, dict) else v for k, v in properties(schema).items()}
    return schema | {"properties": repaired} if repaired else schema


def _object_of(node: Node | bool) -> Node:
    return {"type": "object", "properties": {"a": node}}


REPAIRS: dict[Repair, Node] = {
    _with_properties: {"type": "object"},
    _without_true: _object_of(True),
    _with_descriptions: _object_of({"type": "string"}),
    _without_null: _object_of({"type": ["string", "null"], "description": "b"}),
    _with_open_objects: _object_of({"type": "object", "description": "b"}),
    _with_defaults_as_text: _object_of(
        {"type": "integer", "enum": [1], "default": 1, "description": "b"}
    ),
}
"""Each repair, with a schema on which a template that needs it fails."""
