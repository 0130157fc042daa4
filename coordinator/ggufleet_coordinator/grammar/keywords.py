"""Rewrites a JSON Schema of any draft in the keywords of draft 2020-12, with nothing else in it.

The grammar and the validator both start from this form, so they read a schema in the same way.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from ggufleet.errors import RequestError
from ggufleet_coordinator.grammar.patterns import respelled

JsonSchema: TypeAlias = dict[str, Any] | bool

_FORMATS = frozenset(
    {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
)
"""These are enforced. Any other format is an annotation."""

_HOLD_ONE_SCHEMA = frozenset(
    {"items", "contains", "unevaluatedItems", "not", "if", "then", "else"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)
_HOLD_LISTED_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties"})
DEPENDENCIES = frozenset({"dependencies", "dependentRequired", "dependentSchemas"})
"""Each gives, by a property's name, a schema or a list of the properties that it requires."""

_REFERENCES = frozenset({"$ref", "$dynamicRef", "$recursiveRef"})
_HOLD_DATA = frozenset({"const", "enum", "default", "examples"})
_COUNTS = ("Length", "Items", "Properties", "Contains")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUE_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "type": ((str, list), "the name of a type, or a list of them"),
    "enum": ((list,), "a list"),
    "pattern": ((str,), "a string"),
    "uniqueItems": ((bool,), "true or false"),
    **dict.fromkeys(_BOUNDS, ((int, float), "a number")),
    **{end + count: ((int,), "a whole number") for count in _COUNTS for end in ("min", "max")},
}


def canonical(schema: Any, field: str) -> dict[str, Any]:
    """Drops annotations and unknown keywords, and points every $ref into the root's $defs.

    Raises RequestError for a malformed schema, or one that refers to another document.
    """
    reader = _Reader(schema, field)
    root = reader.read(schema, "", "")
    definitions = {}
    for name, target, base, path in reader.pending:  # it grows as they are read
        definitions[name] = reader.read(target, base, path)
    root = {"allOf": [root]} if isinstance(root, bool) else root
    return root | {"$defs": definitions} if definitions else root


