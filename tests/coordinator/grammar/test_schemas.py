"""What a schema's grammar enforces, what is left to the check, and what the check says."""

import asyncio
import json
import random
import threading
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ggufleet.errors import RequestError
from ggufleet.v1.inference_pb2 import Format
from ggufleet_coordinator.grammar.compiler import Compiler
from ggufleet_coordinator.grammar.fair_thread import FairThread
from ggufleet_coordinator.grammar.schema import Schema
from ggufleet_coordinator.requests.validation import MAX_FORMAT_BYTES
from tests.coordinator.text.vocabularies import byte_level_file, tokenizer_of


@pytest.fixture(scope="module")
def compiler():
    return Compiler(tokenizer_of(byte_level_file(controls=["<|im_end|>"])))


def compiled(compiler, schema):
    return asyncio.run(compiler.compile_format(Format(json_schema=json.dumps(schema))))


def allows(grammar, value):
    matcher, ids = grammar.start.deep_copy(), list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def check(compiler, grammar, value):
    asyncio.run(compiler.check(grammar.schema, json.dumps(value)))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PET = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
STRING, OBJECT, INTEGER = {"type": "string"}, {"type": "object"}, {"type": "integer"}
A_AND_B = OBJECT | {"properties": {"a": {}, "b": {}}}
KINDS = A_AND_B | {"if": {"properties": {"a": {"const": "on"}}}, "then": {"required": ["b"]}}

# Each row is a schema, values that it allows, and values that its grammar alone must rule out.
ENFORCED = {
    "discriminated union": (PET, [{"kind": "dog"}, {"kind": "cat", "lives": 9}], [{"kind": "cat"}]),
    "decimal": (STRING | {"pattern": r"^(?![-.]*$)-?\d*\.?\d*$"}, ["-1.5", "0"], ["", "-.", "a"]),
    "Pydantic's decimal": (
        STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
        ["+.5"],
        ["+", "1..5"],
    ),
    "look-aheads": (STRING | {"pattern": r"^(?=.*\d)(?!\.)[a-z0-9.]+$"}, ["a.1"], ["ab", ".1"]),
    "ECMAScript's spelling": (STRING | {"pattern": r"^{[\w-.[]+}$"}, ["{a-.[}"], ["{ }"]),
    "unknown format": (STRING | {"format": "file-path"}, ["a b"], [1]),
    "known format": (STRING | {"format": "date"}, ["2024-02-29"], ["today"]),
    "format of a number": (INTEGER | {"format": "int32"}, [7], [0.5]),
    "unknown keywords": (OBJECT | {"id": "order", "javaType": {"not": 1}}, [{"a": 1}], [[]]),
    "llguidance's options": (INTEGER | {"x-guidance": {"item_separator": 1}}, [1], ["1"]),
    "record": (
        OBJECT | {"propertyNames": STRING, "additionalProperties": INTEGER},
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "record by enum": (
        OBJECT | {"propertyNames": {"enum": ["a.", "b"]}, "required": ["b"]},
        [{"b": 1, "a.": 2}],
        [{"b": 1, "ax": 2}, {}],
    ),
    "record by pattern": (OBJECT | {"propertyNames": {"pattern": "^x"}}, [{"xy": 1}], [{"y": 1}]),
    "never": (OBJECT | {"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
    "not a value": (STRING | {"not": {"enum": ["ab", ""]}}, ["a", "abc", "b"], ["ab", ""]),
    "one of two keys": (
        A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "dependency": (A_AND_B | {"dependencies": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
    "condition": (KINDS, [{"a": "off"}, {"a": "on", "b": 1}], [{"a": "on"}, {}]),
    "unevaluated": (A_AND_B | {"unevaluatedProperties": False}, [{"a": 1}], [{"c": 1}]),
    "draft 3": (OBJECT | {"properties": {"a": {"required": True}}}, [{"a": 1}], [{}]),
    "draft 4": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "tuple": ({"items": [INTEGER], "additionalItems": False}, [[1]], [["a"], [1, 2]]),
    "reference under an unknown keyword": (
        {"$ref": "#/components/a~1b%20c", "components": {"a/b c": INTEGER | {"nullable": False}}},
        [1],
        ["a"],
    ),
    "references by id": (
        {
            "$id": "https://example.com/root.json",
            "prefixItems": [{"$ref": "part.json"}, {"$ref": "#word"}],
            "$defs": {
                "a": {"$id": "part.json", "$ref": "#/$defs/b", "$defs": {"b": INTEGER}},
                "b": STRING | {"$anchor": "word"},
            },
        },
        [[1, "a"]],
        [["a", "a"], [1, 1]],
    ),
    "recursion": ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[1]]),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_enforces(compiler, name):
    schema, valid, invalid = ENFORCED[name]
    grammar = compiled(compiler, schema)
    assert [value for value in valid + invalid if allows(grammar, value)] == valid
    for value in valid:
        check(compiler, grammar, value)


def test_what_pydantic_usually_writes_needs_no_check():
    class Order(pydantic.BaseModel):
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
        price: Decimal
        counts: dict[Literal["a", "b"], int]
        note: str | None = None

    assert not Schema(Order.model_json_schema(), "schema").needs_check


# Each row is a schema, a valid value, an invalid one that the grammar allows, and what it breaks.
CHECKED = [
    ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "'uniqueItems'"),
    (
        {"properties": {"not": {"anyOf": [{"uniqueItems": True, "type": "array"}, STRING]}}},
        {"not": "a"},
        {"not": ["\n", "\n"]},
        "'uniqueItems' at /not",
    ),
    ({"oneOf": [{"type": "number"}, INTEGER]}, 0.5, 1, "'oneOf'"),
    ({"not": {"multipleOf": 2}}, 1, 2, "'not'"),
    ({"contains": {"const": 1}}, [2, 1], [2], "'contains'"),
    ({"if": {"minimum": 5}, "then": {"multipleOf": 5}}, 3, 7, "'if'"),
    ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}, "'propertyNames'"),
    (A_AND_B | {"minProperties": 1}, {"b": 1}, {}, "'minProperties'"),
    ({"pattern": r"^(a|b)\1$"}, "aa", "ab", "'pattern'"),
    ({"pattern": r"^(?!.*\.\.)[a.]+$"}, "a.a", "a..a", "'pattern'"),
    (
        {"patternProperties": {"a": INTEGER, "b": STRING}},
        {"a": 1},
        {"a": "x"},
        "'patternProperties' at /a",
    ),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 2**63, "'maximum'"),
    ({"items": {"multipleOf": 0.01}, "uniqueItems": True}, [0.07], [0.07] * 2, "'uniqueItems'"),
]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "broken"), CHECKED, ids=lambda x: str(x)[:20]
)
def test_the_check_names_the_keyword_that_is_broken(compiler, schema, valid, invalid, broken):
    grammar = compiled(compiler, schema)
    assert allows(grammar, valid)
    assert allows(grammar, invalid)
    check(compiler, grammar, valid)
    with pytest.raises(RequestError, match=f"keyword {broken}: ") as violation:
        check(compiler, grammar, invalid)
    assert (violation.value.code, violation.value.field) == (
        "schema_violation",
        "format.json_schema",
    )
    assert "\n" not in str(violation.value)


