"""What the bodies of intrinsics are written with, and TVM's `tir` names for scalar functions."""

from tedsl.compute.buffers import BoundBuffer as Buffer
from tedsl.compute.buffers import decl_buffer
from tedsl.compute.functions import atan, atan2, clz, exp2, exp10, fmod, log1p, log2, log10, tan
from tedsl.compute.functions import select as Select
from tedsl.compute.instructions import broadcast as Broadcast
from tedsl.compute.instructions import (
    call_extern,
    call_intrin,
    call_llvm_intrin,
    call_llvm_pure_intrin,
    call_pure_extern,
    reinterpret,
)
from tedsl.compute.instructions import cast as Cast
from tedsl.compute.instructions import ramp as Ramp
from tedsl.compute.instructions import shuffle as Shuffle
from tedsl.compute.tvm_classes import FloatImm, IntImm, SizeVar
from tedsl.compute.tvm_classes import Variable as Var
from tedsl.compute.tvm_names import absent
from tedsl.te import (
    abs,
    all,
    any,
    ceil,
    comm_reducer,
    const,
    cos,
    erf,
    exp,
    floor,
    floordiv,
    floormod,
    if_then_else,
    indexdiv,
    indexmod,
    isfinite,
    isinf,
    isnan,
    log,
    max,
    max_value,
    min,
    min_value,
    nearbyint,
    popcount,
    power,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tedsl.tir import ir_builder

__all__ = [
    "Broadcast",
    "Buffer",
    "Cast",
    "FloatImm",
    "IntImm",
    "Ramp",
    "Select",
    "Shuffle",
    "SizeVar",
    "Var",
    "abs",
    "all",
    "any",
    "atan",
    "atan2",
    "call_extern",
    "call_intrin",
    "call_llvm_intrin",
    "call_llvm_pure_intrin",
    "call_pure_extern",
    "ceil",
    "clz",
    "comm_reducer",
    "const",
    "cos",
    "decl_buffer",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "ir_builder",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "nearbyint",
    "popcount",
    "power",
    "reinterpret",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]  # fmt: skip


def __getattr__(name: str) -> object:
    raise absent("tir", name)
