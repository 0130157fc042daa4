"""Rewords a tool's schema for a template that would fail on it. Grammars get it unchanged."""

from collections.abc import Callable

from ggufleet_coordinator.tool_calls.parameters import Node, properties

Repair = Callable[[Node], Node]


def _with_properties(schema: Node) -> Node:
    """Seed-OSS's template loops over the properties, even if there are none."""
    return schema | {"properties": properties(schema)}


def _with_descriptions(schema: Node) -> Node:
    """Command R's template joins each property's description to other text."""
    return _each_property(schema, lambda node: node | {"description": node.get("description", "")})


def _without_null(schema: Node) -> Node:
    """Hermes's and Command R's templates recurse without end on the type "null"."""

    def repair(node: Node) -> Node:
        kinds = node.get("type")
        if isinstance(kinds, list):
            return node | {"type": [kind for kind in kinds if kind != "null"]}
        return {key: value for key, value in node.items() if (key, value) != ("type", "null")}

    return _each_property(schema, repair)


def _each_property(schema: Node, repair: Repair) -> Node:
    repaired = {k: repair(v) if isinstance(v, dict) else v for k, v in properties(schema).items()}
    return schema | {"properties": repaired} if repaired else schema


def _object_of(node: Node) -> Node:
    return {"type": "object", "properties": {"a": node}}


REPAIRS: dict[Repair, Node] = {
    _with_properties: {"type": "object"},
    _with_descriptions: _object_of({"type": "string"}),
    _without_null: _object_of({"type": ["string", "null"], "description": "b"}),
}
"""Each repair, with a schema on which a template that needs it fails."""
