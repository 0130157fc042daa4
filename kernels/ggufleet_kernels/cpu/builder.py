"""Collects the phases of a program, and writes the jobs of its matmuls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.formats import FORMATS, Quantized
from ggufleet_kernels.cpu.native.matmul import matmul
from ggufleet_kernels.cpu.native.rows import (
    SPAN,
    TILE,
    Form,
    encode,
    encode_gated,
    encode_normed,
    padded,
    record_bytes,
)
from ggufleet_kernels.cpu.program import Call, Job
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.weights import Activation, Floats, Matrix, Norm

Records = dict[Form, NDArray[np.uint8]]
"""A matmul's inputs as native/rows.py lays them out, in each form that is read."""


@dataclass(frozen=True)
class Rows:
    """The kernel that makes records of some activations: `encode(form, width, out)`."""

    encode: Callable[..., Call]

    @staticmethod
    def plain(values: Floats) -> "Rows":
        return Rows(partial(Call, encode, x=values))

    @staticmethod
    def normed(values: Floats, norm: Norm) -> "Rows":
        gain, epsilon = pad(norm.gain), float(norm.epsilon)
        return Rows(partial(Call, encode_normed, x=values, gain=gain, epsilon=epsilon))

    @staticmethod
    def gated(gate: Floats, up: Floats, activation: Activation | Literal["sigmoid"]) -> "Rows":
        return Rows(partial(Call, encode_gated, activation, gate=gate, up=up))


@dataclass(frozen=True)
class Matmul:
    """`out = base + weight @ inputs * scale`, where `base` is one row for all, or `out` itself."""

    weight: Matrix
    out: Floats
    base: Floats | None = None
    scale: float = 1.0


class Builder:
    """Builds the phases of one program, which runs on up to `rows` rows at a time."""

    def __init__(self, storage: Storage, rows: int) -> None:
        self.storage, self.rows = storage, rows
        self.phases: list[list[Job]] = []

    def phase(self, *jobs: Job) -> None:
        """Adds jobs that run together, once those added before are done."""
        self.phases.append(list(jobs))

    def activations(self, name: str, width: int) -> Floats:
        return self.storage.activations(name, self.rows, width)

    def zeros(self, width: int) -> Floats:
        return self.storage.array("zeros", np.float32, padded(width))

    def form(self, weight: Matrix) -> Form:
        """Returns that of the records that the weight multiplies."""
        return self.storage.rounding if isinstance(FORMATS[weight.type], Quantized) else Form.FLOATS

    def records(self, name: str, rows: int, weights: Iterable[Matrix]) -> Records:
        """Returns room for the records of `rows` rows, in each form that the weights read."""
        spans = {self.form(weight): padded(weight.columns) // SPAN for weight in weights}
        return {
            form: self.storage.array(name, np.uint8, rows, count, record_bytes(form))
            for form, count in spans.items()
        }

    def encode(self, inputs: Rows, *weights: Matrix) -> Records:
        """Adds the phase that encodes the inputs for these weights.

        The records last until the next inputs of the same width are encoded.
        """
        records, width = self.records("records", self.rows, weights), weights[0].columns
        self.phase(*(Job(inputs.encode(form, width=width, out=records[form])) for form in records))
        return records

    def matmul_job(self, records: Records, each: Matmul) -> Job:
        weight, weights = each.weight, self.storage.weights[each.weight]
        base = self.zeros(weight.rows) if each.base is None else each.base
        call = Call(
            matmul,
            weight.type,
            self.form(weight),
            weights=weights,
            blocks=weights.shape[1],
            inputs=records[self.form(weight)],
            scale=float(each.scale),
            base=base,
            base_stride=base.strides[0] // 4 if base.ndim == 2 else 0,
            out=each.out,
            out_stride=each.out.strides[0] // 4,
        )
        return Job(call, len(weights), TILE)

    def matmul(self, inputs: Rows, *matmuls: Matmul) -> None:
        """Adds two phases: one to encode the inputs, and one for all the matmuls."""
        records = self.encode(inputs, *(each.weight for each in matmuls))
        self.phase(*(self.matmul_job(records, each) for each in matmuls))


def pad(vectors: Floats) -> Floats:
    """Returns a copy whose last axis zeros pad to whole spans."""
    *others, width = vectors.shape
    copy = np.zeros((*others, padded(width)), np.float32)
    copy[..., :width] = vectors
    return copy
