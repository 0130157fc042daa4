"""The instruction sets, and the few operations that differ between them.

Each of those operations is exact, and everything else is the same arithmetic in wider or narrower
vectors. So all the sets that have a fused multiply-add give the same bits.
"""

import ctypes
import functools
import operator
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llvmlite import binding as llvm  # type: ignore[import-untyped]

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.native.ir import BOOL, F16, F32, I8, I16, I32, I64, VOID, Code, Value

# Processors' own prefetchers stop at the end of each page, so the matmul asks for each line of
# weights: so many bytes ahead, and into which level of the cache.
_PREFETCHES = ((8192, 1),)
# A busy Zen 4 core seems to drop prefetches, and reads a third more if it is asked three times.
# A Xeon would read 5 to 10% less.
_PREFETCHES_BY_PROCESSOR = {"znver4": ((12288, 2), (8192, 2), (4096, 2))}


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str  # as LLVM's target triples begin
    lanes: int  # of 32 bits, in a register
    features: tuple[str, ...] = ()  # as LLVM names them. The compiler may use no others.
    prefetches: tuple[tuple[int, int], ...] = _PREFETCHES

    @property
    def dot_chains(self) -> int:
        """How many `dot`s to interleave. With VNNI, each instruction of one waits for the last."""
        return 2 if "avx512vnni" in self.features else 1

    def dot(self, codes: Sequence[Value], bits: int, inputs: Value, input_sum: Value) -> Value:
        """Returns, as floats, the dot product of each lane's bytes in `codes` with `inputs`.

        Codes of 8 bits are signed, and narrower ones are not. Inputs are from -127 to 127.
        """
        code, words = inputs.code, I32 * self.lanes
        pairs = [(a, code.value(inputs.load(I32, i), words)) for i, a in enumerate(codes)]
        total = code.value(0, words)
        if "dotprod" in self.features:
            for a, b in pairs:
                total = code.call("llvm.aarch64.neon.sdot", words, total, a.view(I8), b.view(I8))
        elif bits < 8:
            return self._unsigned_dot(pairs, bits)
        elif self.name == "avx2":  # the code's sign moves to the input
            for a, b in pairs:
                total += self._add_pairs(self._multiply_pairs(_signed(a, a), _signed(b, a)))
        else:
            lifted = self._unsigned_dot([(a ^ 0x80808080, b) for a, b in pairs], bits)
            return input_sum.fma(-128, lifted)
        return total.to(F32)

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        """Replace each byte of `nibbles` with that entry of a table of up to 16."""
        code, indices = nibbles.code, nibbles.view(I8)
        entries = code.vector(I8, [*table, *[0] * (16 - len(table))] * (self.lanes // 4))
        if "avx2" in self.features:
            return code.call(self._x86("pshuf.b"), indices.type, entries, indices).view(I32)
        if self.architecture == "aarch64":
            return code.call("llvm.aarch64.neon.tbl1", indices.type, entries, indices).view(I32)
        found = entries
        for index, entry in enumerate(table):
            found = (indices < index).where(found, entry)
        return found.view(I32)

    def gather(self, table: Value, indices: Value) -> Value:
        """Reads, in each lane, the 32-bit word of `table` at that lane's index."""
        code, words = table.code, indices.type
        found = code.value(0, words)
        if "avx2" not in self.features:
            for lane in range(self.lanes):
                word = table.load(I32, indices.lane(lane).to(I64))
                found = code.emit(words, f"insertelement {found}, {word}, i32 {lane}")
            return found
        if self.lanes == 8:
            name, every, size = "avx2.gather.d.d.256", code.value(-1, words), code.value(4, I8)
        else:
            name = "avx512.mask.gather.dpi.512"
            every, size = code.value(1, BOOL * 16), code.value(4, I32)
        return code.call(f"llvm.x86.{name}", words, found, table, indices, every, size)

    def from_fp16(self, bits: Value) -> Value:
        """Converts fp16, given as its 16 bits, to float32."""
        if self._converts_fp16:
            return bits.view(F16).to(F32)
        wide = bits.to(I32)
        size = (wide & 0x7FFF) << 13
        finite = (size.view(F32) * 2.0**112).view(I32)
        return ((size < 0x7C00 << 13).where(finite, size | 0x7F800000) | wide & 1 << 31).view(F32)

    def to_fp16(self, floats: Value) -> Value:
        """Rounds float32 to the nearest fp16, and returns its 16 bits."""
        if self._converts_fp16:
            return floats.to(F16).view(I16)
        size = floats.view(I32) & 0x7FFFFFFF
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13).at_most(0x7C00)
        subnormal = (size.view(F32) + 0.5).view(I32) & 0x7FF  # the addition does the rounding
        fp16 = (size <= 0x7F800000).where((size < 113 << 23).where(subnormal, normal), 0x7E00)
        return (fp16 | floats.view(I32) >> 16 & 0x8000).to(I16)

    def pause(self, code: Code) -> None:
        """Tell the processor that this is a loop that waits."""
        if self.architecture == "x86_64":
            code.call("llvm.x86.sse2.pause", VOID)

    @property
    def _converts_fp16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    def _unsigned_dot(self, pairs: list[tuple[Value, Value]], bits: int) -> Value:
        code = pairs[0][0].code
        total = code.value(0, I32 * self.lanes)
        if "avx512vnni" in self.features:
            for a, b in pairs:
                total = code.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, a, b)
        elif bits == 8:  # two whole products would overflow 16 bits, so nibbles go apart
            low, high = (
                self._unsigned_dot([(a >> shift & 0x0F0F0F0F, b) for a, b in pairs], 4)
                for shift in (0, 4)
            )
            return high.fma(16, low)
        else:  # products are added in 16 bits for as long as they fit
            shorts = [self._multiply_pairs(a, b) for a, b in pairs]
            fit = 0x7FFF // (2 * 127 * (2**bits - 1))
            for first in range(0, len(shorts), fit):
                total += self._add_pairs(functools.reduce(operator.add, shorts[first:][:fit]))
        return total.to(F32)

    def _multiply_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Multiply bytes, and add neighbours into 16 bits."""
        if "avx2" in self.features:
            shorts = I16 * (2 * self.lanes)
            return signed.code.call(
                self._x86("pmadd.ub.sw"), shorts, unsigned.view(I8), signed.view(I8)
            )
        a, b = unsigned.view(I16), signed.view(I16)
        return (a & 0xFF) * (b << 8).shift_signed(8) + (a >> 8) * b.shift_signed(8)

    def _add_pairs(self, shorts: Value) -> Value:
        """Add neighbours into 32 bits."""
        if "avx2" in self.features:
            ones = shorts.code.value(1, shorts.type)
            return shorts.code.call(self._x86("pmadd.wd"), I32 * self.lanes, shorts, ones)
        words = shorts.view(I32)
        return (words << 16).shift_signed(16) + words.shift_signed(16)

    def _x86(self, operation: str) -> str:
        if self.lanes == 8:
            return f"llvm.x86.avx2.{operation}"
        respelled = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d"}
        return f"llvm.x86.avx512.{respelled.get(operation, operation)}.512"


_AT_HWCAP, _ASIMDDP = 16, 1 << 20  # how Linux tells of Arm's dot products

_AVX2 = "avx2", "fma", "f16c"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"

INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512-vnni", "x86_64", 16, (*_AVX512, "avx512vnni")),
    InstructionSet("avx512", "x86_64", 16, _AVX512),
    InstructionSet("avx2", "x86_64", 8, _AVX2),
    InstructionSet("portable", "x86_64", 4),
    InstructionSet("neon-dotprod", "aarch64", 4, ("dotprod",)),
    InstructionSet("portable", "aarch64", 4),
)


def usable_instruction_sets() -> list[InstructionSet]:
    """Returns the sets that this processor and its operating system can run, fastest first."""
    architecture = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    if architecture == "aarch64":  # LLVM does not look for this feature. All Macs have it.
        present = {"dotprod": sys.platform == "darwin" or _hardware_capabilities() & _ASIMDDP}
    else:
        present = llvm.get_host_cpu_features()
    prefetches = _PREFETCHES_BY_PROCESSOR.get(llvm.get_host_cpu_name(), _PREFETCHES)
    return [
        replace(candidate, prefetches=prefetches)
        for candidate in INSTRUCTION_SETS
        if candidate.architecture == architecture and all(map(present.get, candidate.features))
    ]


def choose_instruction_set(name: str | None) -> InstructionSet:
    """Returns the set with this name or else GGUFLEET_INSTRUCTIONS, and by default the fastest."""
    name = name or os.environ.get("GGUFLEET_INSTRUCTIONS") or None
    usable = usable_instruction_sets()
    if not usable:
        raise DeviceError("the CPU back end needs an x86-64 or a 64-bit Arm processor")
    for candidate in usable:
        if name in (None, candidate.name):
            return candidate
    names = ", ".join(candidate.name for candidate in usable)
    raise DeviceError(
        f"this processor cannot run {name!r} instructions; set GGUFLEET_INSTRUCTIONS to one of "
        f"{names}"
    )


def _hardware_capabilities() -> int:
    return int(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)))


def _signed(words: Value, signs: Value) -> Value:
    """Multiplies each byte of `words` by the sign of that byte of `signs`."""
    return words.code.call("llvm.x86.avx2.psign.b", I8 * 32, words.view(I8), signs.view(I8))
