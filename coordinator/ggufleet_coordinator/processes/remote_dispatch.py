"""The dispatcher's files and queues, as a front end's requests see them."""

import itertools
from collections.abc import Sequence

from ggufleet.rpc.policy import Policy
from ggufleet.v1.worker_pb2 import Hello, InputBatch
from ggufleet_coordinator.metrics import Metrics, ModelMetrics
from ggufleet_coordinator.processes.protocol import DispatcherApi, FileKey, FileState
from ggufleet_coordinator.processes.remote_sequences import RemoteSequences, packed
from ggufleet_coordinator.requests.admission import Ticket
from ggufleet_coordinator.requests.batch_queue import BatchResults
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.requests.model_text import ModelTexts
from ggufleet_coordinator.requests.usage import Usage
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.catalog import Catalog, ModelFile
from ggufleet_coordinator.workers.sequence import TokenSequence


class RemoteDispatch:
    """A Dispatch, and the TicketQueue of its tickets."""

    def __init__(self, dispatcher: DispatcherApi, sequences: RemoteSequences) -> None:
        self._dispatcher = dispatcher
        self.sequences = sequences
        self._numbers = itertools.count()

    async def join(self, file: ModelFile, call: RequestContext, arrival: float) -> Ticket:
        ticket = Ticket(self, file, call, next(self._numbers), Usage(file.name, arrival))
        try:
            await self._dispatcher.join(
                ticket.number, _key(file), call.sharer, call.policy, arrival
            )
        except BaseException:
            self.forget(ticket)  # A call that is cancelled may have got its place.
            raise
        return ticket

    async def pool(
        self, file: ModelFile, caller: str, policy: Policy, batches: Sequence[InputBatch]
    ) -> BatchResults:
        return await self._dispatcher.pool(_key(file), caller, policy, batches)

    def place(self, file: ModelFile, sequence: TokenSequence) -> None:
        new = self.sequences.add(sequence, file.metrics, None)
        self._dispatcher.place(_key(file), packed(sequence.prompt), new)

    def enqueue(self, ticket: Ticket) -> None:
        metrics, usage = ticket.pool.metrics, ticket.usage
        choices = [self.sequences.add(each, metrics, usage) for each in ticket.choices]
        self._dispatcher.submit(ticket.number, packed(ticket.choices[0].prompt), choices)

    def advance(self, ticket: Ticket, choice: TokenSequence) -> None:
        """The dispatcher's own ticket learns of this from its copy of the choice."""

    def forget(self, ticket: Ticket) -> None:
        self._dispatcher.forget(ticket.number)


class RemoteFile(ModelFile):
    def __init__(self, hello: Hello, metrics: ModelMetrics, dispatch: RemoteDispatch) -> None:
        super().__init__(hello, metrics)
        self._dispatch = dispatch

    def place(self, sequence: TokenSequence) -> None:
        self._dispatch.place(self, sequence)

    def is_finishing(self, sequence: TokenSequence) -> bool:
        """A file that is replaced has only workers that are leaving."""
        return self._dispatch.sequences.is_seated(sequence)


class RemoteCatalog(Catalog[RemoteFile]):
    """Has those of the dispatcher's files whose text side it has loaded."""

    def __init__(
        self, settings: CoordinatorSettings, metrics: Metrics, dispatch: RemoteDispatch
    ) -> None:
        super().__init__(settings)
        self.texts = ModelTexts()
        self._metrics, self._dispatch = metrics, dispatch
        self._states: dict[FileKey, FileState] = {}
        self._kept: list[RemoteFile] = []
        """The files that the dispatcher has. Any other lives only while a request refers to it."""

    async def load(self, hello: Hello) -> None:
        key = hello.model, hello.fingerprint
        metrics = ModelMetrics(self._metrics, hello.model)
        file = self._files.get(key) or RemoteFile(hello, metrics, self._dispatch)
        await self.texts.load(file, hello)
        self._files.setdefault(key, file)
        self.update(self._states)

    def update(self, states: dict[FileKey, FileState]) -> None:
        self._states, files = states, self.files()
        for file in files:
            gone = FileState(file.context, [], frozenset(), 0, False)
            state = states.get(_key(file), gone)
            file.context, file.devices, file.capabilities, file.workers, file.serving = state
        self._kept = [file for file in files if _key(file) in states]
        self._serving = {file.name: file for file in files if file.serving}
        for file in files:
            file.announce_if_replaced()


def _key(file: ModelFile) -> FileKey:
    return file.name, file.fingerprint
