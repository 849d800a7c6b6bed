"""What the bodies of intrinsics are written with, and TVM's `tir` names for scalar functions."""

from tedsl.compute.buffers import BoundBuffer as Buffer
from tedsl.compute.buffers import decl_buffer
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
from tedsl.te import (
    abs,
    all,
    any,
    comm_reducer,
    const,
    floordiv,
    floormod,
    if_then_else,
    indexdiv,
    indexmod,
    max,
    max_value,
    min,
    min_value,
    popcount,
    truncdiv,
    truncmod,
)
from tedsl.tir import ir_builder

__all__ = [
    "Broadcast", "Buffer", "Cast", "Ramp", "Select", "Shuffle", "abs", "all", "any", "call_extern",
    "call_intrin", "call_llvm_intrin", "call_llvm_pure_intrin", "call_pure_extern", "comm_reducer",
    "const", "decl_buffer", "floordiv", "floormod", "if_then_else", "indexdiv", "indexmod",
    "ir_builder", "max", "max_value", "min", "min_value", "popcount", "reinterpret", "truncdiv",
    "truncmod",
]  # fmt: skip
