"""Checks the instructions that intrinsics name before LLVM sees them.

LLVM ends the process on an intrinsic of another architecture, or one whose feature is off. The
table answers for the instructions that it lists; any other is first compiled in a child process.
"""

import re
from collections.abc import Iterable

from tedsl.errors import TargetError
from tedsl.ir.expr import External
from tedsl.target import Target
from tedsl.target.cpus import ARCHITECTURES

# A pattern of names -> alternatives, each a set of features that together provide them.
_FEATURES = {
    r"llvm\.(prefetch|ctpop|fmuladd|abs|[su](min|max|add\.sat|sub\.sat)|vector\.reduce\.add)": [""],
    r"llvm\.x86\.sse2\.(pmadd\.wd|psad\.bw|pack.*)": ["sse2"],
    r"llvm\.x86\.ssse3\.(pmadd\.ub\.sw|pshuf\.b)\.128": ["ssse3"],
    r"llvm\.x86\.avx2\.(pmadd\.wd|pmadd\.ub\.sw|psad\.bw|pshuf\.b|pack.*)": ["avx2"],
    r"llvm\.x86\.avx512\.(pmaddw\.d|pmaddubs\.w|psad\.bw|pshuf\.b)\.512": ["avx512bw"],
    r"llvm\.x86\.avx512\.vpdp(busd|wssd)s?\.512": ["avx512vnni"],
    r"llvm\.x86\.avx512\.vpdp(busd|wssd)s?\.(128|256)": ["avxvnni", "avx512vnni avx512vl"],
    r"llvm\.aarch64\.neon\.[su]dot": ["dotprod"],
    r"llvm\.aarch64\.neon\.(smmla|ummla|usmmla|usdot)": ["i8mm"],
    r"llvm\.aarch64\.neon\.([su]addlp|[su]mull|addp)": ["neon"],
    r"llvm\.arm\.neon\.(vpadd|vpadal[su]|vpaddl[su]|vmull[su])": ["neon"],
}


def check_instructions(calls: Iterable[External], target: Target) -> bool:
    """Refuses what the target surely lacks. Returns whether the table knew every call."""
    all_known = True
    for call in calls:
        name = call.name
        owner = next(
            (each for each in ARCHITECTURES if name.startswith(each.intrinsic_prefix)), None
        )
        if owner is not None and owner is not target.architecture:
            raise TargetError(
                f"`{name}` is an {owner.name} instruction, and the target `{target}` is {target.architecture.name}",
                f"build for `llvm -mtriple={owner.triple}`",
            )
        options = next(
            (found for pattern, found in _FEATURES.items() if re.fullmatch(pattern, name)), None
        )
        if options is not None and not any(
            target.features.issuperset(each.split()) for each in options
        ):
            needed = ",".join(f"+{feature}" for feature in options[0].split())
            raise TargetError(
                f"`{name}` needs a feature that the target `{target}` lacks",
                f"add -mattr={needed}, or name a CPU that has it",
            )
        all_known &= options is not None and (owner is None or _fills_registers(call, target))
    return all_known


def _fills_registers(call: External, target: Target) -> bool:
    """Even a listed instruction exists only for whole registers of integers."""
    types = [each.dtype for each in (call, *call.args)]
    return all(
        each.is_integer and each.bytes in (8, 16, 32, 64) and each.bytes <= target.vector_bytes
        for each in types
    )
