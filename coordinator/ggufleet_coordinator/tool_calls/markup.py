"""The markup that one model may write in a reply: think tags and calls of tools."""

from collections.abc import Sequence

from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.styles import CallStyle

_THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_TAIL_TOKENS = 16  # enough for a tag and some white space, at a byte a token


class Markup:
    """Worked out once for a model, and shared by its replies."""

    def __init__(self, tokenizer: Tokenizer, call_style: CallStyle | None) -> None:
        self.tokenizer = tokenizer
        self.call_style = call_style
        ids = tokenizer.marker_ids([tag for tags in _THINK_TAGS for tag in tags])
        source = tokenizer.vocabulary.chat_template
        written = [tags for tags in _THINK_TAGS if any(tag in source for tag in tags)]
        known = [tags for tags in _THINK_TAGS if tags[1] in ids]
        self.think_tags = next(iter(written + known), None)
        self.think_id = ids.get(self.think_tags[0]) if self.think_tags else None
        self.token_bytes = _spelling(tokenizer, tokenizer.token_bytes, self.think_tags or ())
        """As the tokenizer's, but a think tag has its spelling even if it is a control token."""
        markers = call_style.syntax.value if call_style else ()
        self.token_bytes_with_calls = _spelling(tokenizer, self.token_bytes, markers)

    def prompt_ends_with(self, prompt: Sequence[int], tag: str) -> bool:
        """White space aside. A tag before the last control token is part of some message."""
        tail = b""
        for token in prompt[-_TAIL_TOKENS:]:
            tail = tail + data if (data := self.token_bytes[token]) else b""
        return tail.rstrip().endswith(tag.encode())


def _spelling(
    tokenizer: Tokenizer, token_bytes: list[bytes], markers: Sequence[str]
) -> list[bytes]:
    controls = tokenizer.control_ids.keys() & markers
    spelled = token_bytes.copy() if controls else token_bytes
    for marker in controls:
        spelled[tokenizer.control_ids[marker]] = marker.encode()
    return spelled
