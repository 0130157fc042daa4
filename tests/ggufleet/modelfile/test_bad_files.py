import gzip
import os
import random
import re
import struct
import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.ggufleet.modelfile.raw import (
    array_key,
    gguf_bytes,
    integer_key,
    string,
    tensor,
    text_key,
)
from tests.tiny import write_tiny_model

BAD_FILES = {
    "truncated: it has 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html>",
    "safetensors file, not GGUF; .*ggufleet convert": string('{"__metadata__":{}}'),
    "PyTorch checkpoint": b"PK\x03\x04" + bytes(64),
    "compressed": gzip.compress(gguf_bytes()),
    "GGML format": b"tjgg" + bytes(64),
    "not a GGUF file: it starts with b'Entry not found": b"Entry not found\n",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1, and versions 2 and 3": gguf_bytes(version=1),
    "version 4, and versions 2 and 3": gguf_bytes(version=4),
    "LoRA adapter": gguf_bytes([text_key("general.type", "adapter")]),
    "vision projector": gguf_bytes([text_key("general.architecture", "clip")]),
    "importance matrix": gguf_bytes([text_key("general.type", "imatrix")]),
    "control vector": gguf_bytes([text_key("general.architecture", "controlvector")]),
    f"declares {2**60} tensors": gguf_bytes(counts=(2**60, 0)),
    f"and {2**60} metadata keys": gguf_bytes(counts=(0, 2**60)),
    f"'a' declares {2**40} elements": gguf_bytes([array_key("a", Value.UINT8, 2**40)], data=0),
    "has 49 bytes and needs at least 4049": gguf_bytes([array_key("a", Value.INT32, 1000)], data=0),
    "header declares a length": gguf_bytes([struct.pack("<Q", 2**64 - 1)]),
    "unsupported value type 9": gguf_bytes([array_key("a", Value.ARRAY, 1)]),
    "unsupported value type 99": gguf_bytes([string("a") + struct.pack("<I", 99)]),
    r"key 'a\\nb' twice": gguf_bytes([integer_key("a\nb", 1)] * 2),
    "alignment is 0": gguf_bytes([integer_key("general.alignment", 0)]),
    "alignment is 'wide'": gguf_bytes([text_key("general.alignment", "wide")]),
    "'a' has the unknown type 31": gguf_bytes(tensors=[tensor("a", kind=31)]),
    "has type F8_E4M3, which is not supported": gguf_bytes(tensors=[tensor("a", kind=43)]),
    "'a' and 'b' overlap": gguf_bytes(tensors=[tensor("a", (9,)), tensor("b", offset=32)]),
    "tensor 'a' twice": gguf_bytes(tensors=[tensor("a"), tensor("a", offset=32)]),
    "not aligned to 32": gguf_bytes(tensors=[tensor("a", offset=4)]),
    "declares 5 dimensions": gguf_bytes(tensors=[tensor("a", (1,) * 5)]),
    r"cannot have the shape \(0, 8\)": gguf_bytes(tensors=[tensor("a", (8, 0))]),
    r"Q8_0 tensor 'a' cannot have the shape": gguf_bytes(tensors=[tensor("a", (8, 4), Type.Q8_0)]),
    f"needs at least {2**66 + 96}": gguf_bytes(tensors=[tensor("a", (2**32, 2**32))]),
}


def refusal(path):
    with pytest.raises(ModelError) as caught:
        read_model(path)
    message = str(caught.value)
    assert str(path) in message
    assert message.isprintable()
    assert len(message) < len(str(path)) * 2 + 300
    return message


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_contents(tmp_path, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD_FILES[cause])
    assert re.search(cause, refusal(path))


def test_paths_that_are_not_files(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.gguf")
    assert "too long" in refusal(tmp_path / ("x" * 300))
    assert "folder with no GGUF file" in refusal(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert "`ggufleet convert`" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    assert "links to loop" in refusal(tmp_path / "loop")
    (tmp_path / "m.gguf").touch()
    assert f"such as {tmp_path / 'm.gguf'}" in refusal(tmp_path)


@pytest.fixture
def small(tmp_path):
    """A model with so short a vocabulary that its header is mostly structure."""
    metadata = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.token_type": [1, 1]}
    return write_tiny_model(tmp_path / "small.gguf", width=32, ffn=32, layers=1, metadata=metadata)


def test_a_download_cut_anywhere(small):
    whole = small.stat().st_size
    for size in [whole - 1, *range(whole - 2, 2200, -997), *range(2200, -1, -1)]:
        os.truncate(small, size)
        sizes = re.search(r"truncated: it has (\d+) bytes and needs at least (\d+)", refusal(small))
        assert size == int(sizes[1]) < int(sizes[2]) <= whole
        assert size < 2200 or int(sizes[2]) == whole


def test_random_damage_to_a_header_is_refused_or_harmless(small):
    rng = random.Random(0)
    original = small.read_bytes()
    header_size = original.index(b"output.weight", original.index(b"output_norm")) + 45
    extremes = [0, 1, 9, 2**16, 2**22, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    refused = 0
    for _ in range(2000):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), struct.pack("<Q", rng.choice(extremes))])
            at = rng.randrange(header_size)
            data[at : at + len(patch)] = patch
        with small.open("r+b") as file:
            file.write(data)
        try:
            model = read_model(small)
        except ModelError:
            refusal(small)
            refused += 1
        else:
            assert sum(found.data.size for found in model.tensors.values()) <= len(data)
            assert len(model.fingerprint) == 16
    assert 1000 < refused < 2000


CAPPED = """
import resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
for path in sys.argv[1:]:
    try:
        read_model(Path(path))
    except ModelError as error:
        print(error)
"""


def test_large_bad_files_under_a_memory_cap(tmp_path):
    """Counts that are absurd, yet lie within the file."""
    starts = {
        f"declares {2**31} elements": gguf_bytes([array_key("a", Value.UINT8, 2**31)]),
        f"declares {2**28} elements": gguf_bytes([array_key("a", Value.STRING, 2**28)]),
        "header declares a length": gguf_bytes([struct.pack("<Q", 2**31)]),
        f"declares {2**26} tensors": gguf_bytes(counts=(2**26, 0)),
        f"truncated: it has {2**32} bytes": gguf_bytes(tensors=[tensor("a", (2**31,))]),
        "raise `ulimit -v`": gguf_bytes(tensors=[tensor("a", (2**29,))]),  # sound, but too large
    }
    paths = [tmp_path / f"{index}.gguf" for index in range(len(starts))]
    for path, start in zip(paths, starts.values(), strict=True):
        path.write_bytes(start)
        os.truncate(path, 2**32)  # sparse
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves memory
    output = subprocess.check_output([sys.executable, "-c", CAPPED, *paths], env=environment)
    for cause, line in zip(starts, output.decode().splitlines(), strict=True):
        assert cause in line
