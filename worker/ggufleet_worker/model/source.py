"""Reads a model file's settings and tensors, checks each, and notices tensors that go unused."""

import copy
import math
import reprlib
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Self

import gguf
from gguf import GGMLQuantizationType

from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile, Tensor
from ggufleet_kernels.weights import Floats, Matrix, Norm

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
    """A model file, or through `layer` one layer of it. Every failure is a ModelError.

    Keys are given without their family's prefix, and a layer's tensors without their `blk.N.`.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._unused = set(file.tensors)
        self._prefix = ""
        self.index = 0  # of the layer

    def layer(self, index: int) -> Self:
        """Returns a view that reads one layer's tensors, and its entry of any array by layer."""
        view = copy.copy(self)
        view._prefix, view.index = f"blk.{index}.", index
        return view

    def error(self, reason: str) -> ModelError:
        return ModelError(f"cannot run {self._file.path}: {reason}")

    def unsupported(self, key: str, feature: str) -> ModelError:
        """Returns the error for a sound setting that asks for a feature which ggufleet lacks."""
        return self.error(
            f"{self.key(key)} is {reprlib.repr(self._stored(key))}, which means {feature}, "
            "and that is not supported; choose another model"
        )

    def key(self, key: str) -> str:
        return f"{self._file.architecture}.{key}"

    def is_array(self, key: str) -> bool:
        return isinstance(self._stored(key), list)

    def value(self, key: str, default: Any = None) -> Any:
        """Returns a setting of any type. Any setting may be an array with an entry a layer."""
        stored = self._stored(key)
        if not isinstance(stored, list):
            return default if stored is None else stored
        blocks = self._file.integer(self.key("block_count"))
        if not stored or len(stored) != blocks:
            raise self.error(
                f"{self.key(key)} has {len(stored)} entries for {blocks} layers; "
                "convert the model again"
            )
        if not self._prefix and any(entry != stored[0] for entry in stored):
            raise self.unsupported(key, "a different value for each layer")
        return stored[self.index]

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer."""
        if default is not None and self.value(key) is None:
            return default
        count = self.value(key)
        if type(count) is not int:
            raise self._mistyped(key, "an integer")
        if not 0 < count <= _MAX_COUNT:
            raise self.error(f"{self.key(key)} is {count}; it must be from 1 to {_MAX_COUNT}")
        return count

    def optional_count(self, key: str) -> int:
        """Returns a positive integer, or 0 for a setting that is absent or 0."""
        return self.count(key) if self.value(key, 0) != 0 else 0

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive, finite number. Converters write 0 for one that is not set."""
        if default is not None and self.value(key, 0) == 0:
            return default
        number = self.value(key)
        if type(number) not in (int, float):
            raise self._mistyped(key, "a number")
        if not 0 < number < math.inf:
            raise self.error(f"{self.key(key)} is {number:g}; it must be positive and finite")
        return float(number)

    @property
    def width(self) -> int:
        """The width of the residual stream."""
        return self.count("embedding_length")

    @property
    def norm_epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def has_tensor(self, name: str) -> bool:
        return self._prefix + name in self._file.tensors

    def tensor(self, name: str) -> Tensor:
        """Returns a tensor that must exist, without checking it or counting it as used."""
        if not self.has_tensor(name):
            raise self.error(
                f"tensor {self._prefix}{name} is missing; download or convert the model again"
            )
        return self._file.tensors[self._prefix + name]

    def matrix(self, name: str, rows: int, columns: int, stack: int = 1) -> Matrix:
        """Returns `name.weight` as a view of the file. A stack has `rows` for each expert."""
        tensor = self._use(f"{name}.weight", (stack, rows, columns))
        return Matrix(tensor.name, tensor.type, columns, tensor.data, stack=stack)

    def matrices(self, fused_name: str, columns: int, **rows: int) -> list[Matrix]:
        """Returns the named matrices, or their parts of `fused_name` if the file has that."""
        if not self.has_tensor(f"{fused_name}.weight"):
            return [self.matrix(name, count, columns) for name, count in rows.items()]
        whole = self.matrix(fused_name, sum(rows.values()), columns)
        return [
            replace(whole, name=f"{whole.name}[{first}:{end}]", data=whole.data[first:end])
            for first, end in pairwise(accumulate(rows.values(), initial=0))
        ]

    def floats(self, name: str, *shape: int) -> Floats:
        """Returns a small tensor, decoded."""
        tensor = self._use(name, shape)
        return gguf.dequantize(tensor.data, tensor.type).reshape(shape)

    def norm(self, name: str, length: int | None = None) -> Norm:
        """Returns the norm whose gain is `name.weight`, by default over the residual stream."""
        return Norm(self.floats(f"{name}.weight", length or self.width), self.norm_epsilon)

    def ignore(self, *prefixes: str) -> None:
        """Lets the tensors whose names start with any of `prefixes` go unused."""
        starts = tuple(self._prefix + prefix for prefix in prefixes)
        self._unused -= {name for name in self._unused if name.startswith(starts)}

    def check_all_used(self) -> None:
        """Refuses a file with a tensor left over, as `forward` would skip part of its model."""
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" (nor for {len(others)} more)" if others else ""
            raise self.error(
                f"the {self._file.architecture} family has no use for tensor {first!r}{more}; "
                "this variant of it is not supported"
            )

    def _stored(self, key: str) -> Any:
        return self._file.metadata.get(self.key(key))

    def _mistyped(self, key: str, expected: str) -> ModelError:
        found = "missing" if self._stored(key) is None else reprlib.repr(self._stored(key))
        return self.error(
            f"{self.key(key)} should be {expected}, but is {found}; "
            "download or convert the model again"
        )

    def _use(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensor(name)
        if tensor.type not in WEIGHT_TYPES:
            supported = ", ".join(type.name for type in WEIGHT_TYPES)
            raise self.error(
                f"tensor {tensor.name} has type {tensor.type.name}; "
                f"choose a file that uses {supported}"
            )
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise self.error(
                f"tensor {tensor.name} has shape {tensor.shape}, but the metadata calls for "
                f"{_trimmed(shape)}; download or convert the model again"
            )
        self._unused.discard(tensor.name)
        return tensor


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drops leading axes of length 1, which the converter writes and llama-quantize does not."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
