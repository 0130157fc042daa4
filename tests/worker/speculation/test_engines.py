"""Real engines on each back end: every drafter leaves every proposal's bits alone."""

from collections import defaultdict

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet.sampling import SHORTLIST
from ggufleet.v1.worker_pb2 import AFTER_MASK_RUN_UNMASKED, AttachRequest, Start
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.settings import WorkerSettings
from tests.families import write_variant
from tests.tiny import write_tiny_model

COUNT = 34
LOOP = {"logit_bias": {70: 9, 71: 9, 72: 9}}
"""So few tokens that lookup finds matches, and many of them wrong."""
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "alternatives": 3},
    {"temperature": 6},  # The noise, which a drafter shares, makes even a stranger's drafts right.
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"temperature": 0.7, "frequency_penalty": 0.2, **LOOP},
    {"temperature": 0.3, "min_p": 0.1, **LOOP},
]
STARTS = [
    Start(
        id=id,
        tokens=[80 + id, *range(60, 70 + 3 * id)],
        max_length=11 + 3 * id + COUNT,
        noise_key=id,
        run_ahead=32,
        **{"top_p": 1} | options,
    )
    for id, options in enumerate(OPTIONS)
]


def generate(model, device, starts=STARTS, commands=None, **settings):
    """Commits each proposal, but overrules those for position 40. Returns them, and the engine."""
    usual = {"threads": 1, "max_sequences": 32, "max_batch_tokens": 64, "kv_tokens": 256}
    proposals, epochs, left = defaultdict(list), defaultdict(int), {each.id for each in starts}
    settings = WorkerSettings(model, device, context=128, state_slots=8, **usual | settings)

    def hear(event):
        assert not event.HasField("failure"), event.failure.message
        rows, reply = event.proposals, AttachRequest()
        for row, record in enumerate(np.frombuffer(rows.records, SHORTLIST)):
            id, position = rows.ids[row], rows.positions[row]
            if rows.epochs[row] != epochs[id]:
                continue
            proposals[id].append((position, record.tobytes(), rows.alternatives.get(row)))
            if position == 40:
                epochs[id] += 1
                reply.rewinds.add(id=id, epoch=epochs[id], position=position, token=99)
            else:
                reply.commit_ids.append(id)
                reply.commit_lengths.append(position + 1)
            if len(proposals[id]) == COUNT:
                reply.releases.append(id)
                left.remove(id)
        engine.command(stream, reply) if left else engine.stop()

    with open_engine(settings) as engine:
        stream = engine.attach(hear)
        engine.command(stream, AttachRequest(starts=starts, **commands or {}))
        engine.run()
    return proposals, engine


def acceptance(engine, drafter):
    counts = engine.speculator.counts[drafter]
    assert counts.draft_tokens > 20
    return counts.accepted_tokens / counts.draft_tokens


def test_draft_models_that_are_right_wrong_and_mixed(tiny_model, device, tmp_path):
    plain, _ = generate(tiny_model, device, speculate="off")
    coarse = write_tiny_model(tmp_path / "coarse.gguf", type=GGMLQuantizationType.Q4_0)
    stranger = write_tiny_model(tmp_path / "stranger.gguf", seed=1, layers=1)
    shares = []
    for draft in (tiny_model, coarse, stranger):
        proposals, engine = generate(tiny_model, device, speculate="draft", draft_model=draft)
        assert proposals == plain
        assert engine.scheduler.preemptions
        shares.append(acceptance(engine, "draft"))
    assert shares[0] > 0.8 > shares[1] > 0.25 > shares[2]
    assert generate(tiny_model, device, draft_model=stranger)[0] == plain


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gpt-oss"])
def test_lookup_with_recurrent_layers_windows_and_experts(variant, device, tmp_path):
    model = write_variant(tmp_path / "model.gguf", variant, type=GGMLQuantizationType.F16)
    proposals, engine = generate(model, device, speculate="lookup")
    assert proposals == generate(model, device, speculate="off")[0]
    assert 0.05 < acceptance(engine, "lookup") < 0.95


def test_a_hybrid_drafts_with_its_mtp_block_or_with_a_hybrid(mtp_model, device):
    plain, _ = generate(mtp_model, device, speculate="off")
    proposals, engine = generate(mtp_model, device, speculate="mtp")
    assert proposals == plain
    assert 0 < acceptance(engine, "mtp") < 1
    proposals, engine = generate(mtp_model, device)
    assert proposals == plain
    assert engine.speculator.counts.keys() == {"grammar", "lookup", "mtp"}
    proposals, engine = generate(mtp_model, device, speculate="draft", draft_model=mtp_model)
    assert proposals == plain
    assert acceptance(engine, "draft") > 0.8


def test_a_grammars_draft_is_used_as_far_as_it_is_right(tiny_model, device):
    start = Start(tokens=[70], max_length=1 + COUNT, top_p=1, run_ahead=32, masked=True)
    masks = [{"position": 1, "after": AFTER_MASK_RUN_UNMASKED}]
    plain, _ = generate(tiny_model, device, [start], {"masks": masks}, speculate="off")
    guesses = [int(np.frombuffer(record, SHORTLIST)["guess"][0]) for _, record, _ in plain[0]]
    drafts = [{"position": 1, "tokens": [*guesses[:12], guesses[12] ^ 1, *guesses[13:30]]}]
    commands = {"masks": masks, "grammar_drafts": drafts}
    proposals, engine = generate(tiny_model, device, [start], commands, speculate="grammar")
    assert proposals == plain
    counts = engine.speculator.counts["grammar"]
    assert (counts.drafts, counts.draft_tokens, counts.accepted_tokens) == (2, 14, 10)
