"""Checks the instructions that intrinsics name before LLVM sees them.

LLVM ends the process on an intrinsic of another architecture, one whose feature is off, and many
with the wrong operands. The table answers for the forms that it lists. Any other call is first
compiled on its own in a child process, so a row here saves time and adds no ability.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tedsl.backend.compile.child_compile import try_in_child
from tedsl.backend.compile.imports import parse_import
from tedsl.backend.emit.expressions import Expressions
from tedsl.backend.emit.text import Code, Value
from tedsl.errors import TargetError
from tedsl.ir.dtypes import HANDLE
from tedsl.ir.expr import Expr, External, Var
from tedsl.target import Target
from tedsl.target.cpus import ARCHITECTURES

# The (bits in a lane, bytes in all) of a call's result, and then of each operand.
_Form = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Instruction:
    """Any one of `features` provides it, each a list of features that must all be on."""

    pattern: str
    features: list[str]
    forms: list[_Form]


def _forms(widths: Iterable[int], *lane_bits: tuple[int, ...]) -> list[_Form]:
    """The forms whose vectors are all of one of these widths."""
    return [tuple((bits, width) for bits in each) for width in widths for each in lane_bits]


def _x86(names: dict[int, str], *lane_bits: tuple[int, ...]) -> list[_Instruction]:
    """An instruction at each width. Its name begins with its feature."""
    features = {width: name.partition(".")[0] for width, name in names.items()} | {64: "avx512bw"}
    return [
        _Instruction(re.escape(f"x86.{name}"), [features[width]], _forms([width], *lane_bits))
        for width, name in names.items()
    ]


_DOT = (32, 32, 8, 8)
_VNNI = ["avxvnni", "avx512vnni avx512vl"]
_PAIRWISE = _forms([8], (8, 8, 8), (16, 16, 16), (32, 32, 32))
_WIDENING: list[_Form] = [((2 * bits, 16), (bits, 8), (bits, 8)) for bits in (8, 16, 32)]
_INSTRUCTIONS = [
    *_x86({16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}, (32, 16, 16)),
    *_x86({16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}, (8, 8, 8)),
    *_x86(
        {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"},
        (16, 8, 8),
    ),
    _Instruction(r"x86\.avx512\.vpdpbusds?\.128", _VNNI, _forms([16], _DOT, (32,) * 4)),
    _Instruction(r"x86\.avx512\.vpdpbusds?\.256", _VNNI, _forms([32], _DOT, (32,) * 4)),
    _Instruction(r"x86\.avx512\.vpdpbusds?\.512", ["avx512vnni"], _forms([64], _DOT, (32,) * 4)),
    _Instruction(r"aarch64\.neon\.[su]dot", ["dotprod"], _forms([8, 16], _DOT)),
    _Instruction(r"aarch64\.neon\.((s|u|us)mmla|usdot)", ["i8mm"], _forms([16], _DOT)),
    _Instruction(r"aarch64\.neon\.bf(dot|mmla)", ["bf16"], _forms([16], (32, 32, 16, 16))),
    _Instruction(r"aarch64\.neon\.[su]addlp", ["neon"], _forms([8, 16], (16, 8), (32, 16))),
    _Instruction(r"aarch64\.neon\.[su]mull", ["neon"], _WIDENING),
    _Instruction(r"aarch64\.neon\.addp", ["neon"], _PAIRWISE),
    _Instruction(r"arm\.neon\.vpadd", ["neon"], _PAIRWISE),
    _Instruction(r"arm\.neon\.vpadal[su]", ["neon"], _forms([8, 16], (16, 16, 8), (32, 32, 16))),
    _Instruction(r"arm\.neon\.vpaddl[su]", ["neon"], _forms([8, 16], (16, 8), (32, 16))),
    _Instruction(r"arm\.neon\.vmull[su]", ["neon"], _WIDENING),
    _Instruction("ctpop", [""], _forms([8, 16, 32, 64], (8, 8), (16, 16), (32, 32))),
]


def check_instructions(calls: Iterable[External], imports: Iterable[str], target: Target) -> None:
    """Refuses any call of an LLVM intrinsic, or imported IR, that the target cannot compile."""
    trials = {}
    for text in imports:
        # Text that is not LLVM IR at all gets an error of its own.
        parse_import(text)
        trials[text] = "the text given to `import_llvm`"
    for call in calls:
        if call.name.startswith("llvm.") and not _is_listed(call, target):
            operands = ", ".join(each.dtype for each in call.args)
            trials[_alone(call, target)] = f"`{call.name}({operands}) -> {call.dtype}`"
    if trials:
        try_in_child(tuple(trials.items()), target)


def _is_listed(call: External, target: Target) -> bool:
    """Whether the table vouches for the call. Raises if the target surely lacks it."""
    name = call.name
    for owner in ARCHITECTURES:
        if name.startswith(owner.intrinsic_prefix) and owner is not target.architecture:
            raise TargetError(
                f"`{name}` is an {owner.name} instruction, and the target `{target}` is "
                f"{target.architecture.name}",
                f"build for `llvm -mtriple={owner.triple}`",
            )
    if name == "llvm.prefetch":
        # The form that the `prefetch` primitive makes.
        hints = [getattr(each, "value", None) for each in call.args[1:] if each.dtype == "int32"]
        kinds = [call.dtype, *(each.dtype for each in call.args)]
        return hints in ([0, 3, 1], [0, 2, 1]) and kinds == [HANDLE, HANDLE, *["int32"] * 3]
    row = next((each for each in _INSTRUCTIONS if re.fullmatch(each.pattern, name[5:])), None)
    if row is None:
        return False
    if not any(target.features.issuperset(each.split()) for each in row.features):
        needed = ",".join(f"+{feature}" for feature in row.features[0].split())
        raise TargetError(
            f"`{name}` needs a feature that the target `{target}` lacks",
            f"add -mattr={needed}, or name a CPU that has it",
        )
    types = [each.dtype for each in (call, *call.args)]
    if not all(each.lanes > 1 for each in types):
        return False
    is_bfloat = [each.kind for each in types] == ["float", "float", "bfloat", "bfloat"]
    if not (is_bfloat if ".bf" in name else all(each.is_integer for each in types)):
        return False
    return tuple((each.scalar.bits, each.bytes) for each in types) in row.forms


def _alone(call: External, target: Target) -> str:
    """A module with just this call. Constant operands stay, since some must be immediates."""
    code = Code(target)
    unknowns: dict[Var, Value] = {}
    operands: list[Expr] = []
    for each in call.args:
        if each.free or each.reads_memory or each.dtype == HANDLE:
            kind, each = code.type(each.dtype), Var("operand", each.dtype)
            unknowns[each] = code.value(kind, f"load volatile {kind}, ptr %memory")
        operands.append(each)
    emitter = Expressions(code, {}, unknowns, lambda _: 0)
    result = emitter.emit(External(call.name, tuple(operands), call.dtype, None))
    code.do(f"store {result}, ptr %memory")
    code.do("ret void")
    return f"define void @trial(ptr %memory) {code.text()}\n"
