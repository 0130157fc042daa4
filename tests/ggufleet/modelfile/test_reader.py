import gc
import os
import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.ggufleet.modelfile.raw import gguf_bytes, tensor, text_key
from tests.tiny import TOKENS, write_tiny_model
from tests.worker.model.oracles import run_llama_cpp


def assert_agrees_with_gguf_package(path):
    ours, theirs = read_model(path), gguf.GGUFReader(path)
    fields = {key: field for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: field.contents() for key, field in fields.items()}
    assert list(ours.tensors) == [expected.name for expected in theirs.tensors]
    for expected in theirs.tensors:
        found = ours.tensors[expected.name]
        assert found.type == expected.tensor_type
        assert found.shape == tuple(expected.shape[::-1])
        assert len(found.data) == np.prod(found.shape[:-1])
        assert found.data.tobytes() == expected.data.tobytes()


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1], ids=str)
def test_reads_what_the_gguf_package_reads(tmp_path, kind):
    assert_agrees_with_gguf_package(write_tiny_model(tmp_path / "m.gguf", type=kind))


@pytest.mark.parametrize("quant", ["Q2_K", "Q4_K_M", "IQ4_XS"])
def test_reads_what_llama_quantize_writes(tmp_path, quant):
    source = write_tiny_model(tmp_path / "f16.gguf", width=256, layers=1)
    run_llama_cpp("llama-quantize", source, tmp_path / "m.gguf", quant, 1)
    assert_agrees_with_gguf_package(tmp_path / "m.gguf")
    assert len({found.type for found in read_model(tmp_path / "m.gguf").tensors.values()}) > 2


def test_every_value_type(tmp_path):
    values = {"BOOL": True, "STRING": "ü\0\n", "FLOAT32": 0.5, "FLOAT64": 0.1}
    for bits in (8, 16, 32, 64):
        values |= {f"UINT{bits}": 2**bits - 1, f"INT{bits}": -(2 ** (bits - 1))}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for name, value in values.items():
        kind = gguf.GGUFValueType[name]
        writer.add_key_value(name, value, kind)
        writer.add_key_value(f"{name}s", [value, value], gguf.GGUFValueType.ARRAY, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = read_model(tmp_path / "m.gguf").metadata
    for name, value in values.items():
        assert (metadata[name], metadata[f"{name}s"]) == (value, [value, value])
        assert type(metadata[name]) is type(value)


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_any_alignment(tmp_path, tiny_model, alignment):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"general.alignment": alignment})
    tensors = read_model(path).tensors
    for name, expected in read_model(tiny_model).tensors.items():
        assert np.array_equal(tensors[name].data, expected.data)


def test_version_2(tmp_path, tiny_model):
    data = tiny_model.read_bytes()
    (tmp_path / "m.gguf").write_bytes(data[:4] + b"\2" + data[5:])
    assert read_model(tmp_path / "m.gguf").fingerprint == read_model(tiny_model).fingerprint


def test_a_vocabulary_alone(shared):
    model = read_model(shared / "tokenizer-vectors" / "llama-spm.gguf")
    assert (model.architecture, model.tensors) == ("llama", {})
    assert model.metadata["tokenizer.ggml.tokens"][:4] == ["<unk>", "<s>", "</s>", "<0x00>"]
    assert len(model.metadata["tokenizer.ggml.scores"]) == 32000


def test_tensors_out_of_order_and_with_three_dimensions(tmp_path):
    tensors = [tensor("late", offset=128), tensor("early", (4, 3, 2))]
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(tensors=tensors))
    early = read_model(tmp_path / "m.gguf").tensors["early"]
    assert (early.shape, early.data.shape) == ((2, 3, 4), (6, 16))


def test_text_that_is_not_utf8_does_not_spoil_a_file(tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf_bytes([text_key("author", b"Ren\xe9")]))
    assert read_model(tmp_path / "m.gguf").text("author") == "Ren\ufffd"


def test_data_is_read_only_and_outlives_its_model(tiny_model):
    data = read_model(tiny_model).tensors["output_norm.weight"].data
    gc.collect()
    assert not data.flags.writeable
    assert np.abs(data.view(np.float32) - 1).max() <= 0.5


def test_no_file_stays_open(tiny_model):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        read_model(tiny_model)
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("Llama-3.2 1B [Q4].gguf", "Llama-3.2 1B [Q4]"),
        ("Llama-3.2-1B", "Llama-3.2-1B"),
        ("MODEL.GGUF", "MODEL"),
        (".gguf", ".gguf"),
        (os.fsdecode(b"caf\xe9.gguf"), "caf\ufffd"),
    ],
    ids=ascii,
)
def test_the_name_is_that_of_the_link(tmp_path, tiny_model, file, name):
    (tmp_path / file).symlink_to(tiny_model)
    assert read_model(tmp_path / file).name == name


def test_fingerprint_follows_contents_and_not_names(tmp_path, tiny_model):
    copy = shutil.copy(tiny_model, tmp_path / "copy.gguf")
    assert read_model(copy).fingerprint == read_model(tiny_model).fingerprint
    changes = [
        {},
        {"seed": 1},
        {"type": Type.BF16},
        {"metadata": {"tokenizer.chat_template": "other"}},
        {"metadata": {"tokenizer.ggml.tokens": [*TOKENS[:100], "other", *TOKENS[101:]]}},
        {"tensors": {"blk.1.attn_v.weight": np.ones((32, 64))}},
    ]
    paths = [write_tiny_model(tmp_path / f"{i}.gguf", **change) for i, change in enumerate(changes)]
    assert len({read_model(path).fingerprint for path in paths}) == len(changes)


def test_getters(tmp_path):
    metadata = {"count": 3, "ratio": 0.5, "word": "x", "flag": True, "nan": float("nan")}
    model = read_model(write_tiny_model(tmp_path / "m.gguf", metadata=metadata))
    assert (model.integer("count", 9), model.number("ratio"), model.text("word")) == (3, 0.5, "x")
    assert (model.integer("no", 0), model.number("no", 0.0), model.text("no", "")) == (0, 0.0, "")
    assert repr(model.number("count")) == "3.0"
    for getter, key, message in [
        (model.integer, "no", "'no' should be an integer, but is missing"),
        (model.integer, "flag", "'flag' should be an integer, but is True"),
        (model.integer, "ratio", "but is 0.5"),
        (model.number, "nan", "should be a finite number, but is nan"),
        (model.number, "word", "but is 'x'"),
        (model.text, "tokenizer.ggml.tokens", r"should be text, but is \[.{,60}\];"),
    ]:
        with pytest.raises(ModelError, match=message):
            getter(key)
