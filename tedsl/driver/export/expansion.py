"""Writes the code that gives a library its constants.

Winograd's transformed weights are several times as large as the declared ones. A library then
holds the declared ones, and the first call computes the block that the kernel reads.
"""

from collections.abc import Sequence

import numpy as np

from tedsl.backend.abi import TRAILER
from tedsl.backend.compile.compiler import Compiled, Effort
from tedsl.backend.emit.text import Code, Value, for_target
from tedsl.driver.artifact import Artifact, Expansion, Setup
from tedsl.driver.checks import i64, stack_array
from tedsl.driver.export.machine import template
from tedsl.driver.library.manifest import EXPAND_SUFFIX
from tedsl.driver.units.modules import compile_module
from tedsl.errors import LimitError
from tedsl.support.limits import LIBRARY_BYTES
from tedsl.target import Target

CONSTANTS = "tedsl.constants"
# Returns the block that the kernel reads, or null if it cannot be made.
READY = "tedsl.constants_ready"
# On x86-64 such data is addressed with 64 bits, so it may be of any size.
FAR = 'code_model "large", align 64'
_DECLARATION = f"@{CONSTANTS} = external dso_local constant [0 x i8], {FAR}"


def stored_constants(artifact: Artifact) -> np.ndarray:
    """What goes in the file."""
    return artifact.constants[artifact.expansion.sources_start if artifact.expansion else 0 :]


def check_size(artifact: Artifact) -> None:
    target, expansion = artifact.compiled.target, artifact.expansion
    size = stored_constants(artifact).size + (expansion.block_bytes if expansion else 0)
    if size > LIBRARY_BYTES.get((target.architecture.name, target.system.object_format), size):
        raise LimitError(
            f"the constants take {size:,} bytes, more than a library for {target.triple} can hold",
            "quantise the weights, make the largest of them arguments, or run it from Python",
        )


def scratch_bytes(artifact: Artifact) -> int:
    """The workspace that expanding needs, which is never empty; 0 if there is nothing to expand."""
    return max(64, artifact.expansion.workspace_bytes) if artifact.expansion else 0


def setup_modules(artifact: Artifact) -> list[tuple[Compiled, tuple[bytes, ...]]]:
    target, modules = artifact.compiled.target, _modules(artifact.expansion).values()
    return [compile_module(parts, target, (), Effort.SUPPORT) for parts in modules]


def _modules(expansion: Expansion | None) -> dict[str, Sequence[str]]:
    """The parts of each set-up, by its entry. Equal units share one."""
    return {each.entry: each.parts for each in expansion.setups} if expansion else {}


def constants_source(artifact: Artifact) -> str:
    """A module that defines `READY`. It only declares `CONSTANTS` and the set-ups."""
    target, expansion = artifact.compiled.target, artifact.expansion
    if expansion is None:
        text = f"define ptr @{READY}() #0 {{ ret ptr @{CONSTANTS} }}"
        return for_target(f"{_DECLARATION}\n{text}\n", target)
    expand = _expand(expansion.setups, expansion.copies, target)
    parts = [
        _DECLARATION,
        f"@tedsl.block = internal global [{expansion.block_bytes} x i8] zeroinitializer, {FAR}",
        template("expansion.ll").replace("SCRATCH", str(scratch_bytes(artifact))),
        target.architecture.float_mode,
        *(f"declare hidden i32 @{each}(ptr)" for each in _modules(expansion)),
        f"define internal i32 @tedsl.expand(ptr %scratch) noinline #0 {expand}",
    ]
    exposed = (
        f"\ndefine i32 @{artifact.signature.name}{EXPAND_SUFFIX}(ptr %scratch) #0 {{\n"
        "  %status = call i32 @tedsl.expand(ptr %scratch)\n  ret i32 %status\n}\n"
    )
    return for_target("\n".join(parts) + "\n", target) + exposed


def _expand(setups: Sequence[Setup], copies: Sequence[tuple[int, int, int]], target: Target) -> str:
    """The set-up cannot fail here, since it has run on these constants before.

    It rounds as it did then, even if this thread flushes subnormals to zero.
    """
    code = Code(target)

    def place(is_source: bool, offset: int) -> Value:
        base = Value("ptr", f"@{CONSTANTS}" if is_source else "@tedsl.block")
        return code.offset(base, "i8", Value(code.index, str(offset)))

    for source, start, size in copies:
        operands = f"{place(False, start)}, {place(True, source)}, {code.index} {size}"
        code.do(f"call void @tedsl.copy({operands})")
    trailer = dict.fromkeys(TRAILER, i64(0))
    trailer |= {"workspace": Value("ptr", "%scratch"), "threads": i64(1)}
    mode = code.call("i32", "tedsl.float_mode")
    code.do(f"call void @tedsl.set_float_mode(i32 {target.architecture.default_float_mode})")
    for setup in setups:
        pointers = (place(*each) for each in setup.pointers)
        code.call("i32", setup.entry, stack_array(code, "i64", [*pointers, *trailer.values()]))
    code.do(f"call void @tedsl.set_float_mode({mode})")
    code.do("store atomic i32 -1, ptr @tedsl.filler release, align 4")
    code.do("ret i32 0")
    return code.text()
