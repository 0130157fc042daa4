"""The markers that set a reply's reasoning apart from its answer, and those around the answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass

THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""The usual pairs. A model has one if its template or its vocabulary does."""


@dataclass(frozen=True)
class Framing:
    """Most models have at most a pair of think tags. Some write a reply as a series of messages."""

    reasoning: tuple[str, str] | None = None
    """What opens reasoning, and what closes it."""
    message_start: str = ""
    """What each message begins with. For the first one it is usually in the prompt."""
    answer_openings: tuple[str, ...] = ()
    """What may stand before an answer's text. A grammar writes the first of these."""
    answer_closing: str = ""
    ending: str = ""
    """What the model writes last, before it ends its turn."""

    @property
    def frames(self) -> tuple[str, ...]:
        """The markers that are dropped from the answer."""
        markers = (self.message_start, *self.answer_openings, self.answer_closing, self.ending)
        return tuple(filter(None, markers))

    def literals(self) -> list[str]:
        return [*(self.reasoning or ()), *self.frames]


_COHERE_THINKING = ("<|START_THINKING|>", "<|END_THINKING|>")

KNOWN_FRAMINGS = (
    # Gemma 4
    Framing(("<|channel>thought", "<channel|>")),
    # Harmony (gpt-oss). Commentary without a recipient is what the model says before a call.
    Framing(
        ("<|channel|>analysis<|message|>", "<|end|>"),
        message_start="<|start|>assistant",
        answer_openings=(
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
        answer_closing="<|end|>",
    ),
    # Muse
    Framing(
        (" to=self<|message|>", "<|eom|>"),
        message_start="<|start|>assistant",
        answer_openings=(" to=user<|message|>", " to=commentary<|message|>"),
        answer_closing="<|eom|>",
    ),
    # Solar Open
    Framing(
        ("<|think|>", "<|end|>"),
        message_start="<|begin|>assistant",
        answer_openings=("<|content|>",),
        answer_closing="<|end|>",
    ),
    # Inkling
    Framing(
        ("<|content_thinking|>", "<|end_message|>"),
        message_start="<|message_model|>",
        answer_openings=("<|content_text|>",),
        answer_closing="<|end_message|>",
    ),
    # Kimi K3
    Framing(
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer_openings=("<|open|>response<|sep|>",),
        answer_closing="<|close|>response<|sep|>",
        ending="<|close|>message<|sep|>",
    ),
    # Cohere
    Framing(_COHERE_THINKING, answer_openings=("<|START_TEXT|>",), answer_closing="<|END_TEXT|>"),
    Framing(
        _COHERE_THINKING,
        answer_openings=("<|START_RESPONSE|>",),
        answer_closing="<|END_RESPONSE|>",
    ),
    # Apertus
    Framing(("<|inner_prefix|>", "<|inner_suffix|>")),
    # Apriel
    Framing(
        ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"), ending="[END FINAL RESPONSE]"
    ),
)


def find_framing(source: str, sample: str, thought: str, tokens: Collection[str]) -> Framing:
    """The framing of a model.

    `source` is its template, and `sample` what that renders for a turn whose reasoning is
    `thought`. `tokens` holds those of THINK_TAGS that are in its vocabulary.
    """
    for framing in KNOWN_FRAMINGS:
        markers = (*(framing.reasoning or ()), *framing.answer_openings[:1])
        if all(marker in source or marker in sample for marker in markers):
            return framing
    written = [tags for tags in THINK_TAGS if any(tag in source for tag in tags)]
    rendered = re.findall(rf"<([^<>\s]+)>\s*{re.escape(thought)}\s*</\1>", sample)
    learned = [(f"<{name}>", f"</{name}>") for name in rendered]
    in_vocabulary = [tags for tags in THINK_TAGS if tags[1] in tokens]
    return Framing(next(iter(learned + written + in_vocabulary), None))
