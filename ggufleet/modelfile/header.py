"""Parses a GGUF header, trusting none of its counts and lengths."""

import mmap
import reprlib
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from ggufleet.errors import ModelError

# A wrong count can still lie within a file of many gigabytes, so the file's size alone bounds
# neither time nor memory. The largest real headers hold about 16 MB and 1.5 million elements.
MAX_HEADER_BYTES = 128 << 20
_MAX_ELEMENTS = 1 << 22
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4

_SCALAR_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class TensorEntry(NamedTuple):
    """A row of the tensor table, as yet unchecked. `start` counts from the file's first byte."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    start: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[TensorEntry]


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is truncated: it has {size} bytes and needs at least {needed}; download it again"
    )


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}; download or convert it again")


def quote(name: str) -> str:
    """Makes text from a file fit for a one-line message."""
    return repr(name[:80])


def parse_header(path: Path, data: mmap.mmap) -> Header:
    """Parses `data`, which is a whole GGUF file or its first MAX_HEADER_BYTES."""
    cursor = _Cursor(path, data)
    _, version = cursor.scalars("I", 2)
    _check_version(path, version)
    tensor_count, key_count = cursor.scalars("Q", 2)
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise damaged(path, f"it declares {tensor_count} tensors and {key_count} metadata keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        [key] = cursor.strings(1)
        if key in metadata:
            raise damaged(path, f"it has the key {quote(key)} twice")
        metadata[key] = cursor.value(key)
    entries = [cursor.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, f"its alignment is {reprlib.repr(alignment)}")
    for entry in entries:
        if entry.start % alignment:
            raise damaged(path, f"tensor {quote(entry.name)} is not aligned to {alignment} bytes")
    base = cursor.position + -cursor.position % alignment
    return Header(metadata, [entry._replace(start=base + entry.start) for entry in entries])


def _check_version(path: Path, version: int) -> None:
    if version in (2, 3):
        return
    if version in (2 << 24, 3 << 24):
        raise ModelError(f"{path} is a big-endian GGUF file; use the little-endian one")
    raise ModelError(
        f"{path} has GGUF version {version}, and versions 2 and 3 are supported; "
        "download or convert the model again"
    )


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.position = 0
        self._path = path
        self._data = data
        self._elements = 0

    def scalars(self, code: str, count: int) -> list[Any]:
        start = self.position
        self.position += count * struct.calcsize(f"<{code}")
        if self.position > len(self._data):
            raise self._overrun(self.position)
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def strings(self, count: int) -> list[str]:
        # Nearly all of the time goes here, on vocabularies and merges, hence the locals.
        data, limit, end = self._data, len(self._data), self.position
        read_length = struct.Struct("<Q").unpack_from
        found = []
        for _ in range(count):
            start = end + 8
            end = start + (read_length(data, end)[0] if start <= limit else 0)
            if end > limit:
                raise self._overrun(end)
            # Some vocabularies have a few tokens that are not UTF-8, and work well regardless.
            found.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return found

    def value(self, key: str) -> Any:
        [kind] = self.scalars("I", 1)
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        [kind] = self.scalars("I", 1)
        [count] = self.scalars("Q", 1)
        self._elements += count
        if self._elements > _MAX_ELEMENTS:
            raise damaged(self._path, f"{quote(key)} declares {count} elements")
        return self._values(key, kind, count)

    def tensor_entry(self) -> TensorEntry:
        [name] = self.strings(1)
        [dimensions] = self.scalars("I", 1)
        if dimensions > _MAX_DIMENSIONS:
            raise damaged(self._path, f"tensor {quote(name)} declares {dimensions} dimensions")
        shape = tuple(reversed(self.scalars("Q", dimensions)))
        [type_id] = self.scalars("I", 1)
        [offset] = self.scalars("Q", 1)
        return TensorEntry(name, shape, type_id, offset)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _SCALAR_CODES:  # arrays of arrays too, which llama.cpp also refuses
            raise damaged(self._path, f"{quote(key)} has the unsupported value type {kind}")
        return self.scalars(_SCALAR_CODES[kind], count)

    def _overrun(self, needed: int) -> ModelError:
        if needed > MAX_HEADER_BYTES:
            return damaged(self._path, f"its header declares a length of at least {needed} bytes")
        return truncated(self._path, len(self._data), needed)
