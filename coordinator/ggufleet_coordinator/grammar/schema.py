"""Divides a JSON Schema into what a grammar enforces and what is checked in the finished reply."""

import math
from typing import Any

from ggufleet.errors import SCHEMA_VIOLATION, RequestError
from ggufleet_coordinator.grammar.keywords import DEPENDENCIES, JsonSchema, canonical
from ggufleet_coordinator.grammar.patterns import none_of, one_of, without_look_around

_AS_THEY_ARE = frozenset(
    {"$ref", "type", "const", "enum", "required", "minItems", "maxItems"}
    | {"minLength", "maxLength", "format", "multipleOf"}
)
_APPLIED_IN_PLACE = DEPENDENCIES | {"$ref", "allOf", "anyOf", "oneOf", "if"}
_TYPES = ("null", "boolean", "number", "string", "array", "object")

_MAX_CASES = 8
"""llguidance compiles an object once for each combination of the conditions on it."""
_MAX_EXCLUDED_CHARACTERS = 200
_MAX_LISTED_STRINGS = 256
_MAX_LISTED_CHARACTERS = 2000
# llguidance computes with bounds as 64-bit integers, after rounding them to doubles.
_MAX_BOUND = 2**63 - 1024


class SchemaViolationError(RequestError):
    """A finished reply breaks a keyword that its grammar could not enforce."""

    code = SCHEMA_VIOLATION


class Schema:
    """A request's JSON Schema. Raises RequestError if it is malformed.

    Pass `as_json=False` for a value that is written in another syntax, such as a call's arguments
    in XML. Its grammar is not llguidance's own, and may leave any keyword to the check.
    """

    def __init__(self, schema: Any, field: str, *, as_json: bool = True) -> None:
        self.field = field
        self.whole = canonical(schema, field)
        """What a finished reply is validated against."""
        loosener = _Loosener(self.whole.get("$defs", {}))
        self.enforced = loosener.loosen_object(self.whole)
        """What llguidance is given. It allows every value that `whole` does, and maybe more."""
        self.unenforced = frozenset(loosener.unenforced)
        """The keywords that a reply may still break."""
        self.needs_check = bool(self.unenforced) or not as_json


