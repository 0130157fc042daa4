"""The hub's library reads its settings when imported, so each resolution is a new process."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ggufleet.errors import ModelError
from ggufleet.hub import resolve_model
from ggufleet.modelfile import read_model
from tests.cli.command import ggufleet
from tests.ggufleet.convert.folders import SHAPES, edit_json
from tests.ggufleet.mock_hub import MockHub, commit_of
from tests.worker.model.oracles import run_llama_cpp

SCRIPT = """
import sys
from ggufleet.errors import ModelError
from ggufleet.hub import resolve_model
for spec in sys.argv[1:]:
    try:
        print(resolve_model(spec))
    except ModelError as error:
        print(error)
"""


@pytest.fixture
def hub():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def resolve(hub, tmp_path):
    """Gives a line for each spec: its path or its error."""

    def run(*specs, script=SCRIPT, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        ours = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", script, *specs]
        output = subprocess.check_output(command, env=kept | ours | variables, text=True)
        assert len(output.splitlines()) == len(specs)
        return output.splitlines()

    return run


def named(*names):
    """Files whose contents are their names."""
    return {name: name.encode() for name in names}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_path(tiny_model, monkeypatch):
    assert resolve_model(str(tiny_model)) == tiny_model
    monkeypatch.setenv("HOME", str(tiny_model.parent))
    assert resolve_model("~/tiny.gguf") == tiny_model
    with pytest.raises(ModelError, match=r"owner/repo does not exist; .* hf:OWNER/REPO"):
        resolve_model("owner/repo")


def test_the_file_that_a_quant_picks(hub, resolve):
    hub.repositories = {
        "o/many": named(
            *(f"M-{quant}.gguf" for quant in ["BF16", "F16", "IQ4_XS", "Q4_0_4_4", "Q4_0"]),
            *(f"M-{quant}.gguf" for quant in ["Q4_K_M", "Q4_K", "Q2_K", "UD-Q2_K", "UD-Q4_K_XL"]),
            *["mmproj-F16.gguf", "M.mmproj-Q4_K_M.gguf", "model.safetensors"],
        ),
        "o/spellings": named(
            "m fp16.gguf", "m.q8_0.gguf", "m_q5_k_m_imat.gguf", "m-bf16-Q6_K-imatrix.gguf"
        ),
        "o/one": named("README.md", "imatrix.gguf", "mmproj.gguf", "Qwen3.gguf"),
        "o/twins": named("m-Q8_0.gguf", "big-m-Q8_0.gguf", "more/n-Q8_0.gguf"),
        "o/both": named("m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "m-Q8_0.gguf"),
    }
    expected = {
        "many": "M-Q4_K_M.gguf",
        "many:q4_k": "M-Q4_K.gguf",
        "many:F16": "M-F16.gguf",
        "many:bf16": "M-BF16.gguf",
        "many:Q4_0": "M-Q4_0.gguf",
        "many:Q2_K": "M-Q2_K.gguf",
        "many:UD-Q2_K": "M-UD-Q2_K.gguf",
        "many:Q4_K_XL": "M-UD-Q4_K_XL.gguf",
        "many:M-IQ4_XS.gguf": "M-IQ4_XS.gguf",
        "spellings": "m_q5_k_m_imat.gguf",
        "spellings:F16": "m fp16.gguf",
        "spellings:fp16": "m fp16.gguf",
        "spellings:Q8_0": "m.q8_0.gguf",
        "spellings:Q6_K": "m-bf16-Q6_K-imatrix.gguf",
        "one": "Qwen3.gguf",
        "twins:m-Q8_0": "m-Q8_0.gguf",
        "twins:n-Q8_0.gguf": "more/n-Q8_0.gguf",
        "both": "m-Q8_0.gguf",
    }
    paths = resolve(*(f"hf:o/{spec}" for spec in expected))
    assert [Path(path).read_text() for path in paths] == list(expected.values())
    assert set(hub.downloads) == set(expected.values())


def test_what_exists_is_listed_when_a_choice_fails(hub, resolve):
    hub.repositories = {
        "o/r": named("M-BF16.gguf", "M-IQ4_XS.gguf", "M-Q4_K_M.gguf", "mmproj-F16.gguf"),
        "o/twins": named("1B-Q8_0.gguf", "3B-Q8_0.gguf"),
        "o/source": named("config.json", "model.safetensors"),
        "o/pickled": named("config.json", "pytorch_model.bin"),
    }
    for line in resolve("hf:o/r:Q4_K", "hf:o/r:F16", "hf:o/r:Q4_XS", "hf:o/r:K_M"):
        assert re.fullmatch(r"o/r has no '\w+'; .* one of BF16, IQ4_XS, Q4_K_M", line)
    twins, source, pickled = resolve("hf:o/twins", "hf:o/source:Q4_K_M", "hf:o/pickled")
    assert re.search("several models; .* one of 1B-Q8_0, 3B-Q8_0$", twins)
    assert "only safetensors, which convert to F16, BF16, F32, Q8_0" in source
    assert "neither a GGUF model nor model.safetensors" in pickled
    assert hub.downloads == []


def test_a_split_model_is_completed_after_an_interrupted_download(hub, resolve, tiny_model, target):
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tiny_model, target.parent / "m-F16")
    files = {f"F16/{name}": data for name, data in contents(target.parent).items()}
    hub.repositories["o/r"] = files
    hub.answers[f"/o/r/resolve/{hub.commit('o/r')}/{max(files)}"] = 404, {}, b""
    assert "answered 404" in resolve("hf:o/r")[0]
    hub.answers.clear()
    model = read_model(Path(*resolve("hf:o/r")))
    assert (model.name, model.fingerprint) == ("m-F16", read_model(tiny_model).fingerprint)
    assert hub.downloads == sorted(files)


def test_a_cached_model_needs_no_network_and_never_changes(hub, resolve):
    hub.repositories["o/r"] = named("m-Q8_0.gguf", "m-F16.gguf")
    half, default = resolve("hf:o/r:F16", "hf:o/r")
    assert default.endswith("m-Q8_0.gguf")  # the best in the repository, not the best in the cache
    hub.repositories["o/r"] = {"m-Q8_0.gguf": b"changed", "m-Q4_K_M.gguf": b"new"}
    [new] = resolve("hf:o/r:Q4_K_M")
    assert Path(new).read_bytes() == b"new"
    hub.requests.clear()
    assert resolve("hf:o/r", "hf:o/r:f16", "hf:o/r:Q4_K_M") == [default, half, new]
    assert resolve("hf:o/r", HF_HUB_OFFLINE="1") == [default]
    assert hub.requests == []


def test_a_pinned_revision_stays_and_leaves_the_bare_name_alone(hub, resolve):
    hub.repositories["o/r"] = {"m-Q8_0.gguf": b"latest"}
    hub.tags = {"v1": {"m-Q8_0.gguf": b"first"}, "refs/pr/7": {"m-Q8_0.gguf": b"proposed"}}
    specs = "hf:o/r@v1", "hf:o/r@refs/pr/7:q8_0", f"hf:o/r@{commit_of(hub.tags['v1'])}", "hf:o/r"
    paths = resolve(*specs)
    assert [Path(path).read_text() for path in paths] == ["first", "proposed", "first", "latest"]
    assert resolve(*specs, HF_HUB_OFFLINE="1") == paths
    absent, last, other = resolve("hf:o/r@v2", "hf:o/r:Q8_0@v1", "hf:o/r@v1:F16")
    assert "has no such revision" in absent
    assert "write hf:OWNER/REPO@REVISION:QUANT" in last
    assert "use hf:o/r@v1:CHOICE" in other


def test_a_drafter_is_taken_only_by_its_name(hub, resolve):
    drafters = [f"{mark}-m-Q4_K_M.gguf" for mark in ("mtp", "dflash", "eagle3", "dspark", "MTP")]
    hub.repositories = {
        "o/r": named("m-MTP-Q8_0.gguf", "m-dflash-Q8_0.gguf", *drafters[:4]),
        "o/whole": named("m-mtp-Q8_0.gguf", drafters[4]),
        "o/none": named(drafters[0]),
    }
    *paths, none = resolve(
        "hf:o/r", "hf:o/r:Q8_0", f"hf:o/r:{drafters[0]}", "hf:o/whole", "hf:o/none"
    )
    expected = ["m-MTP-Q8_0.gguf", "m-MTP-Q8_0.gguf", drafters[0], "m-mtp-Q8_0.gguf"]
    assert [Path(path).read_text() for path in paths] == expected
    assert "neither a GGUF model" in none


def test_offline_it_finds_what_another_program_downloaded(hub, resolve, folder, tmp_path):
    hub.repositories = {"o/r": named("a/m-Q8_0.gguf", "m-Q4_K_M.gguf"), "o/M": contents(folder)}
    hub.tags["v1"] = {"m-Q8_0.gguf": b"first"}
    script = (
        "from huggingface_hub import hf_hub_download as get; get('o/r', 'a/m-Q8_0.gguf');"
        "get('o/r', 'm-Q8_0.gguf', revision='v1');"
        f"[get('o/M', name) for name in {list(contents(folder))}]"
    )
    resolve(script=script)
    offline = {"HF_HUB_OFFLINE": "1"}
    main, first, converted, *absent = resolve(
        "hf:o/r", "hf:o/r@v1", "hf:o/M", "hf:o/r:Q4_K_M", "hf:o/r@v2", **offline
    )
    assert [Path(path).read_text() for path in (main, first)] == ["a/m-Q8_0.gguf", "first"]
    assert len(read_model(Path(converted)).tensors) == len(SHAPES)
    assert all("not cached and HF_HUB_OFFLINE is set" in line for line in absent)
    hub.answers["/api/"] = 503, {}, b""
    assert resolve("hf:o/r") == [main]

    # The hub's own list wins when it is back, and its downloads need no list of ours.
    hub.answers.clear()
    [best] = resolve("hf:o/r")
    shutil.rmtree(tmp_path / "home/assets")
    assert resolve("hf:o/r", **offline) == [best]
    assert best.endswith("m-Q4_K_M.gguf")


def test_pull_fetches_ahead_and_checks_the_file(hub, resolve, tiny_model, tmp_path):
    hub.repositories = {"o/r": {"m.gguf": tiny_model.read_bytes()}, "o/bad": named("m.gguf")}
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
    out, err = ggufleet("pull", "hf:o/r", "hf:o/bad", status=1, HF_HUB_OFFLINE="0", **variables)
    assert out.splitlines() == resolve("hf:o/r", HF_HUB_OFFLINE="1")
    assert "not a GGUF file" in err


def test_safetensors_are_converted_once(hub, resolve, folder):
    hub.repositories["o/M"] = contents(folder) | named("consolidated.safetensors", "onnx/m.onnx")
    with ThreadPoolExecutor() as pool:
        [[path], [second], [third]] = pool.map(resolve, ["hf:o/M", "hf:o/M", "hf:o/M:f16"])
    assert path == second == third
    assert path.endswith("/converted-v1/M-F16.gguf")
    assert len(read_model(Path(path)).tensors) == len(SHAPES)
    assert set(hub.downloads) == set(contents(folder))

    hub.requests.clear()
    leftover = Path(f"{path}.0000.partial")
    leftover.touch()
    before = os.stat(path).st_ino
    again, smaller = resolve("hf:o/M", "hf:o/M:Q8_0")
    assert (again, os.stat(path).st_ino) == (path, before)
    assert read_model(Path(smaller)).tensors["output.weight"].type.name == "Q8_0"
    assert not leftover.exists()
    assert hub.requests == []


def test_the_index_names_the_shards(hub, resolve, folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    weight_map = dict.fromkeys(SHAPES, "a.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)
    hub.repositories["o/M"] = contents(folder) | named("b.safetensors")
    assert read_model(Path(*resolve("hf:o/M"))).name == "M-F16"
    assert "b.safetensors" not in hub.downloads


def test_a_model_is_refused_before_its_weights_are_downloaded(hub, resolve, folder):
    edit_json(folder / "config.json", model_type="mamba")
    hub.repositories["o/M"] = contents(folder)
    assert "'model_type' is 'mamba'" in resolve("hf:o/M")[0]
    assert "model.safetensors" not in hub.downloads


def test_each_failure_is_one_line_with_its_cure(hub, resolve):
    hub.repositories["o/gated"] = named("m.gguf")
    hub.answers = {
        "/o/gated/resolve/": (401, {"X-Error-Code": "GatedRepo"}, b""),
        "/api/models/o/down": (503, {}, b""),
        "/api/models/o/forbidden": (403, {}, b""),
        "/api/models/o/portal": (200, {}, b"<html>Sign in</html>"),
        "/api/models/o/other": (200, {}, b"{}"),
    }
    expected = {
        "hf:o/absent": "no such repository; check the name, or set HF_TOKEN",
        "hf:o/gated": "gated; accept its terms on its page, then set HF_TOKEN",
        "hf:o/down": "answered 503; try again later",
        "hf:o/forbidden": "answered 403; check HF_TOKEN",
        "hf:o/portal": "does not answer like the hub",
        "hf:o/other": "does not answer like the hub",
        "hf:../..": "not a valid repository name",
        "hf:o/a b": "not a valid repository name",
        "hf:repo": "not of the form hf:OWNER/REPO[:QUANT]",
        "hf:o/r:": "not of the form",
        "hf:o/r/m.gguf": "not of the form",
    }
    for (spec, cure), line in zip(expected.items(), resolve(*expected), strict=True):
        assert spec in line
        assert cure in line


def test_no_network(hub, resolve):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"not cached and {url} cannot be reached" in resolve("hf:o/r", HF_ENDPOINT=url)[0]
        deaf.listen()  # now it connects, and never answers
        impatient = {"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        assert "timed out" in resolve("hf:o/r", HF_ENDPOINT=url, **impatient)[0]
    assert "HF_HUB_OFFLINE is set" in resolve("hf:o/r", HF_HUB_OFFLINE="1")[0]


def test_a_cache_that_cannot_be_written(hub, resolve, tmp_path):
    hub.repositories["o/r"] = named("m.gguf")
    (tmp_path / "home").touch()
    assert re.search(f"Not a directory: '{tmp_path}/home/.*HF_HOME", resolve("hf:o/r")[0])
