"""Products of narrow types: a matrix times a vector in 8, 4 and 2 bits, and bfloat16 matrices."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from onnx import helper

from benchmarks.peers import Run, onnx_model, with_onnxruntime
from benchmarks.written.cases import RANDOM, Case, case, f32, i32, normal, over, shared
from tedsl import te

SIDE, BLOCKS = 2048, 64


def _one_node(kind: str, x: np.ndarray, constants: dict[str, np.ndarray], **settings: Any) -> Run:
    node = helper.make_node(kind, ["x", *constants], ["y"], **settings)
    model = onnx_model(node, {"x": x}, constants, "float32" if x.dtype.kind == "f" else "int32")
    return with_onnxruntime(torch.get_num_threads(), model, {"x": x})


def _with_weights(kind: str, declare: Any, weights: list[np.ndarray], *rest: Any) -> Case:
    inputs, *others = rest
    if kind == "constant":
        return Case(lambda *x: declare(*map(te.constant, weights), *x), inputs, *others)
    return Case(declare, [*weights, *inputs], *others)


@case("argument", "constant")
def int8_by_vector(kind: str) -> Case:
    w, x = RANDOM.integers(-127, 128, (SIDE, SIDE), "int8"), RANDOM.integers(0, 128, SIDE, "int8")
    k = over(SIDE)
    declare = lambda w, x: te.compute((SIDE,), lambda i: te.sum(i32(w[i, k]) * i32(x[k]), k))
    peers = {"onnxruntime": _one_node("MatMulInteger", x.view("uint8")[None], {"w": w.T.copy()})}
    return _with_weights(kind, declare, [w], [x], i32(w) @ i32(x), peers)


def _levels_by_vector(bits: int, dtype: str, kind: str) -> Case:
    """The peer's time for int8 includes rounding its input to that."""
    planes, length, zero = range(8 // bits), 4 * bits, 1 << bits - 1
    levels, scales = RANDOM.integers(0, 256, (SIDE, BLOCKS, length), "uint8"), normal(SIDE, BLOCKS)
    x = RANDOM.integers(-127, 128, (BLOCKS, length, len(planes))).astype(dtype)
    # With this peak in each block, rounding to 8 bits changes nothing.
    x[:, 0, 0] = 127
    wide, j, b = i32 if dtype == "int8" else f32, over(length, "j"), over(BLOCKS, "b")
    level = lambda byte, plane: i32(byte >> bits * plane & 2 * zero - 1) - zero

    def declare(w: Any, scale: Any, x: Any) -> Any:
        def term(i: Any, c: Any) -> Any:
            first, *rest = (wide(level(w[i, c, j], p)) * wide(x[c, j + length * p]) for p in planes)
            return sum(rest, first)

        dots = te.compute((SIDE, BLOCKS), lambda i, c: te.sum(term(i, c), j))
        return te.compute((SIDE,), lambda i: te.sum(f32(dots[i, b]) * scale[i, b], b))

    whole = np.stack([level(levels, each) for each in planes], -1) * scales[..., None, None]
    settings = {
        "K": SIDE,
        "N": SIDE,
        "block_size": 32,
        "accuracy_level": 4 * (dtype == "int8"),
        "bits": bits,
    }
    operands = f32(x).reshape(1, -1), {"w": levels, "scales": scales.ravel()}
    peers = {"onnxruntime": _one_node("MatMulNBits", *operands, domain="com.microsoft", **settings)}
    given, expected = x.transpose(0, 2, 1).reshape(BLOCKS, 32), whole.reshape(SIDE, -1) @ x.ravel()
    return _with_weights(kind, declare, [levels, scales], [given], expected, peers)


@case(*((x, y) for x in ("int8", "float32") for y in ("argument", "constant")))
def int4_by_vector(dtype: str, kind: str) -> Case:
    return _levels_by_vector(4, dtype, kind)


@case(("int8", "argument"), ("int8", "constant"))
def int2_by_vector(dtype: str, kind: str) -> Case:
    return _levels_by_vector(2, dtype, kind)


@case(1, 128, 1024)
def bfloat16_product_rows(rows: int) -> Case:
    x, w = (normal(count, SIDE // 2).astype(ml_dtypes.bfloat16) for count in (rows, SIDE))
    a, b = (shared(each.view("uint16")).view(torch.bfloat16) for each in (x, w))
    peers = {"torch": lambda: (a @ b.T).view(torch.uint16).numpy().view(x.dtype)}
    declare = lambda x, w: (f32(x) @ f32(w).T).astype("bfloat16")
    return Case(declare, [x, w], f32(x) @ f32(w).T, peers, tol=1e-2)
