"""The names of roles, and other orders of a chat for a template that does not take it as it is."""

from collections.abc import Iterator, Mapping
from typing import Any

Message = dict[str, Any]
"""A message as transformers gives it to a template."""

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("ai", "bot", "chatbot", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}
_NEXT_SPEAKER = {"user": "assistant", "assistant": "user"}
_SILENCE = " "
"""The text of a turn in which nothing was said. Ministral's template refuses an empty one."""


def usual_role(role: str) -> str:
    """Maps a role's other names. One with no usual meaning is kept: many templates print any."""
    return _ROLES.get(role.strip().lower(), role)


def instructs(message: Mapping[str, Any]) -> bool:
    return usual_role(message["role"]) == "system"


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the chat as it is, and then with more and more of its roles changed."""
    yield messages
    for keep_first in (True, False):
        yield (folded := _fold_system(messages, keep_first=keep_first))
        yield _alternating(folded)


def _fold_system(messages: list[Message], *, keep_first: bool) -> list[Message]:
    """Joins the leading system messages into one, and has the user say any later ones.

    A later one stays in its place, so that the prompt before it is still in the prefix cache.
    """
    folded: list[Message] = []
    opening, after_system = keep_first, False
    for message in messages:
        system = instructs(message)
        opening = opening and system
        role = "system" if opening else "user" if system else message["role"]
        if (system or after_system) and folded and folded[-1]["role"] == role:
            folded[-1] = _joined(folded[-1], message)
        else:
            folded.append(message | {"role": role})
        after_system = system
    return folded


def _alternating(messages: list[Message]) -> list[Message]:
    """Has the user and the assistant speak in turn, as Mistral's and Gemma's templates insist.

    Neighbours of one role are joined, and a missing turn is filled with silence. Those templates
    do not count calls or their results as turns.
    """
    chat: list[Message] = []
    due = "user"
    for message in messages:
        role = usual_role(message["role"])
        if role not in _NEXT_SPEAKER or message.get("tool_calls"):
            chat.append(message)
        elif chat and usual_role(chat[-1]["role"]) == role and not chat[-1].get("tool_calls"):
            chat[-1] = _joined(chat[-1], message)
        else:
            if role != due:
                chat.append(said(due, _SILENCE))
            empty = not message.get("content") and message is not messages[-1]
            chat.append(message | {"content": _SILENCE} if empty else message)
            due = _NEXT_SPEAKER[role]
    return chat


def _joined(first: Message, second: Message) -> Message:
    texts = filter(None, (first.get("content"), second.get("content")))
    return first | {"content": "\n\n".join(texts)}


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