class _Loosener:
    """Rewrites canonical schemas in the keywords that llguidance has."""

    def __init__(self, definitions: dict[str, JsonSchema]) -> None:
        self._definitions = definitions
        self.unenforced: set[str] = set()

    def loosen(self, schema: JsonSchema) -> JsonSchema:
        return schema if isinstance(schema, bool) else self.loosen_object(schema)

    def loosen_object(self, schema: dict[str, Any]) -> dict[str, Any]:
        # The keywords keep their order, which decides the order of a reply's properties.
        kept: dict[str, Any] = {}
        conditions: list[JsonSchema] = []
        for keyword, value in schema.items():
            match keyword:
                case _ if keyword in _AS_THEY_ARE:
                    kept[keyword] = value
                case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                    if abs(value) <= _MAX_BOUND:
                        kept[keyword] = value
                    else:
                        self.unenforced.add(keyword)
                case "items" | "additionalProperties":
                    kept[keyword] = self.loosen(value)
                case "allOf" | "anyOf" | "prefixItems":
                    kept[keyword] = [self.loosen(each) for each in value]
                case "properties" | "patternProperties" | "$defs":
                    kept[keyword] = {name: self.loosen(each) for name, each in value.items()}
                case "oneOf" if "anyOf" not in schema:
                    kept["anyOf"] = self._one_of(value)
                case "oneOf":
                    conditions.append({"anyOf": self._one_of(value)})
                case "pattern":
                    (kept[keyword], *more), exact = without_look_around(value)
                    conditions += [{"pattern": pattern} for pattern in more]
                    self._unless(exact, keyword)
                case "minProperties" | "maxProperties":
                    kept |= self._count(schema, keyword)
                case "unevaluatedProperties" if not _APPLIED_IN_PLACE & schema.keys():
                    kept.setdefault("additionalProperties", self.loosen(value))
                case "uniqueItems":
                    self._unless(not value, keyword)
                case "propertyNames" | "then" | "else":
                    pass  # these are read below, and beside "if"
                case _:
                    self.unenforced.add(keyword)
                    conditions += self._implied(schema, keyword)
        if "patternProperties" in kept:
            self._fit_pattern_properties(kept)
        if "propertyNames" in schema:
            self._fit_property_names(kept, self._resolved(schema["propertyNames"]))
        if conditions := _affordable(conditions):
            kept["allOf"] = [*kept.get("allOf", ()), *conditions]
        return kept

    def _unless(self, exact: bool, keyword: str) -> None:
        if not exact:
            self.unenforced.add(keyword)

    def _implied(self, schema: dict[str, Any], keyword: str) -> list[JsonSchema]:
        """Returns conditions that follow from a keyword which llguidance does not have."""
        value = schema[keyword]
        if keyword == "not":
            return [_negation(value)]
        if keyword == "contains":
            return [{"minItems": schema.get("minContains", 1)}]
        if keyword == "if":
            then, otherwise = (self.loosen(schema.get(each, True)) for each in ("then", "else"))
            cases = [[self.loosen(value), then], [_negation(value), otherwise]]
            return [{"anyOf": [{"allOf": case} for case in cases]}]
        if keyword in DEPENDENCIES:
            return [
                {"anyOf": [{"properties": {name: False}}, self._given(name, needs)]}
                for name, needs in value.items()
            ]
        return []

    def _given(self, name: str, needs: list[str] | JsonSchema) -> JsonSchema:
        if isinstance(needs, list):
            return {"required": [name, *needs]}
        return {"required": [name], "allOf": [self.loosen(needs)]}

    def _one_of(self, branches: list[JsonSchema]) -> list[JsonSchema]:
        """Returns the branches of an anyOf that allows little or nothing more than the oneOf."""
        loosened = [self.loosen(branch) for branch in branches]
        if self._disjoint([self._resolved(branch) for branch in branches]):
            return loosened
        self.unenforced.add("oneOf")
        if len(branches) <= _MAX_CASES and all(map(_only_requires, branches)):
            negations = [_negation(branch) for branch in branches]
            return [
                {"allOf": [branch, *_affordable(negations[:index] + negations[index + 1 :])]}
                for index, branch in enumerate(loosened)
            ]
        return loosened

    def _disjoint(self, branches: list[dict[str, Any]]) -> bool:
        """Whether the branches differ in their types, their values or one required property's."""
        if _apart([_types(each) for each in branches]) or _apart(list(map(_strings, branches))):
            return True
        return any(
            _apart([self._tag(branch, name) for branch in branches])
            for name in branches[0].get("required", ())[:_MAX_CASES]
        )

    def _tag(self, branch: dict[str, Any], name: str) -> set[str] | None:
        if branch.get("type") != "object" or name not in branch.get("required", ()):
            return None
        return _strings(self._resolved(branch.get("properties", {}).get(name, True)))

    def _resolved(self, schema: JsonSchema) -> dict[str, Any]:
        """Follows one bare $ref."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = self._definitions[schema["$ref"].removeprefix("#/$defs/")]
        return schema if isinstance(schema, dict) else {} if schema else {"enum": []}

    def _count(self, schema: dict[str, Any], keyword: str) -> dict[str, int]:
        """llguidance counts only further properties, or else one optional property."""
        count, required = schema[keyword], set(schema.get("required", ()))
        if keyword == "minProperties" and count <= len(required):
            return {}
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        counts = schema.get("properties", {}).keys() <= required or (
            closed and count == len(required) + 1 == schema.get("maxProperties", count)
        )
        # A grammar cannot keep a model from reaching a minimum by repeating a key.
        self._unless(counts and (keyword == "maxProperties" or count == 1), keyword)
        return {keyword: count} if counts else {}

    def _fit_pattern_properties(self, kept: dict[str, Any]) -> None:
        """llguidance takes only patterns that no name can match two of."""
        rewritten = [without_look_around(pattern) for pattern in kept["patternProperties"]]
        patterns = [each[0] for each, exact in rewritten if exact and len(each) == 1]
        anchored = all(x.startswith("^") for x in patterns) or all(
            x.endswith("$") for x in patterns
        )
        if len(set(patterns)) == len(rewritten) and (len(patterns) == 1 or anchored):
            schemas = kept["patternProperties"].values()
            kept["patternProperties"] = dict(zip(patterns, schemas, strict=True))
            return
        self.unenforced |= {"patternProperties", "additionalProperties"}
        further = [*kept.pop("patternProperties").values(), kept.get("additionalProperties", True)]
        kept["additionalProperties"] = {"anyOf": further}

    def _fit_property_names(self, kept: dict[str, Any], names: dict[str, Any]) -> None:
        """Enforces the names of a record's keys, if they are listed or have a pattern."""
        rules = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
        if not rules:
            return
        listed, pattern, exact = _strings(rules), None, False
        if listed and sum(map(len, listed)) <= _MAX_LISTED_CHARACTERS:
            pattern, exact = one_of(sorted(listed)), True
        elif "pattern" in rules:
            (pattern, *more), exact = without_look_around(rules["pattern"])
            exact = exact and not more
        if pattern is None or "properties" in kept or "patternProperties" in kept:
            self.unenforced.add("propertyNames")
            return
        self._unless(exact and len(rules) == 1, "propertyNames")
        values = kept.get("additionalProperties", True)
        kept |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _negation(schema: JsonSchema) -> JsonSchema:
    """Returns a schema that allows every value which `schema` does not, and maybe more."""
    if isinstance(schema, bool):
        return not schema
    ways: list[JsonSchema] = []
    for keyword, value in schema.items():
        if keyword == "required":
            ways += [{"type": "object", "properties": {name: False}} for name in value]
        elif keyword == "properties":
            ways += [
                {"type": "object", "properties": {name: _negation(each)}, "required": [name]}
                for name, each in value.items()
            ]
        elif keyword == "type":
            named = value if isinstance(value, list) else [value]
            ways.append({"type": [each for each in _TYPES if each not in named]})
        elif keyword in ("const", "enum"):
            ways.append(_other_values(value if keyword == "enum" else [value]))
        else:
            return True
    return {"anyOf": ways} if ways else False


