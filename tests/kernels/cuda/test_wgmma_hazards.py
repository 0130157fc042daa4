"""The scan that test_compile.py relies on finds each kind of hazard, and passes sound code."""

import pytest

from tests.kernels.cuda.wgmma_hazards import find_hazards

# Its accumulators are R24 to R31, and its A operand R4 to R7.
ISSUE = "HGMMA.64x16x16.F32 R24, R4, gdesc[UR4], R24"
COMMIT = f"{ISSUE}, gsb0"
COMMIT_NEXT = "HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
FROM_SHARED = "HGMMA.64x16x16.F32 R24, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WAIT_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE_A, READ_SUM = "MOV R7, R0", "FADD R0, R1, -R31.reuse"

# An arrow marks the instruction at fault.
OVERWRITING_A = {
    "at once": [COMMIT, f"-> {WRITE_A}", WAIT],
    "by a vector": [COMMIT, "-> LDS.128 R4, [R0]", WAIT],
    "beside a predicate": [COMMIT, "-> SHFL.BFLY PT, R5, R0, 0x1, 0x1f", WAIT],
    "by a wgmma": [ISSUE, "-> HGMMA.64x8x16.F32 R4, gdesc[UR4], R4, gsb0", WAIT],
    "never committed": [ISSUE, WAIT, f"-> {WRITE_A}"],
    "left running": [COMMIT, WAIT_BUT_ONE, f"-> {WRITE_A}", WAIT],
    "in the same group": [ISSUE, COMMIT_NEXT, WAIT_BUT_ONE, f"-> {WRITE_A}", WAIT],
    "next time round": ["top:", f"-> {WRITE_A}", COMMIT, "@P0 BRA `(top)", WAIT],
    "in a call": [COMMIT, "CALL.REL.NOINC `(f)", WAIT, "EXIT", "f:", f"-> {WRITE_A}", "RET R2"],
}
USING_ACCUMULATORS = {
    "read": [COMMIT, f"-> {READ_SUM}", WAIT],
    "written": [COMMIT, "-> CS2R R30, SRZ", WAIT],
    "spilled": [FROM_SHARED, "-> STL.64 [R1+0x8], R24", WAIT],
    "as an A operand": [ISSUE, "-> HGMMA.64x16x16.F32 R40, R28, gdesc[UR4], R40, gsb0", WAIT],
    "in part": [ISSUE, "-> HGMMA.64x16x16.F32 R28, gdesc[UR4], R28, gsb0", WAIT],
    "if a wait is skipped": [COMMIT, f"@P0 {WAIT}", f"-> {READ_SUM}"],
    "if a branch is taken": [COMMIT, "@P0 BRA `(end)", WAIT, "end:", f"-> {READ_SUM}"],
    "if it is not": [COMMIT, "BRA.DIV UR4, `(end)", f"-> {READ_SUM}", "end:", WAIT],
    "after a guarded exit": [COMMIT, "@P0 EXIT", f"-> {READ_SUM}"],
}
SOUND = {
    "two in turn": [
        *("top:", WRITE_A, COMMIT, WAIT_BUT_ONE),
        *("MOV R8, R0", COMMIT_NEXT, WAIT_BUT_ONE, "@P0 BRA `(top)"),
        *(WAIT, READ_SUM),
    ],
    "neighbours": [COMMIT, "MOV R3, R23", "MOV R8, R32", "UMOV UR24, UR4", WAIT],
    "A only read": [COMMIT, "MOV R0, R4", "STS [R4], R5", WAIT],
    "A in shared memory": [FROM_SHARED, "MOV R4, R0", WAIT, READ_SUM],
    "jumped over": [COMMIT, "BRA `(end)", READ_SUM, "end:", WAIT],
    "after an exit": [COMMIT, "EXIT", READ_SUM],
}


def listing(lines):
    """As nvdisasm prints them, but with each line's index for its address."""
    return "\n".join(
        line if line.endswith(":") else f"    /*{at:04x}*/    {line.removeprefix('-> ')} ;"
        for at, line in enumerate(lines)
    )


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        pytest.param(kind, lines, id=f"{kind}: {name}")
        for kind, cases in (
            ("A overwritten", OVERWRITING_A),
            ("accumulator used", USING_ACCUMULATORS),
        )
        for name, lines in cases.items()
    ],
)
def test_a_hazard_is_found(kind, lines):
    (culprit,) = (f"{at:04x}: {line[3:]}" for at, line in enumerate(lines) if line[:2] == "->")
    assert [(x.kind, x.culprit) for x in find_hazards(listing(lines))] == [(kind, culprit)]


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_passes(name):
    assert find_hazards(listing(SOUND[name])) == []


@pytest.mark.parametrize(
    ("lines", "message"), [([WRITE_A], "no HGMMA"), ([COMMIT, "BRX R2 -0x20"], "cannot follow")]
)
def test_what_cannot_be_scanned_is_refused(lines, message):
    with pytest.raises(ValueError, match=message):
        find_hazards(listing(lines))
