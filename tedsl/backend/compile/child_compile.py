"""Compiles doubtful modules in another process, so that if LLVM aborts, this one lives."""

import functools
import json
import subprocess
import sys
from pathlib import Path

from tedsl.backend.compile.compiler import compile_text
from tedsl.errors import IntrinsicError, TargetError
from tedsl.target import Target

_TRIAL = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from tedsl.backend.compile.child_compile import run_trials; run_trials(sys.argv[2])"
)
# The child's exit status when LLVM rejects a module in an orderly way.
_REJECTED = 3


@functools.lru_cache(maxsize=256)
def try_in_child(trials: tuple[tuple[str, str], ...], target: Target) -> None:
    """Raises unless each compiles. A trial is a module's text, and what to call it in an error."""
    command = [sys.executable, "-c", _TRIAL, str(Path(__file__).parents[3]), target.canonical]
    texts = json.dumps([text for text, _ in trials])
    child = subprocess.run(command, input=texts, capture_output=True, text=True, check=False)
    if not child.returncode:
        return
    call = trials[min(len(child.stdout), len(trials) - 1)][1]
    reason = "; ".join(child.stderr.strip().splitlines()[:2])[:300] or "it crashed"
    if child.returncode == _REJECTED:
        raise IntrinsicError(
            f"LLVM does not accept the call {call}",
            reason,
            "check its name and types against LLVM's table of intrinsics",
        )
    raise TargetError(
        f"LLVM cannot generate {call} for the target `{target}`",
        reason,
        "enable the instruction's feature with -mattr, and check its operand types",
    )


def run_trials(target: str) -> None:
    """The child's side. It prints one character for each module that compiles."""
    for text in json.load(sys.stdin):
        try:
            compile_text(text, Target(target)).object_code()
        except RuntimeError as error:
            print(error, file=sys.stderr)
            sys.exit(_REJECTED)
        print(end=".", flush=True)