def _other_values(values: list[Any]) -> JsonSchema:
    if values in ([True], [False]) and isinstance(values[0], bool):
        others = [each for each in _TYPES if each != "boolean"]
        return {"anyOf": [{"const": not values[0]}, {"type": others}]}
    words = [value for value in values if isinstance(value, str)]
    if words and sum(len(word) + 1 for word in words) <= _MAX_EXCLUDED_CHARACTERS:
        return {"pattern": none_of(words)}
    return True


def _affordable(conditions: list[JsonSchema]) -> list[JsonSchema]:
    """Keeps as many conditions as multiply to few cases. The rest are left to the check."""
    kept: list[JsonSchema] = []
    total = 1
    for condition in conditions:
        if condition is not True and total * (cases := _cases(condition)) <= _MAX_CASES:
            kept.append(condition)
            total *= cases
    return kept


def _cases(schema: JsonSchema) -> int:
    if isinstance(schema, bool):
        return 1
    either = sum(map(_cases, schema.get("anyOf", ()))) or 1
    return either * math.prod(map(_cases, schema.get("allOf", ())))


def _only_requires(schema: JsonSchema) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"required"}


def _types(schema: dict[str, Any]) -> set[str] | None:
    named = schema.get("type")
    names = {str(each) for each in named} if isinstance(named, list) else {str(named)}
    return {"number" if name == "integer" else name for name in names} if named else None


def _strings(schema: dict[str, Any]) -> set[str] | None:
    """The only values that a schema allows, if it lists a few and all are strings."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None or len(values) > _MAX_LISTED_STRINGS:
        return None
    return set(values) if all(isinstance(value, str) for value in values) else None


def _apart(sets: list[set[str] | None]) -> bool:
    known = [each for each in sets if each is not None]
    return len(known) == len(sets) and sum(map(len, known)) == len(set().union(*known))
