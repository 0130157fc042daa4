"""One turn: the chat that it stands for, and what is stored of it."""

import hashlib
import secrets
from collections.abc import Sequence

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.session_pb2 import ContinueSessionRequest, StreamContinueSessionRequest
from ggufleet.v1.stored_session_pb2 import StoredTurn
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.sessions.records import Record, is_from_user
from ggufleet_coordinator.text.branching import shared_length

MAX_REQUEST_ID_CHARACTERS = 128

TurnRequest = ContinueSessionRequest | StreamContinueSessionRequest


class Turn:
    def __init__(self, request: TurnRequest, record: Record) -> None:
        self._request_id, self._chat, self._record = request.request_id, request.chat, record
        self._origin = request.origin if isinstance(request, StreamContinueSessionRequest) else b""
        if (length := len(self._request_id)) > MAX_REQUEST_ID_CHARACTERS:
            raise RequestError.about(
                "request_id", f"has {length} characters; the limit is {MAX_REQUEST_ID_CHARACTERS}"
            )
        if self._chat.model not in ("", record.head.model, record.head.alias):
            raise RequestError.about(
                "model",
                f"is {self._chat.model[:100]!r}; it must be empty or the session's, "
                f"{record.head.model}",
            )
        if self._chat.messages:
            validation.check_messages(self._chat.messages)
        self._digest = hashlib.sha256(self._chat.SerializeToString(deterministic=True)).digest()
        name = f"{record.id} {self._request_id or secrets.token_hex()}".encode()
        self.identity = hashlib.sha256(self._digest + name).hexdigest()
        """Every attempt at this turn holds the lease under this name, so a retry need not wait."""

    def stored_replies(self) -> Sequence[api.Reply]:
        """Returns the replies of an earlier attempt at this turn, if it was stored."""
        for turn in self._record.turns if self._request_id else ():
            if turn.request_id == self._request_id:
                if turn.digest != self._digest:
                    raise RequestError.about(
                        "request_id",
                        f"is {self._request_id!r}, which a different turn of this "
                        "session has; send the same turn again, or give this one an id of its own",
                    )
                return turn.replies
        return ()

    def cuts(self) -> list[int]:
        """The numbers of oldest turns that the prompt may leave out, from the fewest.

        What is left begins with a user's message, so that no tool's result loses its call.
        """
        fewest = self._record.dropped_turns
        turns = [*(turn.messages for turn in self._record.turns), self._chat.messages]
        later = enumerate(turns[fewest + 1 :], fewest + 1)
        return [fewest, *(index for index, each in later if each and is_from_user(each[0]))]

    def chat(self, dropped_turns: int) -> api.ChatRequest:
        """The request for the conversation without its `dropped_turns` oldest turns."""
        chat = api.ChatRequest(messages=self._record.messages(dropped_turns))
        chat.MergeFrom(self._chat)
        chat.model = self._record.head.model
        if not chat.options.HasField("seed"):
            # A retry then samples as the first attempt did, which may have stored nothing.
            chat.options.seed = int(self.identity[:13], 16)  # 52 bits are safe in JSON
        return chat

    def keep_to_file(self, chat: api.ChatRequest) -> api.ChatRequest | api.StreamChatRequest:
        """A retry of which the caller has a part becomes a resume from before the first token."""
        if not self._origin:
            return chat
        resumed = api.StreamChatRequest.FromString(chat.SerializeToString())
        resumed.resume.origin = self._origin
        count = min(chat.options.n or 1, validation.MAX_CHOICES)  # A larger n is refused later.
        resumed.resume.choices.extend([api.Received()] * count)
        return resumed

    def to_store(
        self, earlier: Sequence[int], prompt: Sequence[int], replies: Sequence[api.Reply]
    ) -> StoredTurn:
        """`earlier` is the previous turn's prompt and reply."""
        reply = replies[0]
        kept = shared_length(list(earlier), list(prompt))
        turn = StoredTurn(
            messages=[*self._chat.messages, answer_of(reply)],
            kept_tokens=kept,
            new_tokens=[*prompt[kept:], *reply.token_ids],
        )
        if self._request_id:
            turn.request_id, turn.digest = self._request_id, self._digest
            turn.replies.extend(replies)
        return turn


def answer_of(reply: api.Reply) -> api.Message:
    """Returns a whole reply as the assistant's message in the conversation."""
    return api.Message(
        role="assistant", content=reply.text, reasoning=reply.reasoning, tool_calls=reply.tool_calls
    )
