"""Which drafters load, what they take of a GPU's memory, and which are refused."""

from dataclasses import replace

import numpy as np
import pytest

from ggufleet.errors import DeviceError, ModelError
from ggufleet.modelfile import read_model
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.layout import matrix_bytes
from ggufleet_kernels.cuda.memory import Budget
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import H100
from ggufleet_kernels.drafter import DraftInventory
from ggufleet_worker.model import load_draft_model, load_mtp
from tests.driver import read
from tests.families import write_variant
from tests.families.tensors import FUSED
from tests.tiny import TOKENS

CAPACITY = Capacity(context=1024, batch_tokens=16, sequences=4, drafts=3)


def with_mtp(folder, variant="qwen3.5", **changes):
    path = write_variant(folder / "model.gguf", variant, mtp_num_hidden_layers=1, **changes)
    model = read(path)
    return model, load_mtp(read_model(path), model)


@pytest.mark.parametrize("keys", [{}, {"block_count": 5, "nextn_predict_layers": 1}])
def test_a_file_without_the_block_has_no_drafter(keys, tmp_path):
    keys = keys | {"attention.recurrent_layers": None}
    path = write_variant(tmp_path / "model.gguf", "qwen3.5", keys=keys)
    assert load_mtp(read_model(path), read(path)) is None


def test_the_block_takes_its_own_table_and_head_or_else_the_models(tmp_path):
    model, mtp = with_mtp(tmp_path, tensors={"blk.4.nextn.shared_head_norm.weight": None})
    assert DraftInventory(mtp).matrices[-1] is model.output is model.embedding

    names = [f"blk.4.nextn.{name}.weight" for name in ("embed_tokens", "shared_head_head")]
    own = dict.fromkeys(names, np.ones((len(TOKENS), 128)))
    inventory = DraftInventory(with_mtp(tmp_path, "qwen3.5-moe", fuse=FUSED, tensors=own)[1])
    assert [inventory.tables[0].name, inventory.matrices[-1].name] == names


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("blk.4.nextn.hnorm.weight", None, "is missing"),
        ("blk.4.nextn.eh_proj.weight", np.ones((128, 128)), "has shape"),
        ("blk.4.nextn.eh_proj.scale", np.ones(1), "no use for"),
    ],
)
def test_a_damaged_block_is_refused_by_its_tensor(name, values, reason, tmp_path):
    with pytest.raises(ModelError, match=reason) as refusal:
        with_mtp(tmp_path, tensors={name: values})
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("served", "drafting", "reason"),
    [
        ("llama-3.2", "qwen3.5", "qwen35, has recurrent layers"),
        ("mistral-window", "llama-3.2", "full attention"),
    ],
)
def test_a_draft_model_that_cannot_run_is_refused(served, drafting, reason, tmp_path):
    model = read(write_variant(tmp_path / "model.gguf", served))
    with pytest.raises(ModelError, match=reason):
        load_draft_model(read_model(write_variant(tmp_path / "draft.gguf", drafting)), model)


def test_a_plan_counts_the_block_and_adds_to_the_models_graphs_only_at_their_end(tmp_path):
    model, mtp = with_mtp(tmp_path)
    plans = Plan(model.forward, CAPACITY, H100), Plan(model.forward, CAPACITY, H100, mtp)
    plain, drafting = map(Budget.of, plans)
    own = sum(map(matrix_bytes, DraftInventory(mtp).matrices[:-1]))
    assert own < drafting.weights - plain.weights < 1.1 * own
    assert drafting.shape.block_bytes - plain.shape.block_bytes == PAGE_TOKENS * 2 * 2 * 64 * 2
    assert drafting.graphs > plain.graphs
    for size, launches in plans[0].launches.items():
        followed = plans[1].launches[size]
        assert [x.kernel for x in followed[: len(launches)]] == [x.kernel for x in launches]
        assert len(followed) == len(launches) + 4


def test_a_model_that_fits_only_without_its_block_says_so(tmp_path):
    model, mtp = with_mtp(tmp_path)
    budget = Budget.of(Plan(model.forward, replace(CAPACITY, memory_fraction=1), H100, mtp))
    needed = budget.fixed + budget.shape.total_bytes(budget.shape.least())
    with pytest.raises(DeviceError, match="--speculate lookup"):
        budget.cache(needed - budget.drafter)
    with pytest.raises(DeviceError) as refusal:
        budget.cache(needed - budget.weights)
    assert "--speculate" not in str(refusal.value)
