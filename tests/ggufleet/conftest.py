import pytest

from tests.ggufleet.convert.folders import write_folder


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama as Hugging Face stores it."""
    return write_folder(tmp_path / "a model")


@pytest.fixture
def target(tmp_path):
    """Where to convert it to, in a folder with nothing else in it."""
    (tmp_path / "converted").mkdir()
    return tmp_path / "converted" / "m.gguf"
