"""Takes up a reply where its caller's last coordinator left it.

A piece holds all the text that its tokens have set free. So the tokens that a caller received
rebuild the very state that the lost coordinator had when it sent them, held-back text included.
"""

import hashlib
from collections.abc import Sequence

from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnavailableError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.grammar.constraint import Constraint
from ggufleet_coordinator.requests import validation as limits
from ggufleet_coordinator.requests.prepared import Plan
from ggufleet_coordinator.tool_calls.reply_parser import TurnParser


class Draft:
    """A choice before its next token. With many `tokens`, make it on a thread."""

    def __init__(self, plan: Plan, choice: int, tokens: Sequence[int] = ()) -> None:
        self.choice = choice
        self.tokens = list(tokens)
        self.text = plan.reader(choice)
        self.turn = self.text if isinstance(self.text, TurnParser) else None
        self.constraint = Constraint(plan.grammar, self.turn) if plan.grammar else None
        end_ids = frozenset() if plan.options.ignore_eos else plan.tokenizer.end_of_turn_ids
        self.end_ids = end_ids - self.text.stop_ids | frozenset(plan.options.stop_ids)
        if tokens:
            self._replay(plan, f"resume.choices[{choice}].token_ids")

    def _replay(self, plan: Plan, field: str) -> None:
        limits.check_token_ids(field, self.tokens, plan.tokenizer.size)
        too_long = len(plan.prompt) + len(self.tokens) > plan.length_limit()[0]
        if too_long or any(map(self._ends, self.tokens)):
            raise RequestError(f"{field} reaches the reply's end; it must be of an unfinished one")
        if self.turn:
            self.turn.take_reasoning()

    def _ends(self, token: int) -> bool:
        if self.constraint:
            self.constraint.skip_mask()
        self.text.push(token)
        if token in self.end_ids or self.text.stop is not None:
            return True
        return self.constraint is not None and self.constraint.consume(token)


def origin_of(fingerprint: str, prompt: Sequence[int]) -> bytes:
    """Stands for a model's file and a prompt's tokens, which a template may render otherwise."""
    tokens = api.TokenIds(ids=prompt).SerializeToString()
    return hashlib.sha256(b"%b %b" % (fingerprint.encode(), tokens)).digest()[:16]


def resumed_drafts(plan: Plan, resume: api.Resume) -> list[Draft]:
    """Those of the choices that are unfinished."""
    if not plan.options.HasField("seed"):
        raise RequestError("seed is not set; with resume it must be the Opening's")
    if (count := len(resume.choices)) != (wanted := plan.options.n or 1):
        raise RequestError(f"resume.choices has {count} entries; it must have n, {wanted}")
    if resume.origin != plan.origin:  # Another coordinator may have the right workers.
        raise UnavailableError(
            "the stream began on a different file of this model, or with a different prompt, and "
            "cannot go on here; send the request anew"
        )
    return [
        Draft(plan, choice, received.token_ids)
        for choice, received in enumerate(resume.choices)
        if not received.finished
    ]
