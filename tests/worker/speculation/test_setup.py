"""Which drafters the settings choose, and what is refused at the start."""

from dataclasses import replace

import pytest
from click.testing import CliRunner
from gguf import TokenType

from ggufleet.errors import GgufleetError, ModelError
from ggufleet_cli.commands.plan import plan
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.processor import Processor
from ggufleet_worker.engine.startup import read_for_serving
from ggufleet_worker.scheduler.scheduler import Limits
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.costs import CPU, GPU, Prices, StepCost
from ggufleet_worker.speculation.setup import load_drafter, make_speculator
from tests.families import write_variant
from tests.tiny import CONTROLS, TOKENS, write_tiny_model

TYPES = [int(TokenType.CONTROL if token in CONTROLS else TokenType.NORMAL) for token in TOKENS]
ON_CPU, ON_GPU = Processor("cpu", "avx2"), Processor("cuda", "H100")


def drafter(model, **settings):
    settings = WorkerSettings(model, **settings)
    return load_drafter(settings, *read_for_serving(settings)[:3])


def with_more_tokens(path, type):
    tokens, types = [*TOKENS, "[PAD1]", "[PAD2]"], [*TYPES, int(type), int(type)]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return write_tiny_model(path, padding_rows=2, metadata=metadata)


def test_another_vocabulary_is_refused_by_name(tiny_model, tmp_path):
    swapped = {"tokenizer.ggml.tokens": [*TOKENS[:65], "B", "A", *TOKENS[67:]]}
    other = write_tiny_model(tmp_path / "other.gguf", metadata=swapped)
    with pytest.raises(ModelError, match=r"other.gguf .*tiny.gguf: its token 65 is 'B', not 'A'"):
        drafter(tiny_model, draft_model=other)
    longer = with_more_tokens(tmp_path / "longer.gguf", TokenType.NORMAL)
    with pytest.raises(ModelError, match="it has 273 tokens, not 271"):
        drafter(tiny_model, draft_model=longer)
    with pytest.raises(ModelError, match="it has 271 tokens, not 273"):
        drafter(longer, draft_model=tiny_model)


def test_padding_makes_no_other_vocabulary(tiny_model, tmp_path):
    padded = with_more_tokens(tmp_path / "padded.gguf", TokenType.UNUSED)
    assert drafter(tiny_model, draft_model=padded).vocabulary is None
    assert drafter(padded, draft_model=tiny_model).vocabulary == len(TOKENS)


def test_a_drafter_that_is_asked_for_must_exist(tiny_model):
    with pytest.raises(GgufleetError, match="--speculate draft needs --draft-model"):
        WorkerSettings(tiny_model, speculate="draft")
    with pytest.raises(ModelError, match=r"tiny.gguf has no MTP block"):
        drafter(tiny_model, speculate="mtp")


def test_only_the_drafter_that_is_used_is_loaded(tiny_model, mtp_model, caplog):
    assert drafter(mtp_model).follows
    assert not drafter(mtp_model, draft_model=tiny_model).follows
    assert drafter(tiny_model) is drafter(mtp_model, speculate="lookup") is None
    assert not caplog.text
    assert drafter(mtp_model, speculate="off", draft_model=tiny_model) is None
    assert "--speculate off leaves --draft-model unused" in caplog.text


def test_a_damaged_block_stops_a_worker_only_if_it_was_asked_for(tmp_path, caplog):
    lacking = {"blk.4.nextn.hnorm.weight": None}
    model = write_variant(tmp_path / "m.gguf", "qwen3.5", mtp_num_hidden_layers=1, tensors=lacking)
    assert drafter(model) is None
    assert "hnorm" in caplog.text
    with pytest.raises(ModelError, match="hnorm"):
        drafter(model, speculate="mtp")


@pytest.mark.parametrize(
    ("stages", "figures"),
    [
        ([ON_GPU, ON_GPU], GPU),
        ([ON_CPU], CPU),
        ([ON_CPU, ON_GPU], CPU),
        ([replace(ON_GPU, experts=ON_CPU)], CPU),
    ],
)
def test_drafts_are_priced_as_a_cpus_wherever_one_has_work(tiny_model, stages, figures):
    settings = WorkerSettings(tiny_model)
    _, _, model, _ = read_for_serving(settings)
    model.forward(inventory := Inventory())
    speculator = make_speculator(settings, model, None, Limits(8, 8, 8), [*enumerate(stages)])
    assert speculator._prices(1) == Prices.under_load(StepCost(inventory, figures), 1)


def test_plan_counts_a_draft_model(tiny_model):
    def kv_line(*flags):
        small = ["--max-sequences", "1", "--max-batch-tokens", "8"]
        output = CliRunner().invoke(plan, [str(tiny_model), *small, *flags]).output
        assert ("with the draft model" in output) == bool(flags)
        return next(line for line in output.splitlines() if line.startswith("KV cache")).split()

    assert float(kv_line("--draft-model", str(tiny_model))[2]) == pytest.approx(
        2 * float(kv_line()[2]), rel=0.25
    )
