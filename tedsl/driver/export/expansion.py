"""Writes the code that gives a library its constants.

Winograd's transformed weights are up to four times as large as the declared ones. A library then
holds the declared ones, and the first call computes the block that the kernel reads.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tedsl.backend.abi import TRAILER, scoped
from tedsl.backend.compile.compiler import Compiled, Effort, compile_text
from tedsl.backend.emit.text import Code, Value, for_target
from tedsl.driver.artifact import Artifact, Setup
from tedsl.driver.checks import i64, stack_array
from tedsl.driver.export.machine import template
from tedsl.driver.library.manifest import EXPAND_SUFFIX
from tedsl.target import Target

CONSTANTS = "tedsl.constants"
# Returns the block that the kernel reads, or null if it cannot be made.
READY = "tedsl.constants_ready"
_DECLARATION = f"@{CONSTANTS} = external dso_local constant [0 x i8], align 64"


def stored_constants(artifact: Artifact) -> np.ndarray:
    """What goes in the file."""
    return artifact.constants[artifact.expansion.sources_start if artifact.expansion else 0 :]


def scratch_bytes(artifact: Artifact) -> int:
    """The workspace that expanding needs, which is never empty; 0 if there is nothing to expand."""
    return max(64, artifact.expansion.workspace_bytes) if artifact.expansion else 0


def constants_modules(artifact: Artifact) -> list[Compiled]:
    """Modules that define `READY`. They only declare `CONSTANTS`."""
    target, expansion = artifact.compiled.target, artifact.expansion
    compiled = lambda text: compile_text(text, target, effort=Effort.SUPPORT)
    if expansion is None:
        text = f"define ptr @{READY}() #0 {{ ret ptr @{CONSTANTS} }}"
        return [compiled(for_target(f"{_DECLARATION}\n{text}\n", target))]
    setups = {f"setup{at}": each for at, each in enumerate(expansion.setups)}
    expand = _expand(setups, expansion.copies, target)
    parts = [
        _DECLARATION,
        f"@tedsl.block = internal global [{expansion.block_bytes} x i8] zeroinitializer, align 64",
        template("expansion.ll").replace("SCRATCH", str(scratch_bytes(artifact))),
        target.architecture.float_mode,
        *(f"declare i32 @{scoped(scope)}(ptr)" for scope in setups),
        f"define internal i32 @tedsl.expand(ptr %scratch) noinline #0 {expand}",
    ]
    exposed = (
        f"\ndefine i32 @{artifact.signature.name}{EXPAND_SUFFIX}(ptr %scratch) #0 {{\n"
        "  %status = call i32 @tedsl.expand(ptr %scratch)\n  ret i32 %status\n}\n"
    )
    return [
        compiled(for_target("\n".join(parts) + "\n", target) + exposed),
        *(compiled(each.text).within(scope) for scope, each in setups.items()),
    ]


def _expand(
    setups: Mapping[str, Setup], copies: Sequence[tuple[int, int, int]], target: Target
) -> str:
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
    for scope, setup in setups.items():
        pointers = (place(*each) for each in setup.pointers)
        code.call("i32", scoped(scope), stack_array(code, "i64", [*pointers, *trailer.values()]))
    code.do(f"call void @tedsl.set_float_mode({mode})")
    code.do("store atomic i32 -1, ptr @tedsl.filler release, align 4")
    code.do("ret i32 0")
    return code.text()
