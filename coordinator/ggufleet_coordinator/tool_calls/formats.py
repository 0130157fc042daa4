"""Call formats as data. One CallFormat drives both the parser and the grammar.

Most formats are learned from the model's chat template (learning.py). KNOWN_FORMATS lists those
whose models write more than their templates show.
"""

from dataclasses import dataclass

from ggufleet_coordinator.tool_calls.fixed_text import OneOf, Pattern, Slot, literals, optional


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class JsonEnvelope:
    """The arguments are a JSON object inside another, which also holds the tool's name."""

    before: Pattern
    after: Pattern
    name_key: str = "name"
    arguments_key: str = "arguments"
    other_keys: frozenset[str] = frozenset()
    """The envelope's further members, which are ignored."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags: `<parameter=city>Oslo</parameter>`.

    Strings are bare and other values are JSON, so only the schema tells 3 from "3".
    """

    before_key: str
    before_string: str
    """Stands between a key and its value, if that is a string."""
    before_other: Pattern
    """The same for any other value. Most formats make no difference."""
    after_value: str
    separator: str = ""
    cdata: bool = False
    """Whether a string may be wrapped in XML's `<![CDATA[` and `]]>`."""


@dataclass(frozen=True)
class LiteralArguments:
    """The arguments are like source code: `(city='Oslo')`, or `{city:<|"|>Oslo<|"|>}`."""

    opening: str
    assign: str
    separator: str
    closing: str
    quote: str = ""
    """The token around a string, which has no escapes. If it is "", values are as in Python."""


Arguments = JsonArguments | JsonEnvelope | TaggedArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a model writes calls. With `call` for `head arguments tail`, they are either

    marker call (separator marker call)*                   or, in a `section`,
    marker opening call (separator call)* closing
    """

    marker: str = ""
    """Opens calls anywhere in the answer. If it is "", calls are always `bare`."""
    bare: bool = False
    """Whether a call needs no marker at the start of a message, or after another call."""
    section: bool = False
    opening: Pattern = ()
    head: Pattern = ()
    arguments: Arguments
    tail: Pattern = ()
    separator: Pattern = ()
    closing: Pattern = ()
    several: bool = True
    """Whether the template can render a turn with more than one call."""

    @property
    def before_arguments(self) -> Pattern:
        """The head and, if there is an envelope, its part before the arguments."""
        if isinstance(self.arguments, JsonEnvelope):
            return self.head + self.arguments.before
        return self.head

    def literals(self) -> list[str]:
        """All the fixed text of the format."""
        pieces = (self.marker, *self.opening, *self.head, *self.tail, *self.separator)
        match self.arguments:
            case TaggedArguments() as tags:
                pieces += (tags.before_key, tags.before_string, *tags.before_other)
                pieces += (tags.after_value, tags.separator)
            case LiteralArguments(quote=quote):
                pieces += (quote,)
        return literals(pieces + self.closing)


def _envelope(arguments_key: str, *before_end: OneOf) -> JsonEnvelope:
    before = ('{"name": "', Slot.NAME, f'", "{arguments_key}": ')
    return JsonEnvelope(before, (*before_end, "}"), arguments_key=arguments_key)


_RECIPIENT = (" to=functions.", Slot.NAME)
_CHANNEL = ("<|channel|>", OneOf((("commentary",), ("analysis",))))

KNOWN_FORMATS = {
    # Hermes and Qwen. Their templates differ in white space, and their models do not.
    r'<tool_call>\{"name":"NAME","arguments"': CallFormat(
        marker="<tool_call>",
        head=("\n",),
        arguments=_envelope("arguments"),
        tail=("\n</tool_call>",),
        separator=("\n",),
    ),
    # Mistral, up to Nemo.
    r'\[TOOL_CALLS\]\[\{"name":"NAME","arguments"': CallFormat(
        marker="[TOOL_CALLS]",
        section=True,
        opening=(optional(" "), "["),
        arguments=_envelope("arguments", optional(', "id": "', Slot.ID, '"')),
        separator=(", ",),
        closing=("]",),
    ),
    # Later Mistral models, some of which write an id.
    r"\[TOOL_CALLS\]NAME(\[CALL_ID\]\w+)?\[ARGS\]": CallFormat(
        marker="[TOOL_CALLS]",
        head=(Slot.NAME, optional("[CALL_ID]", Slot.ID), "[ARGS]"),
        arguments=JsonArguments(),
    ),
    # Llama 3 writes its tag or leaves it out, whatever the template does.
    r'<\|end_header_id\|>(<\|python_tag\|>)?\{"name":"NAME","parameters"': CallFormat(
        marker="<|python_tag|>", bare=True, arguments=_envelope("parameters"), separator=("; ",)
    ),
    # Harmony (gpt-oss). The template writes the recipient first, and the model the channel.
    r"to=functions\.NAME<\|channel\|>commentary": CallFormat(
        bare=True,
        head=(
            OneOf(((*_CHANNEL, *_RECIPIENT), (*_RECIPIENT, *_CHANNEL))),
            OneOf(((optional(" "), "<|constrain|>", optional(" "), "json"), (" json",), ())),
            "<|message|>",
        ),
        arguments=JsonArguments(),
        separator=("<|end|><|start|>assistant",),
    ),
}
"""Each key matches how a template renders a call of the tool NAME, with white space removed."""
