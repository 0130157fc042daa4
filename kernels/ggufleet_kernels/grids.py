"""The grids (codebooks) of the IQ1, IQ2 and IQ3 weight types, as the gguf package has them.

A block of such a type stores indices into its grid, and each entry there is 4 or 8 weights. A whole
grid uses only 3 or 8 distinct values, its levels.
"""

import functools
from dataclasses import dataclass

import gguf.quants
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

GRID_TYPES = (
    *(Type.IQ3_S, Type.IQ3_XXS),
    *(Type.IQ2_S, Type.IQ2_XS, Type.IQ2_XXS),
    *(Type.IQ1_S, Type.IQ1_M),
)


@dataclass(frozen=True)
class Grid:
    levels: tuple[int, ...]  # ascending
    ranks: NDArray[np.uint8]  # [entry, weight], each an index into `levels`


@functools.cache
def grid_of(kind: Type) -> Grid:
    quantizer = getattr(gguf.quants, kind.name)
    quantizer.init_grid()
    levels, ranks = np.unique(quantizer.grid, return_inverse=True)
    return Grid(tuple(map(int, levels)), ranks.astype(np.uint8).reshape(quantizer.grid_shape))