def test_a_check_that_takes_too_long_passes_nothing_and_harms_no_other(compiler):
    schema = Schema({"contains": {"pattern": r"^(a+)+\1b"}}, "schema")
    with pytest.raises(RequestError, match="checking contains takes too much time") as violation:
        asyncio.run(compiler.check(schema, json.dumps(["a" * n + "!b" for n in range(40, 1000)])))
    assert violation.value.code == "schema_violation"
    check(compiler, compiled(compiler, {"uniqueItems": True}), [1, 2])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice(["object", "string", "integer", ["array", "boolean"]]),
        "enum": lambda: rng.sample(["a", "ab", True, 1, None], rng.randint(1, 3)),
        "required": names,
        "dependentRequired": lambda: {"a": names()},
        "minProperties": lambda: rng.randint(1, 2),
        "uniqueItems": lambda: True,
        "pattern": lambda: rng.choice(["^(?!a)", "^(?=a).b", r"a\b", "^(?![ab]*$)"]),
    }
    if depth:
        makers |= dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], inner)
        makers["properties"] = lambda: {name: inner() for name in names()}
        makers["oneOf"] = lambda: [inner(), inner()]
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(1, 3))}


def test_loosening_loses_no_valid_value_and_owns_up_to_every_invalid_one():
    scalars = ["", "a", "ab", "bc", True, False, 1, 0.5, None]
    values = [*scalars, [], ["a"], [1, 1], {}, {"ab": 1}, {"a": 1, "b": "a", "c": True}]
    values += [{name: scalar} for name in "ab" for scalar in scalars]
    rng = random.Random(0)
    for _ in range(300):
        written = random_schema(rng, 2)
        schema = Schema(written, "schema")
        exact, loose = map(jsonschema.Draft202012Validator, (written, schema.enforced))
        for value in values:
            if exact.is_valid(value):
                assert loose.is_valid(value), (written, value)
            elif not schema.needs_check:
                assert not loose.is_valid(value), (written, value)


def test_nine_in_ten_public_schemas_are_taken(compiler, shared):
    paths = sorted((shared / "jsonschemabench").glob("*.json"))
    if not paths:
        pytest.skip("jsonschemabench is absent: it holds 200 schemas of JSONSchemaBench")
    refused = {}
    for path in paths:
        schema = json.loads(path.read_bytes())
        try:
            if len(json.dumps(schema)) > MAX_FORMAT_BYTES:
                raise RequestError("too large")
            compiled(compiler, schema)
        except RequestError as error:
            refused[path.name] = str(error)
    assert len(refused) <= len(paths) // 10, refused


def test_a_caller_with_many_jobs_delays_another_by_one():
    done, go = [], threading.Event()

    async def main():
        thread = FairThread("test")
        callers = ["busy"] * 12 + ["other"]
        jobs = [thread.run(c, lambda c=c: go.wait() and done.append(c)) for c in callers]
        everything = asyncio.gather(*jobs)
        await asyncio.sleep(0)
        go.set()
        await everything

    asyncio.run(main())
    assert done.index("other") == 1
