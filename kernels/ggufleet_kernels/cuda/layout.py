"""The sizes of what src/strip.cuh and src/activations.cuh lay out."""

from gguf import GGMLQuantizationType as Type

from ggufleet.errors import DeviceError
from ggufleet_kernels.grids import GRID_TYPES, grid_of
from ggufleet_kernels.weights import Matrix

CHUNK = 128  # columns that a matmul takes at a time
TILE = 128  # outputs that a block makes
PANEL_ROWS = 64

HEADROOM = 32.0
"""Activations that could overflow fp16 are stored divided by this, which makes the limit 2e6.

Small values lose nothing that matters: tensor cores take subnormal fp16 at full precision.
"""

# Bits in a code, and 32-bit words of scales for each 128 weights.
_FORMATS = {
    Type.F32: (16, 0),
    Type.F16: (16, 0),
    Type.BF16: (16, 0),
    Type.Q8_0: (8, 2),
    Type.Q4_0: (4, 2),
    Type.Q4_1: (4, 4),
    Type.Q5_0: (5, 2),
    Type.Q5_1: (5, 4),
    Type.Q2_K: (2, 3),
    Type.Q3_K: (3, 3),
    Type.Q4_K: (4, 3),
    Type.Q5_K: (5, 3),
    Type.Q6_K: (6, 3),
    Type.IQ4_NL: (4, 2),
    Type.IQ4_XS: (4, 2),
    Type.MXFP4: (4, 1),
    Type.IQ3_S: (4, 1),
    Type.IQ3_XXS: (4, 1),
    Type.IQ2_S: (3, 2),
    Type.IQ2_XS: (3, 2),
    Type.IQ2_XXS: (3, 1),
    Type.IQ1_S: (2, 1),
    Type.IQ1_M: (2, 2),
}
TYPES = tuple(_FORMATS)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def chunk_bytes(matrix: Matrix) -> int:
    """Bytes on the device for 128 weights of a row."""
    if matrix.type not in _FORMATS:
        names = ", ".join(kind.name for kind in TYPES)
        raise DeviceError(f"{matrix.name} is {matrix.type.name}; the CUDA kernels take {names}")
    bits, header_words = _FORMATS[matrix.type]
    return CHUNK * bits // 8 + 4 * header_words


def repack_defines(matrix: Matrix) -> dict[str, str | int]:
    """The macros with which src/repack.cu is compiled for this matrix's type."""
    defines: dict[str, str | int] = {
        "FORMAT": matrix.type.name,
        "STRIP_BYTES": 16 * chunk_bytes(matrix),
    }
    if matrix.type in GRID_TYPES:
        digits = grid_of(matrix.type).ranks + ord("0")
        defines["GRID"] = f'"{digits.tobytes().decode()}"'
    return defines


def matrix_bytes(matrix: Matrix) -> int:
    """Its size on the device, where each expert of a stack begins a panel."""
    rows = matrix.stack * round_up(matrix.rows // matrix.stack, PANEL_ROWS)
    return round_up(rows, TILE) * ceil_div(matrix.columns, CHUNK) * chunk_bytes(matrix)


def row_stats_bytes(width: int) -> int:
    return 4 * round_up(ceil_div(width, TILE), 4) + 16
