"""Compiles kernels with the LLVM inside llvmlite, keeps the results on disk, and loads them."""

import functools
import hashlib
import threading
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm  # type: ignore[import-untyped]

from ggufleet import step
from ggufleet_kernels import grids
from ggufleet_kernels.code_cache import cached
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.kernel import Kernel

_lock = threading.Lock()


def address_of(kernel: Kernel, instructions: InstructionSet) -> int:
    """Returns the address of the kernel's machine code, which stays for the process's life."""
    with _lock:
        return _load(kernel, instructions)[0]


def assembly(kernel: Kernel, instructions: InstructionSet) -> str:
    """Returns the kernel's assembly, for any architecture."""
    machine = _machine(instructions)
    text: str = machine.emit_assembly(_optimized(kernel, instructions, machine))
    return text


@functools.cache
def _load(kernel: Kernel, instructions: InstructionSet) -> tuple[int, Any]:
    """Returns the kernel's address, and the LLVM engine that owns its code."""
    name, machine = kernel.function.__name__, _machine(instructions)
    key = kernel, instructions, machine.triple, llvm.llvm_version_info, _sources()
    binary = cached(
        name, repr(key), lambda: machine.emit_object(_optimized(kernel, instructions, machine))
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return engine.get_function_address(name), engine


def _machine(instructions: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    _, system = llvm.get_process_triple().split("-", 1)
    target = llvm.Target.from_triple(f"{instructions.architecture}-{system}")
    features = ",".join(f"+{feature}" for feature in instructions.features)
    return target.create_target_machine(cpu="generic", features=features, opt=2, jit=True)


def _optimized(kernel: Kernel, instructions: InstructionSet, machine: Any) -> Any:
    module = llvm.parse_assembly(kernel.write(instructions).module(kernel.function.__name__))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The kernels are vectorized and unrolled as they are written.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


@functools.cache
def _sources() -> str:
    """Returns a hash of the kernels, and of the modules whose constants they build in."""
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(step.__file__), Path(grids.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
