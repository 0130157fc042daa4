"""Runs routed experts on the CPU for GPUs that run the rest of each layer. See ../mailbox.py."""

import os
import select
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.background import Background
from ggufleet_kernels.cpu.builder import Builder, Rows
from ggufleet_kernels.cpu.cores import Cores
from ggufleet_kernels.cpu.mixture import Mixture
from ggufleet_kernels.cpu.native.mailbox import announce, answer, await_request
from ggufleet_kernels.cpu.native.rows import Form
from ggufleet_kernels.cpu.packing import pack_all, packed_bytes
from ggufleet_kernels.cpu.program import Call, Job, Program, from_libc
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.host_memory import available_memory
from ggufleet_kernels.mailbox import Mailbox
from ggufleet_kernels.weights import Experts

_LOOK_MILLISECONDS = 100  # between looks at a GPU whose step is not done


def expert_bytes(mixtures: Iterable[Experts]) -> int:
    """What the routed experts take in the host's memory."""
    return sum(packed_bytes(matrix) for experts in mixtures for matrix in experts.routed)


class ExpertHost:
    """The threads and memory that all the GPUs of a worker share. Steps run in turn."""

    def __init__(self, threads: int | None = None) -> None:
        self.cores = cores = Cores.choose(threads)
        self.threads = Background(cores.threads, cores.instructions)
        # One byte would send many more tokens to other experts than float32 does.
        self.storage = Storage(Form.TWO_BYTES)
        self._services: list[ExpertService] = []

    def serve(
        self, mailbox: Mailbox, memory: NDArray[np.uint8], memory_fraction: float
    ) -> "ExpertService":
        """Compiles the mixtures of one GPU, whose mailbox lies in `memory`."""
        needed = self.storage.sizes["weights"] + expert_bytes(mailbox.mixtures)
        if needed > (allowed := int(available_memory() * memory_fraction)):
            raise DeviceError(
                f"the experts need {needed >> 20} MiB of the host's memory, but "
                f"{allowed >> 20} MiB may be used; choose a smaller file, raise --memory-fraction "
                "or free some memory"
            )
        self._services.append(ExpertService(self, mailbox, memory))
        return self._services[-1]

    def memory(self) -> dict[str, int]:
        return {purpose: self.storage.sizes[purpose] for purpose in ("weights", "workspace")}

    def close(self) -> None:
        """Lets every side that still waits run on, with results that mean nothing."""
        for service in self._services:
            service.abandon()
        self.threads.close()
        for service in self._services:
            service.close()
        self._services, self.storage = [], Storage()


class ExpertService:
    """Answers one GPU's mailbox."""

    def __init__(self, host: ExpertHost, mailbox: Mailbox, memory: NDArray[np.uint8]) -> None:
        memory[:] = 0
        self._host, self._box = host, memory.view(mailbox.dtype)
        matrices = [matrix for experts in mailbox.mixtures for matrix in experts.routed]
        host.storage.reserve_weights(matrices)
        self._weights = {matrix: host.storage.weights[matrix] for matrix in matrices}

        self._finished, self._announcing = os.pipe()  # a byte for each step
        self._poll = select.poll()
        self._poll.register(self._finished, select.POLLIN)

        box, builder = self._box, Builder(host.storage, mailbox.rows)
        signals = {name: box[name] for name in ("asked", "answered", "abandoned")}
        for experts in mailbox.mixtures:
            call = Call(await_request, **signals, give_way=from_libc("sched_yield"))
            builder.phase(Job(call, tile=mailbox.rows))
            mixture = Mixture(builder, experts)
            mixture.record_routed(Rows.plain(box["inputs"]), box["logits"], box["results"])
            builder.phase(Job(Call(answer, answered=box["answered"]), tile=mailbox.rows))
        call = Call(announce, pipe=self._announcing, write=from_libc("write"))
        builder.phase(Job(call, tile=mailbox.rows))
        self._program = Program(builder.phases, host.cores.instructions)

    def upload(self) -> None:
        pack_all(self._weights, self._host.cores.threads)

    def start(self, rows: int) -> None:
        """Has the threads answer each layer of a step, after the steps that were started before."""
        self._host.threads.start(self._program, rows)

    def finish(self, check_gpu: Callable[[], object]) -> None:
        """Sleeps until the oldest step is answered. `check_gpu` raises if it will ask no more."""
        while not self._poll.poll(_LOOK_MILLISECONDS):
            check_gpu()
        os.read(self._finished, 1)

    def progress(self) -> int:
        """Moves within a layer too, as a prompt's can outlast the watchdog's patience."""
        return int(self._box["answered"][0, 0]) + self._host.threads.progress()

    def abandon(self) -> None:
        self._box["abandoned"] = 1

    def close(self) -> None:
        os.close(self._finished)
        os.close(self._announcing)
