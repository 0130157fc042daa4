"""The weight types: how a matrix is laid out in memory, and one small decoder for each type.

A matrix is cut into panels of 32 rows. Within a panel, the rows' blocks are interleaved a field at
a time, and a field is a 32-bit word or a narrower scale. So a vector load gives one field of
several rows, each lane works on a row of its own, and nothing is ever summed across lanes. The
bytes are the file's, only in another order: the IQ1, IQ2 and IQ3 types keep their indices, and
their decoders gather from the grid.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.ir import F32, I8, I16, I32, Value
from ggufleet_kernels.grids import Grid, grid_of

PANEL_ROWS = 32

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_MXFP4_CODES = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


@dataclass(frozen=True)
class Block:
    """One block of some of a panel's rows, with a lane for each. Offsets are as in the file."""

    instructions: InstructionSet
    address: Value
    row: Value  # the first
    rows: int

    def word(self, offset: int) -> Value:
        return (self.address + offset * PANEL_ROWS).load(I32 * self.rows, self.row)

    def short(self, offset: int) -> Value:
        return (self.address + offset * PANEL_ROWS).load(I16 * self.rows, self.row)

    def fp16(self, offset: int) -> Value:
        return self.instructions.from_fp16(self.short(offset))

    def byte(self, offset: int) -> Value:
        return _byte(self.word(offset & ~3), offset & 3)

    def lone_byte(self, offset: int) -> Value:
        """A byte that is a field of its own."""
        return (self.address + offset * PANEL_ROWS).load(I8 * self.rows, self.row).to(I32) & 0xFF

    def field(self, offset: int, bits: int, index: int) -> Value:
        """One of the fields of `bits` bits that fill the words from `offset`, from the low end."""
        word, shift = divmod(index * bits, 32)
        return self.word(offset + 4 * word) >> shift & (1 << bits) - 1

    def bits(self, offset: int, length: int, shift: int, bits: int) -> list[Value]:
        """Returns words that hold `bits` bits, from `shift` up, of each of `length` bytes."""
        return [_bits(self.word(at), shift, bits) for at in range(offset, offset + length, 4)]

    def nibbles(self, offset: int) -> list[Value]:
        """Returns the low nibbles of 16 bytes, then the high ones."""
        return self.bits(offset, 16, 0, 4) + self.bits(offset, 16, 4, 4)


@dataclass(frozen=True)
class Group:
    """16 or 32 consecutive weights of each row. A weight is `scale * code + offset`."""

    codes: list[Value]  # words of four bytes, which are signed only if codes have 8 bits
    scale: Value
    offset: Value | None = None


@dataclass(frozen=True)
class Format:
    columns: int  # in a block
    size: int  # of a block, in bytes
    shorts: range  # the bytes of a block that are 16-bit fields
    lone_bytes: int = field(default=0, kw_only=True)  # 8-bit fields at its start; the rest is words


@dataclass(frozen=True)
class Floating(Format):
    column: Callable[[Block, int], Value]


@dataclass(frozen=True)
class Quantized(Format):
    bits: int  # in a code
    groups: Callable[[Block], Iterator[Group]]


def _bits(word: Value, shift: int, bits: int) -> Value:
    return word >> shift & ((1 << bits) - 1) * 0x01010101


def _byte(word: Value, index: int) -> Value:
    return word >> 8 * index & 0xFF


def _joined(low: list[Value], high: list[Value], shift: int) -> list[Value]:
    return [a | b << shift for a, b in zip(low, high, strict=True)]


def _centred(codes: list[Value], scale: Value, zero: int) -> Group:
    return Group(codes, scale, scale * -zero)


def _five_bits(block: Block, offset: int) -> list[Value]:
    """Joins a word of fifth bits to the nibbles after it. Multiplying spreads bits over bytes."""
    fifths = [(block.word(offset) >> 4 * i & 15) * 0x00204081 & 0x01010101 for i in range(8)]
    return _joined(block.nibbles(offset + 4), fifths, 4)


def _levels(block: Block, offset: int, scale: Value) -> Group:
    return Group([block.instructions.look_up(_IQ4_LEVELS, n) for n in block.nibbles(offset)], scale)


