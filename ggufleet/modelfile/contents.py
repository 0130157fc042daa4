"""What a model file holds, once it has been read and checked."""

import hashlib
import math
import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from ggufleet.errors import ModelError

_SAMPLE_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor's `shape` is in NumPy's order. Its `data` is read-only and indexed [row, byte]."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A GGUF file, or all the parts of a split one. It stays mapped while a tensor is in use.

    `name` is the file's name without its part number and extension. The getters return their
    default for an absent key. They raise ModelError if there is no default, and for a value of
    another type.
    """

    path: Path
    name: str
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, Tensor] = field(repr=False)

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @cached_property
    def fingerprint(self) -> str:
        """A hash that tells models apart, however their files are named or split.

        It covers all metadata, but only the start, middle and end of each tensor: enough for
        another fine-tune or quantization, and no substitute for a checksum.
        """
        keys = sorted(key for key in self.metadata if not key.startswith("split."))
        digest = hashlib.sha256(ascii([(key, self.metadata[key]) for key in keys]).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(ascii((name, tensor.type.value, tensor.shape)).encode())
            data = tensor.data.reshape(-1)
            for start in (0, len(data) // 2, max(0, len(data) - _SAMPLE_BYTES)):
                digest.update(data[start : start + _SAMPLE_BYTES].tobytes())
        return digest.hexdigest()[:16]

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.metadata.get(key, default)
        if type(value) is not int:
            raise self._refusal(key, "an integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.metadata.get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self._refusal(key, "a finite number")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.metadata.get(key, default)
        if type(value) is not str:
            raise self._refusal(key, "text")
        return value

    def _refusal(self, key: str, expected: str) -> ModelError:
        found = reprlib.repr(self.metadata[key]) if key in self.metadata else "missing"
        return ModelError(
            f"{self.path}: {key!r} should be {expected}, but is {found}; "
            "download or convert the model again"
        )
