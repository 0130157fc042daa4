"""The helper process that validates finished replies against their JSON Schemas."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError

from ggufleet_coordinator.grammar import helper


def _problem(schema: dict[str, Any], unenforced: frozenset[str], text: str | None) -> str:
    """Says, as a clause, what is wrong with `text`, or with the schema itself. "" if nothing is."""
    try:
        # Every $ref leads into the schema itself, so the library has nothing to fetch.
        validator = Draft202012Validator(schema, validate_formats=True)
    except ValueError as error:
        return f"it cannot be checked: {_line(str(error))}"
    if text is None:
        return ""
    try:
        validator.validate(json.loads(text, parse_float=Decimal))
    except ValidationError as error:
        # Pydantic wraps an optional field in anyOf, and the keyword at fault is then inside it.
        causes = [(_keyword(each, unenforced), each) for each in _causes(error)]
        keyword, cause = min(causes, key=lambda x: (x[0] not in unenforced, x[0] == "type"))
        place = "".join(f"/{step}" for step in cause.instance_path)
        where = f" at {_line(place)}" if place else ""
        return f"the reply breaks its keyword {keyword!r}{where}: {_line(cause.message)}"
    except (ValueError, RecursionError) as error:
        return f"the reply cannot be read as JSON: {_line(str(error))}"
    return ""


def _causes(error: ValidationError) -> Iterator[ValidationError]:
    """Yields the errors within an error, the innermost first, and then the error itself."""
    for branch in getattr(error.kind, "context", ()):
        for each in branch:
            yield from _causes(each)
    yield error


def _keyword(error: ValidationError, unenforced: frozenset[str]) -> str:
    """The last keyword on the error's path that no grammar enforced, or else the very last."""
    keywords, steps = [], iter(error.schema_path)
    for step in steps:
        if isinstance(step, str):
            keywords.append("if" if step in ("then", "else") else step)
        if step in ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs"):
            next(steps, None)  # this is a name, which may look like a keyword
    return next((x for x in reversed(keywords) if x in unenforced), keywords[-1])


def _line(text: str) -> str:
    """The library's messages quote the value first, so a long one keeps its end."""
    line = text.partition("\n")[0]
    line = line if len(line) <= 200 else f"{line[:60]} ... {line[-130:]}"
    return "".join(c if c.isprintable() else "?" for c in line)


if __name__ == "__main__":
    helper.serve(lambda: _problem)
