"""The calls into LLVM, and what it takes to make them safely from any thread.

llvmlite lets one thread into LLVM at a time, because modules may share a context. Here each has its
own, so the two long calls go around that lock.
"""

import ctypes
import functools
import weakref

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from tedsl.support import forks
from tedsl.target import Target


@functools.cache
def _initialise(options: tuple[str, ...]) -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in options:
        llvm.set_option("tedsl", option)


def target_machine(target: Target, level: int = 2) -> llvm.TargetMachine:
    """Where a CPU's name would bring in features of its own, it only steers tuning.

    The code then uses exactly `target.features`, which is what a call is checked against.
    """
    architecture = target.architecture
    _initialise(architecture.llvm_options)
    cpu, features = architecture.baseline_cpu, target.llvm_features
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small")


def parse(source: str | bytes, context: llvm.ContextRef) -> llvm.ModuleRef:
    """In cyclic garbage the context could be freed first, and freeing the module would crash."""
    read = llvm.parse_assembly if isinstance(source, str) else llvm.parse_bitcode
    module = read(source, context)
    weakref.finalize(module, id, context).atexit = False
    return module


def optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    with forks.held_off():
        ffi.lib.LLVMPY_RunNewModulePassManager._cfn(manager, module, passes)
    # llvmlite's own `close` finds an empty `_dispose` first, and leaks 70 KB a build.
    NewPassManager._dispose(manager)
    manager.detach()


def emit(module: llvm.ModuleRef, machine: llvm.TargetMachine, as_object: bool) -> bytes:
    """The module as an object or as assembly. It is changed on the way."""
    with ffi.OutputString() as error, forks.held_off():
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, as_object, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
