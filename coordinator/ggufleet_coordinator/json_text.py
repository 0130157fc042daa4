"""Parses the JSON text that requests hold, such as schemas, and quotes their strings."""

import json
from typing import Any

from ggufleet.errors import RequestError

MAX_JSON_DEPTH = 64

_DECODER = json.JSONDecoder()


def parse_json(text: str, field: str) -> Any:
    """Returns a value that is of bounded depth, and can be written as JSON and UTF-8 again."""
    value, end = parse_json_at(text, len(text) - len(text.lstrip()), field)
    if text[end:].strip():
        raise RequestError.about(field, f"goes on after character {end}; it must be one JSON value")
    return value


def quoted(text: str) -> str:
    """Returns `text` as a string of both JSON and Lark. Lark's lexer refuses a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def parse_json_at(text: str, start: int, field: str) -> tuple[Any, int]:
    """As parse_json, for the value that begins at `start`. Also returns where it ends."""
    too_deep = RequestError.about(
        field, f"nests more deeply than the limit of {MAX_JSON_DEPTH} levels"
    )
    try:
        value, end = _DECODER.raw_decode(text, start)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except UnicodeEncodeError:
        raise RequestError.about(field, "has a lone surrogate; it must be valid Unicode") from None
    except ValueError as error:
        raise RequestError.about(field, f"is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        if not holders:
            return value, end
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise too_deep
