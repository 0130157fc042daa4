"""The engine with no gRPC around it."""

import math
import threading
import time

import pytest

from ggufleet.errors import DeviceError, GgufleetError
from ggufleet.v1.worker_pb2 import AttachRequest, Mask, Start
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.settings import WorkerSettings
from tests.families import write_variant
from tests.tiny import write_tiny_model


def test_the_next_step_starts_before_the_last_is_read_and_sent(tiny_model):
    events = []
    with open_engine(WorkerSettings(tiny_model, "cpu")) as engine:
        submit, collect = engine.backend.submit, engine.backend.collect
        engine.backend.submit = lambda step: events.append(step.tokens.tolist()) or submit(step)
        engine.backend.collect = lambda: events.append("collect") or collect()

        def send(response):
            events.extend(response.proposals.positions)
            if 4 in events:
                engine.stop()

        start = Start(tokens=[70, 71], max_length=5, top_p=1, run_ahead=8)
        engine.command(engine.attach(send), AttachRequest(starts=[start]))
        engine.run()
    assert events == [[70, 71], [~0], "collect", 2, [~0], "collect", 3, "collect", 4]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_mask_that_comes_during_a_step_makes_the_next_one(tiny_model, on_gpu):
    """So a masked sequence has a row in every other step, and a free one in all."""
    sizes, free, masked = [], 1, 2
    with open_engine(WorkerSettings(tiny_model, "cpu")) as engine:
        engine.on_gpu = on_gpu
        submit, collect = engine.backend.submit, engine.backend.collect
        engine.backend.submit = lambda step: sizes.append(len(step.counts)) or submit(step)
        engine.backend.collect = lambda: time.sleep(0.15) or collect()

        def send(response):
            rows = dict(zip(response.proposals.ids, response.proposals.positions, strict=True))
            if rows.get(free) == 9:  # once the engine has learnt how long steps take
                answer(AttachRequest(masks=[Mask(id=masked, position=1)]))
            if masked in rows:
                length = rows[masked] + 1
                masks = [Mask(id=masked, position=length)]
                answer(AttachRequest(commit_ids=[masked], commit_lengths=[length], masks=masks))
            if rows.get(free) == 16:
                engine.stop()

        def answer(commands):
            threading.Timer(0.002, engine.command, [stream, commands]).start()

        usual = {"tokens": [70], "max_length": 50, "top_p": 1, "run_ahead": 50}
        starts = [Start(id=free, **usual), Start(id=masked, masked=True, **usual)]
        stream = engine.attach(send)
        engine.command(stream, AttachRequest(starts=starts))
        engine.run()
    assert sizes[sizes.index(2) :][:5] == [2, 1, 2, 1, 2]


def test_the_kv_type_and_the_chat_template_can_be_set(tmp_path):
    metadata = {"tokenizer.chat_template.tool_use": "Tools"}
    model, sizes = write_tiny_model(tmp_path / "wide.gguf", head_size=32, metadata=metadata), {}
    for kv_type in ("f16", "q8_0"):
        settings = WorkerSettings(model, "cpu", kv_tokens=512, kv_type=kv_type, chat_template="Hi")
        with open_engine(settings) as engine:
            sizes[kv_type] = engine.backend.memory()["kv_cache"]
            assert engine.hello.vocabulary.chat_template == "Hi"
            assert not engine.hello.vocabulary.tool_template
    assert sizes["q8_0"] * 64 == sizes["f16"] * 34


def test_a_file_with_another_template_has_another_fingerprint(tiny_model):
    def fingerprint(template):
        settings = WorkerSettings(tiny_model, "cpu", kv_tokens=512, chat_template=template)
        with open_engine(settings) as engine:
            return engine.hello.fingerprint

    assert len({fingerprint(template) for template in (None, "a", "b", "a")}) == 3


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(tiny_model, caplog):
    with open_engine(WorkerSettings(tiny_model, "cpu", kv_tokens=64)) as engine:
        assert engine.hello.context_length == 64
    assert "lowering the context from 512 tokens to the 64" in caplog.text
    with open_engine(WorkerSettings(tiny_model, "cpu", context=64, kv_tokens=64)) as engine:
        assert engine.hello.context_length == 64
    with (
        pytest.raises(DeviceError, match="context of 65 tokens does not fit a KV cache of 64"),
        open_engine(WorkerSettings(tiny_model, "cpu", context=65, kv_tokens=64)),
    ):
        pass


@pytest.mark.parametrize(("variant", "most"), [("qwen3", 0), ("gemma-3", 3), ("qwen3.5", 8)])
def test_the_hello_says_how_far_the_cache_lets_a_sequence_run_ahead(tmp_path, variant, most):
    path = write_variant(tmp_path / "model.gguf", variant)
    with open_engine(WorkerSettings(path, "cpu", max_batch_tokens=3)) as engine:
        assert engine.hello.max_run_ahead == most


def test_no_more_sequences_run_than_a_step_has_rows(tiny_model):
    with open_engine(WorkerSettings(tiny_model, "cpu", max_batch_tokens=5)) as engine:
        assert engine.hello.max_sequences == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("context", 1),
        ("max_sequences", 0),
        ("max_batch_tokens", 0),
        ("mixed_batch_tokens", 0),
        ("kv_tokens", 15),
        ("memory_fraction", 0),
        ("memory_fraction", 1.5),
        ("memory_fraction", math.nan),
        ("kv_type", "q4_0"),
        ("step_stall_seconds", 0),
        ("step_stall_seconds", math.inf),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(tiny_model, name, value):
    with pytest.raises(GgufleetError, match=f"--{name.replace('_', '-')} is '?{value}"):
        WorkerSettings(tiny_model, **{name: value})
