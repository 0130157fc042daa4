"""Learns a model's CallFormat from the sample calls that its chat template renders.

What two calls have in common belongs to each call, and the rest to the section around them. A
format is accepted only if the parser then reads the samples back.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from ggufleet_coordinator.tool_calls.fixed_text import (
    Pattern,
    Slot,
    common_end,
    common_start,
    words,
)
from ggufleet_coordinator.tool_calls.formats import (
    KNOWN_FORMATS,
    Arguments,
    CallFormat,
    JsonArguments,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
)
from ggufleet_coordinator.tool_calls.framing import Framing
from ggufleet_coordinator.tool_calls.parameters import Parameters
from ggufleet_coordinator.tool_calls.parser_options import ParserOptions
from ggufleet_coordinator.tool_calls.samples import ANSWER, KEYS, NAMES, NUMBER, TEXT, Samples
from ggufleet_coordinator.tool_calls.splitter import Splitter
from ggufleet_coordinator.tool_calls.tagged_reader import CDATA

_ONE = {KEYS[0]: TEXT}
_TWO = {KEYS[0]: TEXT, KEYS[1]: NUMBER}
_MAX_SAMPLE = 4096
"""Characters. A longer turn is no format, and the patterns below would be slow on it."""

# While a sample is cut up, a private-use character stands for each slot.
_SLOTS = {chr(0xE000 + place): slot for place, slot in enumerate(Slot)}
_NAME, _ID, _INDEX, _TYPE = _SLOTS
_JSON_ARGUMENTS = rf'\{{\s*"{KEYS[0]}":\s*"{TEXT}"\s*\}}'
_ENVELOPE_START = re.compile(rf'\{{[^{{}}]*"(\w+)":\s*"{_NAME}"[^{{}}]*"(\w+)":\s*$')
_LITERAL_ARGUMENTS = re.compile(
    rf"([{{(]){KEYS[0]}([:=])(\S+?){TEXT}\3(,\s*){KEYS[1]}(?:\2){NUMBER}([}})])"
)
# Text up to the end of the first tag, or else the first word.
_MARKER = re.compile(rf"[^\s{_NAME}]*?(<[^<>\s{_NAME}]+>|\[[A-Z_]+\])|[^\s{{\"{_NAME}]*")


def learn_format(
    samples: Samples, framing: Framing, turn_ends: Collection[str]
) -> CallFormat | None:
    """The format in which a template writes calls, if it writes any that can be read back.

    `turn_ends` holds the spellings of the model's end-of-turn tokens.
    """
    single, pair = samples.calls(_TWO), samples.calls(_ONE, _ONE)
    squeezed = "".join(single.split()).replace(NAMES[0], "NAME")
    for signature, known in KNOWN_FORMATS.items():
        if re.search(signature, squeezed):
            return replace(known, several=NAMES[1] in pair)

    isolate = _Isolator(samples.answer(), framing, turn_ends)
    single, pair = isolate(single), isolate(pair)
    several = NAMES[1] in pair
    if TEXT not in single:
        return None

    def slotted(text: str) -> str:
        for name, id_ in zip(NAMES, samples.ids, strict=True):
            text = text.replace(name, _NAME).replace(id_, _ID)
        return re.sub(r'(?<=[:"])\d+(?=["<])', _INDEX, text)

    calls = pair if several else isolate(samples.calls(_ONE))
    cdata = CDATA[0] in samples.calls({KEYS[0]: "<\n&"})
    arguments, written = _learn_arguments(single.replace(NAMES[0], _NAME), cdata)
    between = [slotted(text) for text in re.split(written, calls)]
    if len(between) != 2 + several or _NAME not in between[0] or isolate.leaks(samples.prompt()):
        return None
    learned = _learn_layout(between, arguments, framing)
    readable = _reads(learned, framing, single, [_TWO])
    return learned if readable and _reads(learned, framing, calls, [_ONE] * (1 + several)) else None


class _Isolator:
    """Cuts a sample turn down to its calls, by comparing it with a turn that only answers."""

    def __init__(self, answer: str, framing: Framing, turn_ends: Collection[str]) -> None:
        self._framing, self._turn_ends = framing, turn_ends
        self._before, _, after = answer.partition(ANSWER)
        self._after = self._unframed(after)

    def __call__(self, turn: str) -> str:
        turn = turn[:_MAX_SAMPLE]
        turn = self._unframed(turn[len(common_start(turn, self._before)) :])
        if ends := [turn.index(end) for end in self._turn_ends if end in turn]:
            return turn[: min(ends)].rstrip()
        return turn.removesuffix(common_end(turn, self._after)).rstrip()

    def leaks(self, prompt: str) -> bool:
        """Whether answers begin with markup that is unknown, and so would stay in their text."""
        last = "".join(words(prompt)[-1:])
        found, after = self._before.rpartition(last)[1:] if last else ("", "")
        return bool(found and self._unframed(after))

    def _unframed(self, text: str) -> str:
        markers = "|".join(re.escape(marker.strip()) for marker in self._framing.literals())
        return re.sub(rf"^(\s*({markers}))*\s*", "", text)


def _learn_arguments(call: str, cdata: bool) -> tuple[Arguments, str]:
    """The syntax of a call with two arguments, and a pattern for how it writes the first alone."""
    if re.search(rf'"{KEYS[0]}":\s*"{TEXT}"', call):
        return JsonArguments(), _JSON_ARGUMENTS
    if found := _LITERAL_ARGUMENTS.search(call):
        opening, assign, quote, separator, closing = found.groups()
        written = re.escape(f"{opening}{KEYS[0]}{assign}{quote}{TEXT}{quote}{closing}")
        token = "" if quote in ("'", '"') else quote
        return LiteralArguments(opening, assign, separator, closing, token), written
    parts = re.split(f"{KEYS[0]}|{TEXT}|{KEYS[1]}|{NUMBER}", call)
    if len(parts) != 5 or not all(part.strip() for part in parts):
        return JsonArguments(), _JSON_ARGUMENTS  # The caller will find none.
    before, before_string, between, before_number, after = parts
    after_value = common_start(between, after).rstrip()
    between = between.removeprefix(after_value)
    before_key = common_end(before, between)
    if not (after_value and before_key.strip()):
        return JsonArguments(), _JSON_ARGUMENTS
    tags = TaggedArguments(
        before_key,
        before_string,
        _with_type_slot(before_string, before_number),
        after_value,
        separator=between.removesuffix(before_key),
        cdata=cdata,
    )
    return tags, re.escape(f"{before_key}{KEYS[0]}{before_string}{TEXT}{after_value}")


def _with_type_slot(before_string: str, before_number: str) -> Pattern:
    """Where the two differ in one word, that word names the value's type."""
    one, other = re.split(r"(\w+)", before_string), re.split(r"(\w+)", before_number)
    if len(one) != len(other):
        return (before_number,)
    return _pattern("".join(b if a == b else _TYPE for a, b in zip(one, other, strict=True)))


