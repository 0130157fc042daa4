"""Maps a model's files into memory, and checks that its tensors lie where they should."""

import errno
import math
import mmap
import os
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ggufleet.errors import ModelError
from ggufleet.modelfile.contents import ModelFile, Tensor
from ggufleet.modelfile.header import (
    MAX_HEADER_BYTES,
    TensorEntry,
    damaged,
    parse_header,
    quote,
    truncated,
)
from ggufleet.modelfile.identify import check_is_file, check_is_model, check_magic
from ggufleet.modelfile.split import base_name, find_part, part_name

_MIN_FILE_BYTES = 24

_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}
"""llama.cpp writes these types, but the gguf package does not know them yet."""


def read_model(path: Path) -> ModelFile:
    """Reads a GGUF file of version 2 or 3, or a split one by its first part.

    Only headers are read; weights are paged in when they are used. A file with no tensors, such
    as a vocabulary, is fine. Anything else that is not a whole, sound file raises ModelError.
    """
    try:
        return _join_parts(_read_part(path))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise ModelError(
                f"cannot map {path}: it is larger than the address space that this process may "
                "use; raise `ulimit -v`"
            ) from error
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _join_parts(first: ModelFile) -> ModelFile:
    count = first.integer("split.count", 1)
    if count <= 1:  # merging leaves a count of 0 behind
        return first
    if index := first.integer("split.no"):
        raise ModelError(
            f"{first.path} is part {index + 1} of {count}; "
            f"give the first part, {part_name(first.name, 1, count)}"
        )
    tensors = dict(first.tensors)
    total = first.integer("split.tensors.count")
    for index in range(1, count):
        part = _read_part(find_part(first.path, index + 1, count))
        place = [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if place != [index, count, total] or tensors.keys() & part.tensors.keys():
            raise ModelError(
                f"{part.path} is not part {index + 1} of {count} of this model; download it again"
            )
        tensors |= part.tensors
    if len(tensors) != total:
        raise damaged(first.path, f"its parts hold {len(tensors)} tensors, and should hold {total}")
    return ModelFile(first.path, first.name, first.metadata, tensors)


def _read_part(path: Path) -> ModelFile:
    check_is_file(path)
    with path.open("rb") as file:
        check_magic(path, file.read(256))
        size = os.fstat(file.fileno()).st_size
        if size < _MIN_FILE_BYTES:
            raise truncated(path, size, _MIN_FILE_BYTES)
        # The rest is mapped only once it is known to be sound, so that a bad file is named as such
        # even where there is no address space for all of it.
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as head:
            metadata, entries = parse_header(path, head)
        check_is_model(path, metadata)
        _check_layout(path, entries, size)
        data = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)

    tensors = {}
    for entry in entries:
        if entry.name in tensors:
            raise damaged(path, f"it has the tensor {quote(entry.name)} twice")
        rows = data[entry.start : _end(path, entry)].reshape(math.prod(entry.shape[:-1]), -1)
        kind = GGMLQuantizationType(entry.type_id)
        tensors[entry.name] = Tensor(entry.name, kind, entry.shape, rows)
    name = os.fsencode(base_name(path.name) or path.name).decode("utf-8", "replace")
    return ModelFile(path, name, metadata, tensors)


def _check_layout(path: Path, entries: list[TensorEntry], size: int) -> None:
    end, previous = 0, ""
    for entry in sorted(entries, key=lambda entry: entry.start):
        if entry.start < end:
            raise damaged(path, f"tensors {quote(previous)} and {quote(entry.name)} overlap")
        end, previous = _end(path, entry), entry.name
    if end > size:
        raise truncated(path, size, end)


def _end(path: Path, entry: TensorEntry) -> int:
    """Checks a tensor's type and shape, and returns the offset at which its bytes end."""
    try:
        kind = GGMLQuantizationType(entry.type_id)
    except ValueError:
        name = _NEWER_TYPES.get(entry.type_id)
        what = (
            f"type {name}, which is not supported" if name else f"the unknown type {entry.type_id}"
        )
        raise ModelError(
            f"{path}: tensor {quote(entry.name)} has {what}; "
            "use a file in a standard quantization, such as Q8_0"
        ) from None
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    if not entry.shape or 0 in entry.shape or entry.shape[-1] % block_size:
        raise damaged(
            path, f"{kind.name} tensor {quote(entry.name)} cannot have the shape {entry.shape}"
        )
    return entry.start + math.prod(entry.shape) // block_size * block_bytes