def _q8_0(block: Block) -> Iterator[Group]:
    yield Group(block.bits(2, 32, 0, 8), block.fp16(0))


def _q4_0(block: Block) -> Iterator[Group]:
    yield _centred(block.nibbles(2), block.fp16(0), 8)


def _q4_1(block: Block) -> Iterator[Group]:
    yield Group(block.nibbles(4), block.fp16(0), block.fp16(2))


def _q5_0(block: Block) -> Iterator[Group]:
    yield _centred(_five_bits(block, 2), block.fp16(0), 16)


def _q5_1(block: Block) -> Iterator[Group]:
    yield Group(_five_bits(block, 4), block.fp16(0), block.fp16(2))


def _iq4_nl(block: Block) -> Iterator[Group]:
    yield _levels(block, 2, block.fp16(0))


def _iq4_xs(block: Block) -> Iterator[Group]:
    unit, high = block.fp16(0), block.short(2).to(I32)
    for i in range(8):
        steps = block.word(4) >> 4 * i & 15 | (high >> 2 * i & 3) << 4
        yield _levels(block, 8 + 16 * i, unit * (steps - 32).to(F32))


def _two_bits(block: Block, offset: int, group: int) -> list[Value]:
    """The K types keep four runs of 32 codes in the same 32 bytes."""
    return block.bits(offset + group // 8 * 32 + group % 2 * 16, 16, group % 8 // 2 * 2, 2)


def _q2_k(block: Block) -> Iterator[Group]:
    unit, offset_unit = block.fp16(80), block.fp16(82) * -1
    for i in range(16):
        steps = block.byte(i)
        scale, offset = unit * (steps & 15).to(F32), offset_unit * (steps >> 4).to(F32)
        yield Group(_two_bits(block, 16, i), scale, offset)


def _q3_k(block: Block) -> Iterator[Group]:
    unit = block.fp16(108)
    for i in range(16):
        low = block.byte(96 + i % 8) >> i // 8 * 4 & 15
        high = block.byte(104 + i % 4) >> i // 4 * 2 & 3
        codes = _joined(_two_bits(block, 32, i), block.bits(i % 2 * 16, 16, i // 2, 1), 2)
        yield _centred(codes, unit * ((low | high << 4) - 32).to(F32), 4)


def _q4_k(block: Block, fifth_bits: bool = False) -> Iterator[Group]:
    unit, offset_unit = block.fp16(0), block.fp16(2) * -1
    # Eight scales and eight offsets have 6 bits each. Those of the last four groups are in pieces.
    scales, offsets = (
        [_bits(first, 0, 6), _bits(block.word(12), shift, 4) | _bits(first, 6, 2) << 4]
        for first, shift in ((block.word(4), 0), (block.word(8), 4))
    )
    for i in range(8):
        codes = block.bits((48 if fifth_bits else 16) + i // 2 * 32, 32, i % 2 * 4, 4)
        if fifth_bits:
            codes = _joined(codes, block.bits(16, 32, i, 1), 4)
        scale, offset = (_byte(words[i // 4], i % 4).to(F32) for words in (scales, offsets))
        yield Group(codes, unit * scale, offset_unit * offset)


def _q6_k(block: Block) -> Iterator[Group]:
    unit = block.fp16(208)
    for i in range(16):
        low = block.bits(i // 8 * 64 + i % 4 * 16, 16, i % 8 // 4 * 4, 4)
        steps = (block.word(192 + i // 4 * 4) << 24 - i % 4 * 8).shift_signed(24)
        yield _centred(_joined(low, _two_bits(block, 128, i), 4), unit * steps.to(F32), 32)


def _mxfp4(block: Block) -> Iterator[Group]:
    scale = (block.lone_byte(0) << 23).view(F32) * 0.5  # 2^-128, from an exponent of 0, becomes 0
    codes = [block.instructions.look_up(_MXFP4_CODES, word) for word in block.nibbles(1)]
    yield _centred(codes, scale, 12)


def _gather(block: Block, table: NDArray[np.integer], entries: Iterable[Value]) -> list[Value]:
    """For each of `entries`, that row of a table with four bytes a row."""
    address = block.address.code.table(
        np.ascontiguousarray(table, np.uint8).view("<u4").ravel().tolist()
    )
    return [block.instructions.gather(address, entry) for entry in entries]


def _ranks(block: Block, grid: Grid, entries: Iterable[Value]) -> list[Value]:
    """Two words of ranks for each entry of eight weights. As nibbles, they take one gather."""
    words = _gather(block, grid.ranks[:, :4] | grid.ranks[:, 4:] << 4, entries)
    return [_bits(word, shift, 4) for word in words for shift in (0, 4)]


def _signed_grid(
    block: Block, kind: Kind, entries: Iterable[Value], signs: Value, scale: Value
) -> Group:
    """The weights of some grid entries. `signs` has a bit for each weight, set for minus."""
    grid = grid_of(kind)
    if grid.ranks.shape[1] == 4:
        magnitudes = _gather(block, np.array(grid.levels)[grid.ranks], entries)
    else:
        ranks = _ranks(block, grid, entries)
        magnitudes = [block.instructions.look_up(grid.levels, word) for word in ranks]

    # Unsigned codes multiply faster, so they count from the most negative weight.
    zero, codes, places = grid.levels[-1], [], range(4 * block.rows)
    for i, word in enumerate(magnitudes):
        sign_bytes = signs.view(I8).pick(place // 4 * 4 + i // 2 for place in places)
        sign_bits = signs.code.vector(I8, [1 << i % 2 * 4 + place % 4 for place in places])
        sizes = word.view(I8)
        codes.append(((sign_bytes & sign_bits).equals(0).where(sizes, sizes * -1) + zero).view(I32))
    return _centred(codes, scale, zero)


def _even_signs(sevens: Value) -> Value:
    """Give each byte of seven signs an eighth, which makes its count of minuses even."""
    parity = sevens ^ sevens << 4 & 0xF0F0F0F0
    parity ^= parity << 2
    parity ^= parity << 1
    return sevens | parity & 0x80808080


def _word_signs(word: Value) -> Value:
    """The 32 signs that a word's low 28 bits stand for."""
    pairs = word & 0x3FFF | word << 2 & 0x3FFF0000
    return _even_signs(pairs & 0x007F007F | pairs << 1 & 0x7F007F00)


def _odd(unit: Value, steps: Value) -> Value:
    return unit * (steps * 2 + 1).to(F32)


def _iq3_s(block: Block) -> Iterator[Group]:
    unit = block.fp16(0)
    for i in range(8):
        entries = (
            block.field(2, 8, j) | block.field(66, 1, j) << 8 for j in range(8 * i, 8 * i + 8)
        )
        scale = _odd(unit, block.field(106, 4, i))
        yield _signed_grid(block, Kind.IQ3_S, entries, block.word(74 + 4 * i), scale)


def _iq3_xxs(block: Block) -> Iterator[Group]:
    unit = block.fp16(0) / 4
    for i in range(8):
        entries, word = (block.field(2 + 8 * i, 8, j) for j in range(8)), block.word(66 + 4 * i)
        yield _signed_grid(block, Kind.IQ3_XXS, entries, _word_signs(word), _odd(unit, word >> 28))


def _iq2_s(block: Block) -> Iterator[Group]:
    unit = block.fp16(0) / 8
    for i in range(16):
        entries = (block.field(2, 8, j) | block.field(66, 2, j) << 8 for j in (2 * i, 2 * i + 1))
        scale = _odd(unit, block.field(74, 4, i))
        yield _signed_grid(block, Kind.IQ2_S, entries, block.field(34, 16, i), scale)


def _iq2_xs(block: Block) -> Iterator[Group]:
    unit = block.fp16(0) / 8
    for i in range(16):
        word, scale = block.word(2 + 4 * i), _odd(unit, block.field(66, 4, i))
        signs = _even_signs(word >> 9 & 0x7F | word >> 17 & 0x7F00)
        yield _signed_grid(block, Kind.IQ2_XS, (word & 511, word >> 16 & 511), signs, scale)


def _iq2_xxs(block: Block) -> Iterator[Group]:
    unit = block.fp16(0) / 8
    for i in range(8):
        entries, word = (block.field(2 + 8 * i, 8, j) for j in range(4)), block.word(6 + 8 * i)
        yield _signed_grid(block, Kind.IQ2_XXS, entries, _word_signs(word), _odd(unit, word >> 28))


def _iq1_s(block: Block) -> Iterator[Group]:
    """A weight is `scale * (rank - 1 + delta)`, where delta is an eighth with a sign."""
    unit, grid = block.fp16(0), grid_of(Kind.IQ1_S)
    for i in range(8):
        run = block.field(34, 16, i)
        entries = (block.field(2 + 4 * i, 8, j) | (run >> 3 * j & 7) << 8 for j in range(4))
        scale, zero = _odd(unit, run >> 12 & 7), (run >> 15).to(F32).fma(-1 / 4, 1 / 8 - 1)
        yield Group(_ranks(block, grid, entries), scale, scale * zero)


def _iq1_m(block: Block) -> Iterator[Group]:
    """As IQ1_S, but a group has two deltas. So codes count in eighths, and include them."""
    d = reduce(or_, (block.field(48, 4, 4 * j + 3) << 4 * j for j in range(4)))
    unit, grid = block.instructions.from_fp16(d.to(I16)) / 8, grid_of(Kind.IQ1_M)
    for i in range(16):
        codes = []
        for j in 2 * i, 2 * i + 1:
            high = block.field(32, 4, j)
            delta = ((high << 28).shift_signed(31) ^ -1) & 0x02020202
            entry = block.field(0, 8, j) | (high & 7) << 8
            codes += [ranks << 3 | delta for ranks in _ranks(block, grid, [entry])]
        yield _centred(codes, _odd(unit, block.field(48, 16, i // 4) >> i % 4 * 3 & 7), 9)


def _quantized(
    kind: Kind, shorts: range, bits: int, groups: Callable[[Block], Iterator[Group]]
) -> dict[Kind, Quantized]:
    return {kind: Quantized(*GGML_QUANT_SIZES[kind], shorts, bits, groups)}


FORMATS: dict[Kind, Floating | Quantized] = {
    Kind.F32: Floating(32, 128, range(0), lambda block, i: block.word(4 * i).view(F32)),
    Kind.F16: Floating(32, 64, range(64), lambda block, i: block.fp16(2 * i)),
    Kind.BF16: Floating(32, 64, range(64), lambda b, i: (b.short(2 * i).to(I32) << 16).view(F32)),
    **_quantized(Kind.Q8_0, range(2), 8, _q8_0),
    **_quantized(Kind.Q4_0, range(2), 4, _q4_0),
    **_quantized(Kind.Q4_1, range(4), 4, _q4_1),
    **_quantized(Kind.Q5_0, range(2), 5, _q5_0),
    **_quantized(Kind.Q5_1, range(4), 5, _q5_1),
    **_quantized(Kind.Q2_K, range(80, 84), 2, _q2_k),
    **_quantized(Kind.Q3_K, range(108, 110), 3, _q3_k),
    **_quantized(Kind.Q4_K, range(4), 4, _q4_k),
    **_quantized(Kind.Q5_K, range(4), 5, partial(_q4_k, fifth_bits=True)),
    **_quantized(Kind.Q6_K, range(208, 210), 6, _q6_k),
    **_quantized(Kind.IQ4_NL, range(2), 8, _iq4_nl),
    **_quantized(Kind.IQ4_XS, range(4), 8, _iq4_xs),
    Kind.MXFP4: Quantized(*GGML_QUANT_SIZES[Kind.MXFP4], range(1, 1), 5, _mxfp4, lone_bytes=1),
    **_quantized(Kind.IQ3_S, range(2), 5, _iq3_s),
    **_quantized(Kind.IQ3_XXS, range(2), 7, _iq3_xxs),
    **_quantized(Kind.IQ2_S, range(2), 7, _iq2_s),
    **_quantized(Kind.IQ2_XS, range(2), 7, _iq2_xs),
    **_quantized(Kind.IQ2_XXS, range(2), 7, _iq2_xxs),
    **_quantized(Kind.IQ1_S, range(2), 2, _iq1_s),
    **_quantized(Kind.IQ1_M, range(0), 5, _iq1_m),
}
