"""Renders sample turns through a chat template, to find out how its model writes them."""

from collections.abc import Mapping
from typing import Any

from ggufleet_coordinator.text.roles import Message, said
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.tool_calls.ids import IdStyle, short_id

# No template has these words of its own, and none of them is a part of another.
NAMES = ("sample_first", "sample_second")
UNCALLED = "sample_uncalled"
KEYS = ("keyalpha", "keybeta")
TEXT, NUMBER = "SAMPLETEXT", 731
QUESTION, THOUGHT, ANSWER = "SAMPLEQUESTION", "SAMPLETHOUGHT", "SAMPLEANSWER"

_PROPERTIES = {
    KEYS[0]: {"type": "string", "description": "A text."},
    KEYS[1]: {"type": "integer", "description": "A number."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}


def _tool(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": "Acts.", "parameters": schema}
    return {"type": "function", "function": function}


_TOOLS = [_tool(name, _SCHEMA) for name in (*NAMES, UNCALLED)]


class Samples:
    """Each sample is what the template writes after a user's question, or "" if it refuses."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.id_style = next(filter(self._shows_call, IdStyle), IdStyle.ANY)
        self.ids = [self.id_style.id_for(short_id(name), name, i) for i, name in enumerate(NAMES)]

    def shows_tools(self) -> bool:
        return UNCALLED in self._template.layout([said("user", QUESTION)], _TOOLS)

    def takes_schema(self, schema: Mapping[str, Any]) -> bool:
        return bool(self._template.layout([said("user", QUESTION)], [_tool(UNCALLED, schema)]))

    def prompt(self) -> str:
        return self._template.layout([said("user", QUESTION)], _TOOLS).rpartition(QUESTION)[2]

    def answer(self) -> str:
        return self._turn(said("assistant", ANSWER))

    def reasoning(self) -> str:
        return self._turn(said("assistant", ANSWER) | {"reasoning_content": THOUGHT})

    def calls(self, *arguments: Mapping[str, Any]) -> str:
        """A turn with one call for each of `arguments`, of the tools in NAMES."""
        return self._calls(list(zip(self.ids, NAMES, arguments, strict=False)))

    def _shows_call(self, style: IdStyle) -> bool:
        id_ = style.id_for("call_from_another_server", NAMES[0], 0)
        return NAMES[0] in self._calls([(id_, NAMES[0], {KEYS[0]: TEXT})])

    def _calls(self, calls: list[tuple[str, str, Mapping[str, Any]]]) -> str:
        made = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in calls
        ]
        return self._turn(said("assistant", "") | {"tool_calls": made})

    def _turn(self, message: Message) -> str:
        chat = [said("user", QUESTION), message]
        text = self._template.layout(chat, _TOOLS, add_generation_prompt=False)
        return text.rpartition(QUESTION)[2]
