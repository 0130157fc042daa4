"""The models that the release ran or converted give the same results today."""

import threading
from pathlib import Path

import numpy as np

from ggufleet.convert.writer import FORMAT_VERSION, convert
from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from tests.driver import read
from tests.ggufleet.convert.folders import write_folder
from tests.ggufleet.mock_hub import MockHub

WRITE_VARIANTS = """
import sys
from tests.families import VARIANTS, write_variant
for name in VARIANTS:
    write_variant(f"{sys.argv[1]}/{name}.gguf", name)
"""
DECODE_VARIANTS = """
import pathlib, sys
import numpy as np
from ggufleet_kernels.cpu.backend import CpuBackend
from tests.driver import drive, read
# The first prompt passes every variant's sliding window.
prompts = [np.random.default_rng(0).integers(0, 256, length) for length in (60, 3)]
found = {}
for path in pathlib.Path(sys.argv[1]).glob("*.gguf"):
    with drive(CpuBackend(1), read(path), batch_tokens=64, sequences=2, kv_tokens=1024) as driver:
        found[f"{path.stem} tokens"], found[f"{path.stem} logits"] = driver.generate(prompts, 6)
np.savez(sys.argv[2], **found)
"""


def test_every_family_gives_the_same_tokens_and_logits(release, today, tmp_path):
    """Each version runs through its own tests/driver.py, on the files that the release writes."""
    release.python("-c", WRITE_VARIANTS, tmp_path)
    for name, tree in {"old.npz": release, "new.npz": today}.items():
        tree.python("-c", DECODE_VARIANTS, tmp_path, tmp_path / name)
    with np.load(tmp_path / "old.npz") as old, np.load(tmp_path / "new.npz") as new:
        assert len(old) == 2 * 18
        assert [key for key in old if not np.array_equal(old[key], new[key])] == []


def test_a_converted_model_is_found_offline_and_opens(release, today, tmp_path):
    folder = write_folder(tmp_path / "source")
    resolve = "-c", "from ggufleet.hub import resolve_model; print(resolve_model('hf:o/M'), end='')"
    home = {"HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
    with MockHub() as hub:
        hub.repositories["o/M"] = {path.name: path.read_bytes() for path in folder.iterdir()}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        path = Path(release.python(*resolve, HF_ENDPOINT=hub.url, **home))
        hub.shutdown()
    assert today.python(*resolve, HF_HUB_OFFLINE="1", **home) == str(path)
    assert read(path).context == 256
    assert read_vocabulary(read_model(path)).chat_template

    convert(folder, tmp_path / "again.gguf")
    same = (tmp_path / "again.gguf").read_bytes() == path.read_bytes()
    assert same or FORMAT_VERSION > 1, "the converter's output changed; raise FORMAT_VERSION"
