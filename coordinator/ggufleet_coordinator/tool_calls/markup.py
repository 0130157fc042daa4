"""The markup that one model may write in a reply: its framing and its format of calls."""

from collections.abc import Sequence

from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.fixed_text import words
from ggufleet_coordinator.tool_calls.framing import THINK_TAGS, find_framing
from ggufleet_coordinator.tool_calls.learning import learn_format
from ggufleet_coordinator.tool_calls.parameters import Node
from ggufleet_coordinator.tool_calls.samples import THOUGHT, Samples
from ggufleet_coordinator.tool_calls.schema_repairs import REPAIRS

_TAIL_TOKENS = 48  # enough for a marker and some white space, at a byte a token


class Markup:
    """It is worked out once for a model, from its template, and is shared by its replies."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        vocabulary, samples = tokenizer.vocabulary, Samples(template)
        think_tokens = tokenizer.marker_ids(tag for tags in THINK_TAGS for tag in tags)
        self.framing = find_framing(
            vocabulary.chat_template, samples.reasoning(), THOUGHT, think_tokens
        )
        turn_ends = [vocabulary.tokens[token] for token in tokenizer.end_of_turn_ids]
        self.call_format = learn_format(samples, self.framing, turn_ends)
        """None if the template writes no calls, or none that can be read back."""
        self.id_style = samples.id_style
        self.shows_tools = samples.shows_tools()
        """Whether the template puts the tools' definitions in the prompt."""
        self._repairs = [fix for fix, schema in REPAIRS.items() if not samples.takes_schema(schema)]

        self.token_bytes = self._spelling(tokenizer.token_bytes, self.framing.literals())
        """As the tokenizer's, except that the framing's control tokens have their spellings."""
        call_literals = self.call_format.literals() if self.call_format else []
        self.token_bytes_with_calls = self._spelling(self.token_bytes, call_literals)

        opening, closing = self.framing.reasoning or ("", "")
        self.reasoning_end_ids = self.ids(closing)
        self.reasoning_start_ids: tuple[int, ...] = ()
        """The tokens with which reasoning may open under a grammar. A spelled-out tag has none."""
        if self.framing.message_start or tokenizer.marker_ids(words(opening)[:1]):
            self.reasoning_start_ids = self.ids(opening)
        self.message_start_ids = self.ids(self.framing.message_start)
        self.answer_start_ids = self.ids("".join(self.framing.answer_openings[:1]))
        marker = self.call_format.marker if self.call_format else ""
        self.call_marker_id = None
        """The token that opens a call, if one does and no frame has to come before it."""
        if marker and not self.framing.answer_openings:
            self.call_marker_id = tokenizer.marker_ids([marker]).get(marker)

    def shown_schema(self, schema: Node) -> Node:
        """A tool's schema as the template can show it. An empty one stands for no arguments."""
        schema = schema or {"type": "object", "properties": {}}
        for repair in self._repairs:
            schema = repair(schema)
        return schema

    def prompt_ends_with(self, prompt: Sequence[int], marker: str) -> bool:
        """White space is ignored. A marker before the last control token is in some message."""
        tail = b""
        for token in prompt[-_TAIL_TOKENS:]:
            tail = tail + data if (data := self.token_bytes[token]) else b""
        return tail.rstrip().endswith(marker.encode())

    def ids(self, text: str) -> tuple[int, ...]:
        """The tokens with which the model writes some markup."""
        if single := self.tokenizer.marker_ids([text]):
            return (single[text],)
        return tuple(self.tokenizer.encode(text, add_bos=False, parse_control=True)) if text else ()

    def _spelling(self, token_bytes: list[bytes], literals: Sequence[str]) -> list[bytes]:
        find = self.tokenizer.control_pattern.findall
        controls = {control for literal in literals for control in find(literal)}
        spelled = token_bytes.copy() if controls else token_bytes
        for control in controls:
            spelled[self.tokenizer.control_ids[control]] = control.encode()
        return spelled
