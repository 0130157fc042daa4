"""Takes one front end's requests to the dispatcher's queues, and its commits to the workers."""

import asyncio
from array import array
from collections.abc import Sequence

from ggufleet.errors import GgufleetError
from ggufleet.rpc.policy import Policy
from ggufleet.v1.worker_pb2 import AttachRequest, InputBatch
from ggufleet_coordinator.processes.protocol import FileKey, NewSequence
from ggufleet_coordinator.processes.relay import Owner, SequenceCopy
from ggufleet_coordinator.requests.admission import Ticket
from ggufleet_coordinator.requests.batch_queue import BatchResults, ReplacedError
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.workers.pools import Pool, Pools


class FrontEndRequests:
    """The part of DispatcherApi that is about requests."""

    def __init__(self, owner: Owner, pools: Pools, dispatch: LocalDispatch) -> None:
        self._owner, self._pools, self._dispatch = owner, pools, dispatch
        self._tickets: dict[int, Ticket] = {}
        """Those that are still being tokenized."""

    async def join(
        self, ticket: int, file: FileKey, caller: str, policy: Policy, arrival: float
    ) -> None:
        call = RequestContext(caller, "", policy=policy)
        self._tickets[ticket] = await self._dispatch.join(self._find(file), call, arrival)

    def submit(self, ticket: int, prompt: "array[int]", choices: list[NewSequence]) -> None:
        copies = [SequenceCopy(self._owner, prompt, each) for each in choices]
        self._tickets.pop(ticket).submit(copies)

    def forget(self, ticket: int) -> None:
        # The task of a `join` that came in the same read runs before this callback does.
        asyncio.get_running_loop().call_soon(self._forget, ticket)

    def place(self, file: FileKey, prompt: "array[int]", sequence: NewSequence) -> None:
        copy = SequenceCopy(self._owner, prompt, sequence)
        try:
            self._pools.file(*file).place(copy)
        except GgufleetError as error:
            copy.fail(error)

    def progress(
        self,
        gains: list[tuple[int, list[int]]],
        commands: bytes,
        states: list[tuple[int, bool, bool]],
    ) -> None:
        copies = self._owner.copies
        for key, tokens in gains:
            if copy := copies.get(key):
                copy.reply += tokens
                copy.length += len(tokens)
        self._relay(AttachRequest.FromString(commands))
        for key, paused, ended in states:
            if copy := copies.get(key):
                copy.paused = paused
                if ended:
                    copy.end()
                elif copy.on_change:
                    copy.on_change()

    def caught_up(self, seat: int) -> None:
        if cursor := self._owner.cursors.get(seat):
            cursor.link.start_caught_up(seat)

    def fault(self, seat: int, problem: str) -> None:
        if cursor := self._owner.cursors.get(seat):
            cursor.link.fault = problem

    async def pool(
        self, file: FileKey, caller: str, policy: Policy, batches: Sequence[InputBatch]
    ) -> BatchResults:
        return await self._dispatch.pool(self._find(file), caller, policy, batches)

    def drop_requests(self) -> None:
        """Free all that a dead front end had."""
        for ticket in list(self._tickets):
            self._forget(ticket)
        for copy in reversed(list(self._owner.copies.values())):
            copy.end()

    def _find(self, file: FileKey) -> Pool:
        """A front end may name a file that has just gone. By this answer it knows the new one."""
        try:
            return self._pools.file(*file)
        except GgufleetError as error:
            raise ReplacedError(str(error)) from None

    def _forget(self, ticket: int) -> None:
        if held := self._tickets.pop(ticket, None):
            held.queue.forget(held)

    def _relay(self, commands: AttachRequest) -> None:
        cursors = self._owner.cursors
        for mask in commands.masks:
            if cursor := cursors.get(mask.id):
                cursor.mask = mask
                cursor.link.owe(mask.id, urgent=True)
        for draft in commands.grammar_drafts:
            if cursor := cursors.get(draft.id):
                cursor.draft = draft
                cursor.link.owe(draft.id, urgent=True)
        for rewind in commands.rewinds:
            if cursor := cursors.get(rewind.id):
                cursor.rewind = rewind
                cursor.link.owe(rewind.id, urgent=True)
        for id, length in zip(commands.commit_ids[:], commands.commit_lengths[:], strict=True):
            if cursor := cursors.get(id):
                cursor.commit = length
                cursor.link.owe(id, urgent=False)
