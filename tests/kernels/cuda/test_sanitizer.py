"""Every kernel, at every tile width, under NVIDIA's compute-sanitizer."""

import dataclasses
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from ggufleet.modelfile import read_model
from ggufleet.sampling import ADJUSTMENT, make_sampling
from ggufleet_kernels.devices import open_backend, open_pooling_backend
from ggufleet_worker.model import load_mtp
from tests.driver import drive, make_step, read
from tests.families import write_variant
from tests.kernels import pooling
from tests.kernels.cuda.blocks import (
    DELTA_SHAPES,
    MIXTURE_SHAPES,
    DeltaModel,
    DeltaShape,
    MixtureModel,
)
from tests.kernels.cuda.layers import SHAPES, Layer, Shape
from tests.kernels.test_drafting import LIMITS, speculate

LAYERS = {
    "plain": Shape(1024, 1536, 8, 2, 128, SHAPES["8b-Q4_K_M"].types, tokens=16500),
    "awkward": Shape(160, 224, 3, 1, 96, SHAPES["odd"].types, 301, True, 100, "q8_0"),
}
BLOCKS = {
    "DeltaNet": lambda: DeltaModel(DeltaShape(256, 1, 3, 128, DELTA_SHAPES["odd"].types)),
    "experts": lambda: MixtureModel(MIXTURE_SHAPES["odd"]),
    "parallel experts": lambda: MixtureModel(MIXTURE_SHAPES["gemma"]),
}
POOLING = "narrow-cls", "bert-rank", "qwen3"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [*LAYERS, *BLOCKS, "MTP", *POOLING])
@pytest.mark.parametrize("cuda", ["auto", "portable"], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(cuda, tool, name):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    command += ["--report-api-errors", "no"]  # the bindings probe for calls newer than the driver
    command += [sys.executable, "-m", "tests.kernels.cuda.test_sanitizer", cuda, name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "0 errors" in done.stdout


def exercise(device, layer):
    kv_type = getattr(layer.shape, "kv_type", "f16")
    limits = {"batch_tokens": 384, "sequences": 32, "kv_type": kv_type}
    with drive(open_backend(device), layer, kv_tokens=2048, **limits) as driver:
        (table,), start = driver.page_tables([600]), 0
        for count in 5, 13, 30, 60, 100, 300, 1:
            driver.run(make_step([(np.arange(count), start, table)], [count - 1]))
            start += count
        driver.generate([[i] for i in range(20)], 1)

        settings = {"temperature": 1, "top_k": 3, "top_p": 0.5, "alternatives": 3, "mask": 1}
        sampling = make_sampling(presence_penalty=1, adjustment_count=1, **settings)
        step = dataclasses.replace(
            make_step([([1], 0, table)], sampling=sampling),
            adjustments=np.ones(1, ADJUSTMENT),
            masks=np.full((1, 9), 0x55555555, np.uint32),
        )
        assert driver.run(step)[0]["guess"][0] % 2 == 0


def exercise_mtp(device):
    with TemporaryDirectory() as folder:
        path = write_variant(Path(folder, "model.gguf"), "qwen3.5", mtp_num_hidden_layers=1)
        model = read(path)
        with drive(
            open_backend(device), model, load_mtp(read_model(path), model), **LIMITS
        ) as driver:
            assert len(list(speculate(driver, [3, 1, 7], steps=3))) == 9


def exercise_pooling(device, name):
    with TemporaryDirectory() as folder:
        model = pooling.tiny(Path(folder), name, layers=1)
    with closing(pooling.start(open_pooling_backend(device), model)) as backend:
        for lengths in [3, 9], [30], [60], [100], pooling.LENGTHS, [512], [1] * 24:
            assert np.isfinite(pooling.run(backend, pooling.random_inputs(model, lengths))).all()


if __name__ == "__main__":
    device, name = sys.argv[1:]
    if name == "MTP":
        exercise_mtp(device)
    elif name in POOLING:
        exercise_pooling(device, name)
    else:
        exercise(device, BLOCKS[name]() if name in BLOCKS else Layer(LAYERS[name]))
