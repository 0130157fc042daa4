import shutil

import pytest

from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.tiny import write_tiny_model
from tests.worker.model.oracles import run_llama_cpp


def split(model, folder, *options):
    folder.mkdir()
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 8, *options, model, folder / "a model")
    return sorted(folder.iterdir())


@pytest.fixture
def parts(tmp_path, tiny_model):
    return split(tiny_model, tmp_path / "some parts")


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_the_first_part_gives_the_whole_model(tmp_path, tiny_model, options):
    parts = split(tiny_model, tmp_path / "parts", *options)
    joined, whole = read_model(parts[0]), read_model(tiny_model)
    assert len(parts) == 3 + len(options)
    assert (joined.name, joined.fingerprint) == ("a model", whole.fingerprint)
    assert list(joined.tensors) == list(whole.tensors)
    for name, tensor in whole.tensors.items():
        assert joined.tensors[name].data.tobytes() == tensor.data.tobytes()


def test_parts_merged_again(tmp_path, tiny_model, parts):
    run_llama_cpp("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert read_model(tmp_path / "merged.gguf").fingerprint == read_model(tiny_model).fingerprint


def test_a_link_to_links_to_nameless_contents(tmp_path, tiny_model, parts):
    for index, part in enumerate(parts):
        part.rename(tmp_path / f"blob{index}")
        part.symlink_to(f"../blob{index}")
    (tmp_path / "model.gguf").symlink_to(parts[0].relative_to(tmp_path))
    (tmp_path / parts[0].name).symlink_to(parts[0])
    for path in (parts[0], tmp_path / "model.gguf", tmp_path / parts[0].name):
        assert read_model(path).fingerprint == read_model(tiny_model).fingerprint


def test_a_later_part(parts):
    with pytest.raises(ModelError, match=f"is part 2 of 3; give the first part, {parts[0].name}"):
        read_model(parts[1])


def test_a_missing_part(parts):
    parts[2].unlink()
    with pytest.raises(ModelError, match=f"part 3 of 3 .* is missing; download {parts[2]}"):
        read_model(parts[0])


def test_a_truncated_part(parts):
    parts[1].write_bytes(parts[1].read_bytes()[:5000])
    with pytest.raises(ModelError, match=f"{parts[1].name} is truncated: it has 5000 bytes"):
        read_model(parts[0])


def test_a_renamed_first_part(parts):
    with pytest.raises(ModelError, match="first of 3 parts, and the others are found by name"):
        read_model(parts[0].rename(parts[0].with_name("model.gguf")))


def test_a_part_in_the_wrong_place(parts):
    shutil.copy(parts[2], parts[1])
    with pytest.raises(ModelError, match="is not part 2 of 3 of this model"):
        read_model(parts[0])


def test_a_part_of_another_model(tmp_path, parts):
    others = split(write_tiny_model(tmp_path / "tied.gguf", tied=True), tmp_path / "others")
    shutil.copy(others[2], parts[2])
    with pytest.raises(ModelError, match="is not part 3 of 3 of this model"):
        read_model(parts[0])
