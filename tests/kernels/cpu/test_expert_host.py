"""The CPU's side of --cpu-experts, with the test in the place of the GPU."""

import time
from contextlib import closing, contextmanager
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.expert_host import ExpertHost
from ggufleet_kernels.mailbox import Mailbox
from ggufleet_kernels.reference.experts import mix
from tests.kernels.cuda.blocks import MIXTURE_SHAPES, MixtureModel

ROWS = 40
EXPERTS = replace(MixtureModel(MIXTURE_SHAPES["odd"]).experts, shared=None)
MIXTURES = EXPERTS, replace(EXPERTS, scales=np.linspace(0.5, 2, EXPERTS.count, dtype="f4"))
INPUTS = np.random.default_rng(0).standard_normal((ROWS, EXPERTS.gate.columns), np.float32)


def times(matrix, vectors):
    return vectors @ gguf.dequantize(matrix.read(slice(None)), matrix.type).T


LOGITS = times(EXPERTS.router, INPUTS)


@contextmanager
def serving(threads, memory_fraction=0.9):
    mailbox = Mailbox(MIXTURES, ROWS)
    memory = np.full(mailbox.dtype.itemsize, 0xFF, np.uint8)
    with closing(ExpertHost(threads)) as host:
        service = host.serve(mailbox, memory, memory_fraction)
        service.upload()
        yield service, memory.view(mailbox.dtype)[0]


def ask(box, rows):
    inputs, results = (box[name].reshape(ROWS, -1)[: len(rows)] for name in ("inputs", "results"))
    inputs[:] = INPUTS[rows]
    box["logits"].reshape(ROWS, -1)[: len(rows), : EXPERTS.count] = LOGITS[rows]
    box["asked"][0] += 1
    while box["answered"][0] != box["asked"][0]:
        time.sleep(0.0005)
    return results.copy()


def test_steps_in_flight_get_the_reference_results_in_the_same_bits():
    steps = [range(ROWS), [7], range(3, 36)]
    found = []
    for threads in 1, 3:
        with serving(threads) as (service, box):
            for rows in steps:
                service.start(len(rows))
            for rows in steps:
                found.append((rows, [ask(box, rows) for _ in MIXTURES]))
                service.finish(lambda: None)
            assert service.progress() == len(steps) * len(MIXTURES)
    whole = np.array(found[0][1])
    for experts, results in zip(MIXTURES, whole, strict=True):
        expected = mix(INPUTS, INPUTS, experts, times)
        assert np.linalg.norm(results - expected) < 3e-4 * np.linalg.norm(expected)
    for rows, results in found:
        np.testing.assert_array_equal(results, whole[:, rows])


def test_a_gpu_that_fails_in_a_step_leaves_no_thread_waiting():
    def check_gpu():
        raise DeviceError("the GPU fell off the bus")

    with serving(2) as (service, box):
        service.start(1)
        service.start(1)
        ask(box, [0])
        with pytest.raises(DeviceError, match="fell off"):
            service.finish(check_gpu)
    assert box["answered"][0] == 2 * len(MIXTURES)


def test_experts_that_the_host_cannot_hold_are_refused():
    with pytest.raises(DeviceError, match="of the host's memory"), serving(1, 1e-12):
        pass