def _learn_layout(between: Sequence[str], arguments: Arguments, framing: Framing) -> CallFormat:
    """`between` is the text before, between and after the arguments of one call or two."""
    first, *middle, last = between
    head, tail, separator = first, last, ""
    if middle:
        tail = common_start(middle[0], last).rstrip()
        head = common_end(first, middle[0].removeprefix(tail)).lstrip()
        separator = middle[0].removeprefix(tail).removesuffix(head)
    opening, closing = first.removesuffix(head), last.removeprefix(tail)
    section = bool(opening or closing)

    start = _ENVELOPE_START.search(head)
    if start and isinstance(arguments, JsonArguments) and "}" in tail:
        after = tail[: tail.index("}") + 1]
        keys = frozenset(re.findall(r'"(\w+)":', start[0] + after)) - {start[1], start[2]}
        arguments = JsonEnvelope(_pattern(start[0]), _pattern(after), start[1], start[2], keys)
        head, tail = head[: start.start()], tail.removeprefix(after)

    # In a series of messages a call is a message of its own, and needs no marker.
    found = _MARKER.match(opening if section else head)
    marker = found[0] if found and not framing.message_start else ""
    if not re.search(r"\w", marker):  # A bracket alone would turn ordinary text into calls.
        marker = ""
    return CallFormat(
        marker=marker,
        bare=not marker,
        section=section,
        opening=_pattern(opening.removeprefix(marker)),
        head=_pattern(head if section else head.removeprefix(marker)),
        arguments=arguments,
        tail=_pattern(tail),
        separator=_pattern(separator),
        closing=_pattern(closing),
        several=bool(middle),
    )


def _reads(format: CallFormat, framing: Framing, text: str, expected: Sequence[object]) -> bool:
    splitter = Splitter(framing, format, ParserOptions(dict.fromkeys(NAMES, Parameters({}))))
    content = splitter.push(text)[0] + splitter.held()
    calls = [(call.name, json.loads("".join(call.pieces))) for call in splitter.calls]
    return not content and calls == list(zip(NAMES, expected, strict=False))


def _pattern(text: str) -> Pattern:
    pieces = re.split(f"([{''.join(_SLOTS)}])", text)
    return tuple(_SLOTS.get(piece, piece) for piece in pieces if piece)
