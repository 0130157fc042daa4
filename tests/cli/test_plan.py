"""`plan` and `doctor`, which need no GPU to say something useful."""

import re
from functools import partial

import pytest

from tests.cli.command import ggufleet
from tests.encoders import write_encoder
from tests.hollow import write_hollow

UNITS = {"MiB": 2**20, "GiB": 2**30}


def table(text):
    rows = re.findall(r"^([a-zA-Z ]+?) +([\d.,]+) ([MG]iB)", text, re.MULTILINE)
    return {label: float(number.replace(",", "")) * UNITS[unit] for label, number, unit in rows}


def test_the_plan_adds_up_and_says_what_fits(smollm2):
    out, _ = ggufleet("plan", smollm2, "--memory", "4GiB")
    *parts, total = table(out).values()
    assert sum(parts) == pytest.approx(total, rel=0.005)
    assert 0.89 * 2**32 < total < 2**32
    # 30 layers, keys and values, 3 heads of 64 fp16.
    tokens = int(re.search(r"([\d,]+) tokens of f16", out)[1].replace(",", ""))
    assert table(out)["KV cache"] == pytest.approx(tokens * 30 * 2 * 3 * 64 * 2, rel=0.005)
    assert f"{tokens // 2048} x 2,048 or {tokens // 8192} x 8,192 tokens" in out


def test_without_a_size_the_plan_compares_cards(tiny_model):
    out, _ = ggufleet("plan", tiny_model, "--max-sequences", 7)
    assert " 24 GiB holds 7 x 512 tokens at once" in out


def test_an_embedder_takes_a_fixed_amount(tmp_path):
    path = write_encoder(tmp_path / "model.gguf")
    sizes = table(ggufleet("plan", path, "--memory", "8GiB")[0])
    assert list(sizes) == ["weights", "workspace", "graphs", "driver", "total"]
    assert sum(sizes.values()) == pytest.approx(2 * sizes["total"], rel=0.005)
    assert "lower --context" in ggufleet("plan", path, "--memory", "100MiB", status=1)[1]


def test_a_context_that_does_not_fit_is_refused_with_one_that_does(smollm2):
    arguments = "plan", smollm2, "--memory", "1100MiB", "--max-sequences", 1, "--context"
    _, err = ggufleet(*arguments, 8192, status=1)
    context = re.search(r"it would fit with --context (\d+)", err)[1]
    assert f"1 x {int(context):,} tokens" in ggufleet(*arguments, context)[0]


@pytest.fixture
def hollow(tmp_path):
    return partial(write_hollow, tmp_path / "model.gguf")


def test_windowed_layers_hold_four_times_as_many_long_sequences(hollow):
    out, _ = ggufleet("plan", hollow("gemma3-12b"), "--memory", "80GiB")
    every_position = 48 * 2 * 8 * 256 * 2  # bytes a token, if no layer freed any
    for length, gain in (32768, 4), (2048, 1):
        count = int(re.search(rf"(\d+) x {length:,}", out)[1])
        assert count >= gain * table(out)["KV cache"] / (every_position * length)


def test_a_smaller_step_is_offered_where_it_makes_windows_fit(hollow):
    arguments = "plan", hollow("gemma3-12b"), "--memory", "10.9GiB", "--context", 8192
    _, err = ggufleet(*arguments, status=1)
    cure = re.search(r"--max-batch-tokens \d+", err)[0]
    assert " x 8,192 tokens" in ggufleet(*arguments, *cure.split())[0]


def test_a_hybrids_state_is_counted(hollow):
    path = hollow("qwen35-27b")
    out, _ = ggufleet("plan", path, "--memory", "80GiB")
    *parts, total = table(out).values()
    assert sum(parts) == pytest.approx(total, rel=0.005)
    slots = int(re.search(r"(\d+) slots", out)[1])
    # 48 layers, each with 48 heads of 128 x 128 floats and 16 rows of inputs in fp16.
    each = 48 * (48 * 128 * 128 * 4 + 16 * (10240 + 2 * 128) * 2)
    assert table(out)["state"] == pytest.approx(slots * each, rel=0.005)
    assert f"{slots} x 2,048" in out


def test_a_split_is_shown_with_a_column_for_each_device(hollow):
    path = hollow("qwen35moe-35b", layers=12, vocab=1024)
    flags = (
        "--memory",
        "2x1.2GiB, 2GiB",
        "--gpu-layers",
        8,
        "--cpu-experts",
        "--max-batch-tokens",
        8,
    )
    out, _ = ggufleet("plan", path, *flags)
    heads, layers, *_ = (line.split() for line in out.splitlines())
    assert (heads, layers[:2]) == (["cpu", "cuda:0", "cuda:1", "cuda:2"], ["layers", "0-3"])
    for column, gib in enumerate([None, 1.2, 1.2, 2]):
        cells = "\n".join(line[:10] + line[10 + 12 * column :][:12] for line in out.splitlines())
        *parts, total = table(cells).values()
        assert sum(parts) == pytest.approx(total, rel=0.005)
        assert gib is None or total < gib * 2**30
    experts = float(re.search(r"experts take ([\d.]+) GiB more", out)[1]) * 2**30
    assert experts == pytest.approx(8 * 256 * 3 * 2048 * 512 * 4.85 / 8, rel=0.05)


def test_a_model_too_large_is_refused_with_the_splits_that_fit(hollow):
    path = hollow("qwen35moe-35b", layers=12, vocab=1024)
    arguments = "plan", path, "--memory", "4GiB", "--max-batch-tokens", 8
    _, err = ggufleet(*arguments, status=1)
    assert "3 such GPUs (--device cuda:0,1,2), or --cpu-experts, or --gpu-layers 5" in err
    assert "The experts take" in ggufleet(*arguments, "--cpu-experts")[0]


def test_a_cache_too_small_for_the_context_is_refused_as_a_worker_would(tiny_model):
    _, err = ggufleet("plan", tiny_model, "--context", 65, "--kv-tokens", 64, status=1)
    assert "a context of 65 tokens does not fit a KV cache of 64" in err


def test_a_size_needs_its_unit(tiny_model):
    _, err = ggufleet("plan", tiny_model, "--memory", "24", status=2)
    assert "'24' is not a size; write it as in 24GiB" in err


def test_with_no_gpu_the_doctor_says_what_is_missing():
    out, err = ggufleet("doctor", status=1, CUDA_VISIBLE_DEVICES="")
    assert "Python 3." in out
    assert re.fullmatch(r"ggufleet: .*(cuda extra|NVIDIA driver).*\n", err)
