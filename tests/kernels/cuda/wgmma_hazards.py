"""Finds the instructions that touch a register of a `wgmma` that may still be running.

A `wgmma` (HGMMA in SASS) runs on after it is issued. Until it has been waited for, nothing may
overwrite the registers of its A operand, or use those of its accumulators. When ptxas is short of
registers it can break that rule without a warning.

The scan takes both sides of every branch, so it may report a path that no run takes. It does not
look at shared memory or at the descriptors' uniform registers.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_LABEL = re.compile(r"\s*(\S+):$")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s*(@\S+ +)?([\w.]+) *(.*?) *;")
_REGISTER = re.compile(r"\bR(\d+)")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_TARGET = re.compile(r"`\((.+)\)")
_MOST_PENDING = 64  # committed groups: more than a wait can leave running


class Instruction(NamedTuple):
    address: str
    guarded: bool  # by a predicate
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.address}: {self.opcode} {', '.join(self.operands)}"

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


class Hazard(NamedTuple):
    kind: str
    wgmma: str
    culprit: str


def find_nvdisasm() -> Path | None:
    """The program in NVIDIA's wheel, if that is installed."""
    try:
        files = metadata.files("nvidia-cuda-nvdisasm")
    except metadata.PackageNotFoundError:
        return None
    return next(Path(file.locate()) for file in files if file.name == "nvdisasm")


def disassemble(nvdisasm: Path, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [nvdisasm, "--print-code", "--no-dataflow", file.name]
        return subprocess.check_output(command, text=True)


def find_hazards(listing: str) -> list[Hazard]:
    """`listing` is nvdisasm's. One with no HGMMA is refused, lest a new syntax pass unread."""
    code, labels = _parse(listing)
    wgmmas = [at for at, instruction in enumerate(code) if instruction.name == "HGMMA"]
    if not wgmmas:
        raise ValueError("the listing has no HGMMA")
    return [
        Hazard(kind, str(code[start]), str(code[at]))
        for start in wgmmas
        for at in sorted(set(_until_waited_for(start, code, labels)))
        if (kind := _conflict(code[start], code[at]))
    ]


def _parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    code, labels = [], {}
    for line in listing.splitlines():
        if match := _INSTRUCTION.match(line):
            address, guard, opcode, operands = match.groups()
            code.append(Instruction(address, bool(guard), opcode, tuple(operands.split(", "))))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(code)
    return code, labels


def _until_waited_for(start: int, code: list[Instruction], labels: dict[str, int]) -> Iterator[int]:
    """The places that can be reached while the HGMMA at `start` runs."""
    # A state is a place, and how many groups have been committed, from that HGMMA's own onwards.
    states, seen = [(start + 1, int(_commits(code[start])))], set()
    while states:
        at, groups = state = states.pop()
        if state in seen or at == len(code) or _waits_for(code[at], groups):
            continue
        seen.add(state)
        yield at
        groups = min(groups + _commits(code[at]), _MOST_PENDING)
        states += [(following, groups) for following in _successors(at, code[at], labels)]


def _commits(instruction: Instruction) -> bool:
    return instruction.name == "HGMMA" and instruction.operands[-1] == "gsb0"


def _waits_for(instruction: Instruction, groups: int) -> bool:
    """Whether it waits for the oldest of so many groups. Its operand is how many may run on."""
    is_wait = instruction.opcode == "WARPGROUP.DEPBAR.LE" and not instruction.guarded
    return is_wait and groups > int(instruction.operands[1], 16)


def _successors(at: int, instruction: Instruction, labels: dict[str, int]) -> list[int]:
    name = instruction.name
    if name in ("BRX", "BRXU", "JMP", "JMX", "JMXU"):
        raise ValueError(f"cannot follow {instruction}")
    targets = []
    if name in ("BRA", "CALL"):
        targets.append(labels[_TARGET.search(instruction.operands[-1])[1]])
    # A call leads to the next instruction as well, so a return need lead nowhere.
    leaves = instruction.opcode == "BRA" or name in ("EXIT", "RET")
    conditional = instruction.guarded or len(instruction.operands) > 1
    return targets if leaves and not conditional else [*targets, at + 1]


def _conflict(wgmma: Instruction, other: Instruction) -> str | None:
    a, accumulators = _a_operand(wgmma), _accumulators(wgmma)
    if other.name == "HGMMA":
        written = _accumulators(other)
        # Those that add to the very same accumulators run in order.
        used = _a_operand(other) | (written if written != accumulators else set())
    else:
        # A vector is named by its first register. It has at most four and is aligned to its size,
        # so it lies wholly inside an HGMMA's operand or wholly outside.
        written, used = _registers(_destination(other), 1), set()
        used.update(map(int, _REGISTER.findall(" ".join(other.operands))))
    if used & accumulators:
        return "accumulator used"
    return "A overwritten" if written & a else None


def _destination(instruction: Instruction) -> str:
    """The first operand, or the second after a predicate, as in `SHFL.BFLY PT, R4, ...`."""
    first, *others = instruction.operands
    return others[0] if others and _PREDICATE.fullmatch(first) else first


def _a_operand(wgmma: Instruction) -> set[int]:
    return _registers(wgmma.operands[1], 4)


def _accumulators(wgmma: Instruction) -> set[int]:
    columns, bits = re.match(r"HGMMA\.64x(\d+)x\d+\.F(\d+)", wgmma.opcode).groups()
    return _registers(wgmma.operands[0], int(columns) * int(bits) // 64)


def _registers(operand: str, count: int) -> set[int]:
    """`count` from that one on. An address, a descriptor and RZ give none."""
    match = _REGISTER.match(operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()
