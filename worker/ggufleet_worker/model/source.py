"""A model file as its family reads it: nothing comes out unchecked, and no tensor is overlooked."""

import math
from typing import Any

import gguf
from gguf import GGMLQuantizationType

from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile, Tensor
from ggufleet_kernels.weights import Floats, Matrix

WEIGHT_TYPES = tuple(
    GGMLQuantizationType[name]
    for name in (
        *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
        *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
        *("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
    )
)

# Past this, float32 cannot tell one position from the next. No other count comes near it.
_MAX_COUNT = 1 << 24


class Source:
    """Keys are given without their family's prefix. Every failure is a ModelError."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._untaken = set(file.tensors)

    def error(self, reason: str) -> ModelError:
        return ModelError(f"cannot run {self._file.path}: {reason}")

    def key(self, key: str) -> str:
        return f"{self._file.architecture}.{key}"

    def value(self, key: str, default: Any = None) -> Any:
        """A setting of any type, for checking whether it is there or at its usual value."""
        return self._file.metadata.get(self.key(key), default)

    def count(self, key: str, default: int | None = None) -> int:
        """A positive integer."""
        if default is not None and self.value(key) is None:
            return default
        count = self._file.integer(self.key(key))
        if not 0 < count <= _MAX_COUNT:
            raise self.error(f"{self.key(key)} is {count}; it must be from 1 to {_MAX_COUNT}")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        """A positive, finite number. Converters write 0 for one that is not set."""
        if default is not None and self.value(key, 0) == 0:
            return default
        number = self._file.number(self.key(key))
        if not 0 < number < math.inf:
            raise self.error(f"{self.key(key)} is {number:g}; it must be positive and finite")
        return number

    def has_tensor(self, name: str) -> bool:
        return name in self._file.tensors

    def rows(self, name: str) -> int:
        """How many rows a tensor has, for the one size that metadata need not give."""
        return len(self._tensor(name).data)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """A view of the file. Its bytes are not read."""
        tensor = self._take(name, (rows, columns))
        return Matrix(name, tensor.type, columns, tensor.data)

    def vector(self, name: str, length: int) -> Floats:
        tensor = self._take(name, (length,))
        return gguf.dequantize(tensor.data, tensor.type).reshape(length)

    def check_all_taken(self) -> None:
        """A tensor left over stands for a part of the model that `forward` would leave out."""
        if self._untaken:
            first, *others = sorted(self._untaken)
            more = f" (nor for {len(others)} more)" if others else ""
            raise self.error(
                f"the {self._file.architecture} family has no use for tensor {first!r}{more}; "
                "this variant of it is not supported"
            )

    def _tensor(self, name: str) -> Tensor:
        if not self.has_tensor(name):
            raise self.error(f"tensor {name} is missing; download or convert the model again")
        return self._file.tensors[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise self.error(
                f"tensor {name} has shape {tensor.shape}, but the metadata calls for {shape}; "
                "download or convert the model again"
            )
        if tensor.type not in WEIGHT_TYPES:
            supported = ", ".join(type.name for type in WEIGHT_TYPES)
            raise self.error(
                f"tensor {name} has type {tensor.type.name}; choose a file that uses {supported}"
            )
        self._untaken.discard(name)
        return tensor
