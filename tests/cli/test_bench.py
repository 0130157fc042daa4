import json
import re

import pytest

from benchmarks import race
from ggufleet import GgufleetError
from ggufleet_cli import measure
from ggufleet_cli.commands.bench import DEFAULT_CASES, POOLED_CASES
from ggufleet_cli.measure import Case, parse_case, shared_window
from tests.cli.command import ggufleet, metric, running
from tests.encoders import write_encoder


def test_cases():
    assert parse_case("pp512") == Case("pp512", 1, 512, decoding=False)
    assert parse_case("tg32") == Case("tg32", 32, 128, decoding=True)
    assert parse_case("tg2@8192") == Case("tg2@8192", 2, 8192, decoding=True)
    assert parse_case("emb32@256") == Case("emb32@256", 32, 256, decoding=False, pooled=True)
    for name in ("", "emb8", "pp", "pp0", "pp1@2", "tg1@", "tg-1", "TG1"):
        with pytest.raises(GgufleetError, match="is not a case"):
            parse_case(name)


def test_the_default_cases_are_the_races():
    assert DEFAULT_CASES.split(",") == list(race.CASES)


def test_the_window_runs_from_the_last_first_token_to_the_first_last_one():
    early = [(0.0, 1), (1.0, 1), (2.0, 2), (3.0, 4), (5.0, 8)]
    late = [(2.0, 16), (4.0, 32), (5.5, 64)]
    assert shared_window([early, late]) == (3.0, [4 + 8, 32])


def test_json_has_the_peers_keys(tiny_model):
    out, _ = ggufleet("bench", tiny_model, "--cases", "pp64,tg1@8", "--repeats", 1, "--json")
    row = json.loads(out)
    assert list(row) == ["file", "gpu", "load_s", "pp64", "tg1@8"]
    assert (row["file"], row["gpu"]) == ("tiny.gguf", False)
    assert min(row["load_s"], row["pp64"], row["tg1@8"]) > 0


def test_the_table_leaves_out_default_cases_that_do_not_fit(tiny_model):
    out, err = ggufleet("bench", tiny_model, "--max-sequences", 1, "--repeats", 1)
    table = dict(line.split() for line in out.splitlines()[2:])
    assert ",".join(table) == DEFAULT_CASES
    assert [case for case, rate in table.items() if rate != "-"] == ["tg1"]
    assert re.fullmatch(r"[0-9,]+\.[0-9]", table["tg1"])
    assert "pp512 needs a context of 513" in err
    assert "tg8 needs --max-sequences 8" in err


def test_a_case_that_was_asked_for_and_does_not_fit_is_an_error(tiny_model):
    out, err = ggufleet("bench", tiny_model, "--cases", "pp8,pp512", status=1)
    assert out == ""
    assert err == "ggufleet: pp512 needs a context of 513 tokens, and the model's holds 512\n"


@pytest.mark.parametrize("pooling", ["mean", "rank"])
def test_a_pooling_model_has_default_cases_of_its_own(tmp_path, pooling):
    path = write_encoder(tmp_path / "model.gguf", pooling=pooling)
    row = json.loads(ggufleet("bench", path, "--repeats", 1, "--json")[0])
    assert min(row[case] for case in POOLED_CASES.split(",")) > 0


@pytest.fixture(scope="module")
def slow_to_read(tiny_model):
    """A fleet whose first stream is well ahead by the time it has read the next one's prompt."""
    with running("serve", tiny_model, "--port", 0, "--max-batch-tokens", 8) as serve:
        yield serve.ready()[0], serve.worker(0)[2]


def test_only_warm_runs_with_a_full_window_count(slow_to_read, monkeypatch):
    windows = []

    def record(streams):
        windows.append(shared_window(streams))
        return windows[-1]

    monkeypatch.setattr(measure, "shared_window", record)
    address, worker_http = slow_to_read
    rate = measure.measure(address, parse_case("tg2"), repeats=1)
    (_, warm_up), *_, (seconds, counts) = windows
    assert min(warm_up) < 128 <= min(counts) < 160
    assert rate == round(sum(counts) / seconds, 1)
    assert metric(worker_http, "prefix_cache_hits_total") == 0


def test_a_cached_prompt_or_a_cut_reply_is_never_measured(slow_to_read, monkeypatch):
    address, _ = slow_to_read
    with pytest.raises(GgufleetError, match="needs a context of 629 tokens"):
        measure.measure(address, parse_case("tg1@500"))
    monkeypatch.setattr(measure.random, "choices", lambda _, k: [7] * k)
    with pytest.raises(GgufleetError, match="cached"):
        measure.measure(address, parse_case("pp100"))
