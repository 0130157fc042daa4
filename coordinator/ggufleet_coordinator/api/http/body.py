"""Parses a request's JSON body into a Struct. Only types are checked: the limits are gRPC's."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ggufleet.errors import RequestError

Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]

NULL = Raw(b"null")
"""The default of a Raw field, whose JSON text is passed on unparsed."""

_SHOWN_CHARACTERS = 100
_BYTES_BEFORE, _BYTES_AFTER = 40, 10

_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_ITEMS = msgspec.json.Decoder(list[Raw])


class Strict(Struct, kw_only=True, gc=False):
    """An object in which an unknown field is refused by name, unless it is null.

    Ignoring it could silently change the answer. A plain Struct drops what it does not know, which
    suits the messages that clients send back with all that they have hung on them.
    """

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """The fields that never change an answer."""
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """The fields that cannot be honoured, each with the values at which it asks for nothing."""


_Body = TypeVar("_Body", bound=Strict)


def parse(kind: type[_Body], payload: bytes) -> _Body:
    try:
        # msgspec does not check the encoding within a Raw, so the bytes are decoded first.
        body = msgspec.json.decode(payload.decode(), type=kind)
        _check_unknown_fields(body, payload, "")
    except msgspec.ValidationError as error:
        raise refusal_of(error) from None
    except msgspec.DecodeError as error:
        raise _malformed(error, payload) from None
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    return body


def text_of(raw: Raw) -> str:
    """Returns a Raw field's JSON text, or "" for null."""
    return "" if raw == NULL else bytes(raw).decode()


def embedded_json(raw: Raw) -> str:
    """As `text_of`, for a field that some clients send as JSON and others as a string of JSON."""
    text = text_of(raw)
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text


def refusal_of(error: msgspec.ValidationError, within: str = "") -> RequestError:
    """msgspec tells the field only in its message, as "What is wrong - at `$.field`"."""
    problem, field = str(error), within
    if place := re.search(r" - at (?:`key` in )?`\$([\w.\[\]]*)`$", problem, re.ASCII):
        problem, field = problem[: place.start()], within + place[1].removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return RequestError.about(f"{field}.{missing[1]}".removeprefix("."), "is missing")
    problem = re.sub("^Invalid (enum )?value", "we do not support", problem)[:_SHOWN_CHARACTERS]
    reason = f"is not valid: {problem[0].lower()}{problem[1:]}"
    if not field:
        return RequestError(f"the body {reason}")
    return RequestError.about(field.removeprefix("."), reason)


def _malformed(error: msgspec.DecodeError, payload: bytes) -> RequestError:
    """Quotes the text at fault, since nobody can count to a byte in what their SDK sent."""
    problem = str(error).removeprefix("JSON is malformed: ").lower()
    place = re.search(r"\(byte (\d+)\)$", problem)
    at = int(place[1]) if place else len(payload)
    excerpt = payload[max(at - _BYTES_BEFORE, 0) : at + _BYTES_AFTER].decode(errors="ignore")
    cure = ""
    if payload.startswith((b"NaN", b"Infinity"), at):
        cure = "; JSON has no NaN or Infinity, so send a finite number or null"
    elif "surrogate" in problem:
        cure = "; a string was cut within a character"
    return RequestError(f"the body is not valid JSON: {problem}, in {excerpt!r}{cure}")


def _check_unknown_fields(parsed: object, text: bytes | Raw, path: str) -> None:
    """msgspec's own forbid_unknown_fields makes no exception for null."""
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], Strict):
        for index, (item, raw) in enumerate(zip(parsed, _ITEMS.decode(text), strict=True)):
            _check_unknown_fields(item, raw, f"{path}[{index}]")
    if not isinstance(parsed, Strict):
        return
    for name, raw in _MEMBERS.decode(text).items():
        field = f"{path}.{name[:_SHOWN_CHARACTERS]}" if path else name[:_SHOWN_CHARACTERS]
        if name in parsed.__struct_fields__:
            _check_unknown_fields(getattr(parsed, name), raw, field)
        elif raw == NULL or name in parsed.IGNORED or name == parsed.__struct_config__.tag_field:
            continue
        elif name not in parsed.UNSUPPORTED:
            raise RequestError.about(field, "is not a known parameter; leave it out")
        elif msgspec.json.decode(raw) not in (neutral := parsed.UNSUPPORTED[name]):
            other = f", or send {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
            raise RequestError.about(field, f"is not supported; leave it out{other}")