class _Reader:
    def __init__(self, root: Any, field: str) -> None:
        self._field = field
        self._documents: dict[str, Any] = {"": root}
        """The schemas that have an $id or an $anchor, by their URI."""
        self._bases: dict[int, str] = {}
        """The base URI within each object, by its id()."""
        self._names: dict[int, str] = {}
        self.pending: list[tuple[str, Any, str, str]] = []
        """Each schema that is referred to: its new name, itself, its base URI and its place."""
        with contextlib.suppress(ValueError):  # a reference to a malformed URI fails by itself
            self._index(root, "")

    def read(self, schema: Any, base: str, path: str) -> JsonSchema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise self._malformed(path, schema, "a JSON Schema object")
        base = self._bases.get(id(schema), base)
        kept: dict[str, Any] = {}
        for keyword, value in _modernized(schema):
            inside = f"{path}.{keyword}"
            if keyword in _REFERENCES:
                kept["$ref"] = self._refer(value, base, inside)
            elif keyword in _HOLD_ONE_SCHEMA:
                kept[keyword] = self.read(value, base, inside)
            elif keyword in _HOLD_LISTED_SCHEMAS:
                if not isinstance(value, list) or not (
                    value or keyword in ("allOf", "prefixItems")
                ):
                    raise self._malformed(inside, value, "a list of schemas")
                if value:
                    kept[keyword] = [
                        self.read(x, base, f"{inside}[{i}]") for i, x in enumerate(value)
                    ]
            elif keyword in _HOLD_NAMED_SCHEMAS or keyword in DEPENDENCIES:
                kept[keyword] = self._read_named(keyword, value, base, inside)
            elif keyword == "required":
                kept[keyword] = self._read_names(value, inside)
            elif keyword in _VALUE_TYPES:
                types, wanted = _VALUE_TYPES[keyword]
                if type(value) not in types:
                    raise self._malformed(inside, value, wanted)
                kept[keyword] = respelled(value) if keyword == "pattern" else value
            elif keyword == "const" or (keyword == "format" and str(value) in _FORMATS):
                kept[keyword] = value
        return kept

    def _read_named(self, keyword: str, value: Any, base: str, path: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._malformed(path, value, "an object")
        read: dict[str, Any] = {}
        for name, each in value.items():
            inside = f"{path}[{name[:40]!r}]"
            listed = keyword in DEPENDENCIES and isinstance(each, list)
            key = respelled(name) if keyword == "patternProperties" else name
            read[key] = self._read_names(each, inside) if listed else self.read(each, base, inside)
        return read

    def _read_names(self, names: Any, path: str) -> list[str]:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._malformed(path, names, "a list of the names of properties")
        return list(dict.fromkeys(names))

    def _index(self, node: Any, base: str) -> None:
        """Looks everywhere, since a reference may lead under an unknown keyword."""
        if isinstance(node, list):
            for each in node:
                self._index(each, base)
        elif isinstance(node, dict):
            if isinstance(name := node.get("$id", node.get("id")), str):
                uri = _join(base, name).removesuffix("#")
                self._documents.setdefault(uri, node)
                base = base if "#" in uri else uri
            for key in ("$anchor", "$dynamicAnchor"):
                if isinstance(node.get(key), str):
                    self._documents.setdefault(f"{base}#{node[key]}", node)
            self._bases[id(node)] = base
            for key, value in node.items():
                if key not in _HOLD_DATA:
                    self._index(value, base)

    def _refer(self, reference: Any, base: str, path: str) -> str:
        # Generated schemas often give each part an id, and still mean the root by "#/...".
        for each in (base, ""):
            with contextlib.suppress(LookupError, ValueError, TypeError):
                target = self._find(_join(each, reference))
                break
        else:
            raise self._malformed(path, reference, "a place in this schema; no other is fetched")
        if id(target) not in self._names:
            self._names[id(target)] = name = str(len(self._names))
            self.pending.append((name, target, base, f"[{reference[:80]!r}]"))
        return f"#/$defs/{self._names[id(target)]}"

    def _find(self, uri: str) -> Any:
        if uri in self._documents:
            return self._documents[uri]
        document, pointer = urldefrag(uri)
        node = self._documents[document]
        first, *steps = unquote(pointer).split("/")
        if first:
            raise LookupError(first)
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
        return node

    def _malformed(self, path: str, value: Any, wanted: str) -> RequestError:
        shown = json.dumps(value)[:80]
        found = f"has {shown} at {path.removeprefix('.')}" if path else f"is {shown}"
        return RequestError.about(self._field, f"{found}; it must be {wanted}")


def _join(base: str, reference: Any) -> str:
    if not isinstance(reference, str):
        raise TypeError(reference)
    # urljoin drops the base of a scheme that it does not know, such as urn:.
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _modernized(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields a schema's keywords in order, with those of drafts 3 to 7 in today's spelling."""
    tuple_items = isinstance(schema.get("items"), list)
    properties = schema.get("properties")
    flagged = [
        name
        for name, each in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(each, dict) and each.get("required") is True
    ]
    for keyword, value in schema.items():
        match keyword, value:
            case "items", list():
                yield "prefixItems", value
            case "additionalItems", _:
                if tuple_items:
                    yield "items", value
            case "exclusiveMinimum" | "exclusiveMaximum", bool():
                bound = keyword.removeprefix("exclusive").lower()
                if value and bound in schema:
                    yield keyword, schema[bound]
            case ("required", bool()) | ("type", "any"):
                pass
            case "required", list():
                yield keyword, value + flagged
                flagged = []
            case _, float() if keyword.endswith(_COUNTS) and value.is_integer():
                yield keyword, int(value)
            case _:
                yield keyword, value
    if flagged:
        yield "required", flagged
