"""The models that requests can name. This much of the fleet is known to every process."""

import random
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from ggufleet.errors import WRONG_TASK, RequestError
from ggufleet.rpc.status import UnavailableError, UnknownModelError
from ggufleet.v1.inference_pb2 import TASK_EMBED, TASK_GENERATE, TASK_RERANK, Task
from ggufleet.v1.worker_pb2 import POOLING_TYPE_RANK, Hello, PoolingModel
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.sequence import TokenSequence

TASK_NAMES = {TASK_GENERATE: "generate", TASK_EMBED: "embed", TASK_RERANK: "rerank"}


class ModelFile(ABC):
    """One file under one name, as a request sees it. The Pool of its workers is one of these."""

    def __init__(self, hello: Hello, metrics: ModelMetrics) -> None:
        self.name = hello.model
        self.fingerprint = hello.fingerprint
        self.architecture = hello.architecture
        self.pooling = PoolingModel()  # A copy lets go of the vocabulary.
        self.pooling.CopyFrom(hello.pooling)
        self.task = TASK_GENERATE
        if hello.HasField("pooling"):
            self.task = TASK_RERANK if hello.pooling.type == POOLING_TYPE_RANK else TASK_EMBED
        self.context = hello.context_length
        """The shortest context of any worker, so that what fits does not depend on the routing."""
        self.devices: list[str] = []
        """Those of the workers that take new sequences."""
        self.capabilities = frozenset[int]()
        """What any of those workers offers."""
        self.workers = 0
        """This counts those that are leaving too."""
        self.metrics = metrics
        self.serving = False
        """Whether its name's new requests come here. If not, its workers stand by."""
        self.on_replace: dict[Callable[[], None], None] = {}
        """These are called, oldest first, at each change of workers while it is `replaced`."""

    @property
    def replaced(self) -> bool:
        """Whether no worker takes its sequences, and another file answers under its name."""
        return not (self.devices or self.serving)

    def announce_if_replaced(self) -> None:
        if self.replaced:
            for callback in list(self.on_replace):
                callback()

    @abstractmethod
    def place(self, sequence: TokenSequence) -> None:
        """Start `sequence` on a worker with no turn in the queue, or keep it until there is one."""

    @abstractmethod
    def is_finishing(self, sequence: TokenSequence) -> bool:
        """Whether `sequence` is on a worker that is leaving. Ask only of a `replaced` file."""


_File = TypeVar("_File", bound=ModelFile, covariant=True)


class Catalog(Generic[_File]):
    """Finds files by a model's name or an alias. A subclass keeps the two tables up to date."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self._aliases = settings.alias_weights()
        self._serving: dict[str, _File] = {}
        # A file lives for as long as a worker, a waiting sequence or _serving refers to it.
        self._files = weakref.WeakValueDictionary[tuple[str, str], _File]()

    def attached(self) -> list[_File]:
        """The files that take requests and have a worker, by name."""
        return [file for _, file in sorted(self._serving.items()) if file.devices]

    def files(self, name: str | None = None) -> list[_File]:
        """Every file, or those that a model's name or an alias may lead to, in order."""
        names = {name, *self._aliases.get(name or "", ())}
        return [
            file for (each, _), file in sorted(self._files.items()) if not name or each in names
        ]

    def file(self, name: str, fingerprint: str) -> _File:
        if file := self._files.get((name, fingerprint)):
            return file
        raise UnavailableError(f"the workers of that file of {name} have left; try again")

    def aliases(self) -> dict[str, list[_File]]:
        """The aliases that have a worker, each with its models' files, the heaviest first."""
        files = {alias: list(self._weights(alias)) for alias in self._aliases}
        return {alias: each for alias, each in files.items() if each and each[0].devices}

    def find(
        self, name: str, request_id: str | None = None, task: Task.ValueType | None = None
    ) -> _File:
        """The file for a request's model. An empty name will do while only one has its `task`.

        With a `request_id`, the name may be an alias. The id picks among its models, so every
        attempt at a request gets the same one from any coordinator.
        """
        file = self._find(name, request_id, task or TASK_GENERATE)
        if task and file.task != task:
            able = ", ".join(each.name for each in self.attached() if each.task == task)
            problem = f"is {file.name!r}, which can only {TASK_NAMES[file.task]}"
            if not name:
                problem = f"is empty, and {file.name!r} can only {TASK_NAMES[file.task]}"
            cure = f"use {able}" if able else "serve a model that can"
            raise RequestError.about(
                "model", f"{problem}; to {TASK_NAMES[task]}, {cure}", code=WRONG_TASK
            )
        return file

    def _find(self, name: str, request_id: str | None, preferred: Task.ValueType) -> _File:
        if request_id is not None and name in self._aliases:
            if weights := self._weights(name):
                return random.Random(request_id).choices(list(weights), list(weights.values()))[0]
            raise UnavailableError(f"no worker serves a model of the alias {name}; try again later")
        if file := self._serving.get(name):
            return file
        known = [file for _, file in sorted(self._serving.items())]
        if not name:
            known = [file for file in known if file.task == preferred] or known
        files = [file for file in known if file.devices] or known
        if not files:
            raise UnavailableError("no worker is attached yet; try again later")
        names = ", ".join(file.name for file in files)
        if name:
            raise UnknownModelError.about("model", f"is {name[:100]!r}; the fleet serves {names}")
        if len(files) > 1 and files[0].task == preferred:
            raise RequestError.about("model", f"is empty; it must be one of {names}")
        return files[0]

    def _weights(self, alias: str) -> dict[_File, float]:
        """An alias's files, heaviest first. Those with no worker count only if all have none."""
        shares = sorted(self._aliases[alias].items(), key=lambda share: (-share[1], share[0]))
        known = {self._serving[name]: w for name, w in shares if w and name in self._serving}
        return {file: weight for file, weight in known.items() if file.devices} or known
