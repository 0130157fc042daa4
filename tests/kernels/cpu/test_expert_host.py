"""The CPU's side of --cpu-experts, with the test in the place of the GPU."""

import os
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggufleet.errors import DeviceError
from ggufleet.hub import resolve_model
from ggufleet_kernels.cpu.expert_host import ExpertHost
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.mailbox import Mailbox
from ggufleet_kernels.reference.experts import mix
from tests.coordinator.processes import eventually
from tests.driver import read
from tests.kernels.cuda.blocks import MIXTURE_SHAPES, MixtureModel
from tests.kernels.cuda.oracle import exact_logits
from tests.kernels.cuda.test_accuracy import TEXT, check_divergence, tokenizer_of

ROWS = 40
EXPERTS = replace(MixtureModel(MIXTURE_SHAPES["odd"]).experts, shared=None)
MIXTURES = EXPERTS, replace(EXPERTS, scales=np.linspace(0.5, 2, EXPERTS.count, dtype="f4"))
MAILBOX = Mailbox(MIXTURES, ROWS)
INPUTS = np.random.default_rng(0).standard_normal((ROWS, EXPERTS.gate.columns), np.float32)


def times(matrix, vectors):
    return vectors @ gguf.dequantize(matrix.read(slice(None)), matrix.type).T


LOGITS = times(EXPERTS.router, INPUTS)


@contextmanager
def serving(threads, memory_fraction=0.9, mailbox=MAILBOX):
    memory = np.full(mailbox.dtype.itemsize, 0xFF, np.uint8)
    with closing(ExpertHost(threads)) as host:
        service = host.serve(mailbox, memory, memory_fraction)
        service.upload()
        yield service, memory.view(mailbox.dtype)[0]


def ask(box, rows):
    inputs, results = (box[name].reshape(ROWS, -1)[: len(rows)] for name in ("inputs", "results"))
    inputs[:] = INPUTS[rows]
    box["logits"].reshape(ROWS, -1)[: len(rows), : EXPERTS.count] = LOGITS[rows]
    await_answer(box)
    return results.copy()


def await_answer(box):
    box["asked"][0] += 1
    while box["answered"][0] != box["asked"][0]:
        time.sleep(0.0005)


def test_progress_moves_with_a_layers_tasks_and_not_while_the_gpu_is_silent():
    with serving(1) as (service, box):
        service.start(ROWS)
        eventually(lambda: service.progress() > 1)  # The thread came, and took the first wait.
        waiting = service.progress()
        time.sleep(0.02)
        assert service.progress() == waiting
        ask(box, range(ROWS))
        assert service.progress() > waiting + EXPERTS.count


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
            assert box["answered"][0] == len(steps) * len(MIXTURES)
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


@pytest.mark.skipif(not os.environ.get("GGUFLEET_SLOW_TESTS"), reason="set GGUFLEET_SLOW_TESTS=1")
@pytest.mark.timeout(900)
def test_a_real_quantized_mixture_stays_close_to_float32(monkeypatch):
    """The reference stands in for the GPU, and posts its inputs in fp16 as that does."""
    path = resolve_model("hf:ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0")
    model, inventory = read(path, 1024), Inventory()
    tokens = tokenizer_of(path).encode(TEXT, add_bos=True, parse_control=False)[:256]
    exact = exact_logits(model, tokens)
    model.forward(inventory)
    with serving(2, mailbox=Mailbox(inventory.mixtures, len(tokens))) as (service, box):

        def on_cpu(inputs, router_inputs, experts, matmul):
            box["inputs"] = inputs.astype(np.float16).ravel()
            box["logits"] = matmul(experts.router, router_inputs).ravel()
            await_answer(box)
            return box["results"].reshape(inputs.shape).copy()

        monkeypatch.setattr("ggufleet_kernels.reference.ops.mix", on_cpu)
        service.start(len(tokens))
        check_divergence(path.name, exact, exact_logits(model, tokens))
