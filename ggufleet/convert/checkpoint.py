"""The tensors of a Hugging Face model's folder, in one safetensors file or several.

The safetensors package is of no use here: without PyTorch it has no type for bfloat16.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet.convert.settings import read_settings, unsupported
from ggufleet.modelfile.header import MAX_HEADER_BYTES, damaged, quote, truncated
from ggufleet.modelfile.identify import check_is_download

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}

Checkpoint = dict[str, NDArray[Any]]


def read_checkpoint(folder: Path) -> Checkpoint:
    """Views of the mapped files, by tensor name. `to_float32` gives their values."""
    if (folder / WEIGHTS).exists():
        return _read_file(folder / WEIGHTS)
    if not (folder / INDEX).exists():
        raise unsupported(folder, f"it has neither {WEIGHTS} nor {INDEX}")
    checkpoint: Checkpoint = {}
    for name in shard_names(folder):
        shard = _read_file(folder / name)
        if repeated := shard.keys() & checkpoint.keys():
            raise damaged(folder / name, f"tensor {quote(min(repeated))} is in another shard too")
        checkpoint |= shard
    return checkpoint


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index lists."""
    index = read_settings(folder / INDEX)
    names = index.section("weight_map").values.values()
    if not names or not all(type(name) is str and name == Path(name).name for name in names):
        raise index.refusal("weight_map", "a map from tensors to files in this folder")
    return sorted(set(names))


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == _TYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _read_file(path: Path) -> Checkpoint:
    """Reads a safetensors file: the header's length, the header in JSON, then the tensors."""
    size = path.stat().st_size
    if size < 8:
        raise truncated(path, size, 8)
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    check_is_download(path, data[:256].tobytes())
    base = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if base > MAX_HEADER_BYTES:
        raise damaged(path, "it does not start like a safetensors file")
    if base > size:
        raise truncated(path, size, base)
    try:
        header = json.loads(data[8:base].tobytes())
        entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
        end = 0
        for first, last in sorted(entry["data_offsets"] for entry in entries.values()):
            if first != end:
                raise damaged(path, "its tensors overlap or leave a gap")
            end = last
        if base + end > size:
            raise truncated(path, size, base + end)
        return {
            name: _view(path, name, entry, data[base:])
            for name, entry in entries.items()
            if not name.endswith(".position_ids")  # integers that older BERTs saved with weights
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(path, "its header does not describe its tensors") from None


def _view(path: Path, name: str, entry: dict[str, Any], data: NDArray[np.uint8]) -> NDArray[Any]:
    if (kind := entry["dtype"]) not in _TYPES:
        cause = f"tensor {quote(name)} is {quote(kind)}, and must be one of {', '.join(_TYPES)}"
        raise unsupported(path, cause)
    start, end = entry["data_offsets"]
    return data[start:end].view(_TYPES[kind]).reshape(entry["shape"])
