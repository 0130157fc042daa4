"""A step may sample several rows of one sequence, and draws at each what it would have alone."""

from collections import Counter

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet.errors import DeviceError
from ggufleet.sampling import ADJUSTMENT, SHORTLIST, make_sampling
from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step, read
from tests.families import write_variant

PROMPT, ROWS = 280, 6  # past a window, and past the first segment of split-KV attention


def step_sampling(tokens, start, end, table):
    """Samples the rows from `start` to `end`. Each row's penalty counts the reply before it."""
    counted = [Counter(tokens[PROMPT:position]) for position in range(start, end)]
    sizes = np.array([len(counts) for counts in counted])
    sampling = make_sampling(
        end - start,
        key=7,
        position=np.arange(start, end) + 1,
        temperature=0.8,
        top_p=0.9,
        frequency_penalty=1.5,
        input_in_reply=np.arange(start, end) >= PROMPT,
        adjustment_offset=sizes.cumsum() - sizes,
        adjustment_count=sizes,
    )
    records = [(token, 0, count, 1) for counts in counted for token, count in counts.items()]
    adjustments = np.array(records, ADJUSTMENT)
    return make_step([(tokens[start:end], start, table)], None, sampling, adjustments=adjustments)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("variant", ["gemma-4", "qwen3.5-moe"])
def test_one_run_proposes_what_single_steps_did(device, variant, tmp_path):
    try:
        backend = open_backend(device)
    except DeviceError as error:
        pytest.skip(str(error))
    model = read(write_variant(tmp_path / "model.gguf", variant, type=GGMLQuantizationType.F16))
    tokens = np.random.default_rng(0).integers(0, 250, PROMPT).tolist()
    with drive(backend, model, batch_tokens=PROMPT, sequences=ROWS) as driver:
        stepwise, together = driver.page_tables([PROMPT + ROWS] * 2)
        for table in stepwise, together:
            driver.run(make_step([(tokens[:-1], 0, table)], []))
        alone = []
        for start in range(PROMPT - 1, PROMPT - 1 + ROWS):
            alone += [*driver.run(step_sampling(tokens, start, start + 1, stepwise))[0]]
            tokens.append(int(alone[-1]["guess"]))
        found, _ = driver.run(step_sampling(tokens, PROMPT - 1, PROMPT - 1 + ROWS, together))
    for name in SHORTLIST.names:
        np.testing.assert_array_equal(found[name], [proposal[name] for proposal in alone])
