"""Checks finished replies for the keywords of a schema that their grammar could not enforce."""

from ggufleet_coordinator.grammar import helper
from ggufleet_coordinator.grammar.fair_thread import FairThread
from ggufleet_coordinator.grammar.schema import Schema, SchemaViolationError


class Checker:
    """It has a thread and a process of its own, so that no reply waits for a slow compilation."""

    def __init__(self) -> None:
        self._helper = helper.Helper("ggufleet_coordinator.grammar.validator")
        self._thread = FairThread("validate")

    async def check(self, schema: Schema, text: str, caller: str) -> None:
        """Raises SchemaViolationError unless `text` is known to fit the schema."""
        if problem := await self.problem(schema, text, caller):
            reason = f"was not met: {problem}; ask again, or state that rule in the prompt"
            raise SchemaViolationError.about(schema.field, reason)

    async def problem(self, schema: Schema, text: str | None, caller: str) -> str:
        """Says what is wrong with `text`, or without one, why no text could be checked."""
        if not schema.needs_check:
            return ""
        return await self._thread.run(caller, lambda: self._ask(schema, text))

    def _ask(self, schema: Schema, text: str | None) -> str:
        try:
            return str(self._helper.ask(schema.whole, schema.unenforced, text))
        except (helper.TooSlowError, helper.TooLargeError):
            keywords = ", ".join(sorted(schema.unenforced)) or "it"
            return f"checking {keywords} takes too much time or memory"
