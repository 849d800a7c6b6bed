"""Restates a float32 declaration in Halide, stage for stage, and runs one of its autoschedulers."""

import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import halide as hl
import numpy as np

from benchmarks.peers import Run
from tedsl.compute.tensor import ComputeOp, ancestry
from tedsl.ir import expr as e

_BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": hl.min,
    "max": hl.max,
}
_CALLS = {"exp": hl.exp, "sqrt": hl.sqrt, "muladd": lambda a, b, c: a * b + c, "neg": operator.neg}


def _translated(root: e.Expr, known: dict[Any, Any]) -> Any:
    """`known` has Halide's variables and functions. Its dimensions run innermost first."""
    done = dict(known)
    for node in (each for each in e.postorder(root) if each not in done):
        operands = [done[each] for each in node.operands]
        match node:
            case e.Const(value, dtype):
                done[node] = hl.f32(value) if dtype.is_float else hl.Expr(int(value))
            case e.Poly(terms, constant):
                done[node] = sum(done[atom] * factor for (atom,), factor in terms) + constant
            case e.Read(tensor):
                done[node] = known[tensor.op][operands[::-1]]
            case e.Binary(op):
                done[node] = _BINARY[op](*operands)
            case e.Call(name):
                done[node] = _CALLS[name](*operands)
    return done[root]


def _defined(op: ComputeOp, functions: Mapping[Any, Any]) -> Any:
    function, axes = hl.Func(), [hl.Var() for _ in op.axis]
    known = {**functions, **{k.index: at for k, at in zip(op.axis, axes, strict=True)}}
    if op.reduction is None:
        function[axes[::-1]] = _translated(op.body[0], known)
        return function
    domain = hl.RDom([hl.Range(0, int(k.dom.extent)) for k in reversed(op.reduce_axis)])
    known |= {k.index: domain[at] for at, k in enumerate(reversed(op.reduce_axis))}
    combine = _BINARY[op.reduction.combiner.results[0].op]
    function[axes[::-1]] = _translated(op.reduction.init[0], known)
    function[axes[::-1]] = combine(function[axes[::-1]], _translated(op.body[0], known))
    return function


def _fixed(parameter: Any, shape: tuple[int, ...]) -> list[Any]:
    """Tells Halide a buffer's exact shape, as tedsl knows it. Returns the ranges."""
    stride = 1
    for at, extent in enumerate(map(int, reversed(shape))):
        parameter.dim(at).set_bounds(0, extent).set_stride(stride)
        stride *= extent
    return [hl.Range(0, int(extent)) for extent in reversed(shape)]


def autoscheduled(name: str, threads: int, inputs: Mapping[Any, np.ndarray], output: Any) -> Run:
    os.environ["HL_NUM_THREADS"] = str(threads)
    plugin = next(Path(hl.install_dir()).rglob(f"*autoschedule_{name.lower()}.*"))
    hl.load_plugin(str(plugin))
    functions = {each.op: hl.ImageParam(hl.Float(32), each.ndim) for each in inputs}
    parameters = list(functions.values())
    for tensor in inputs:
        functions[tensor.op].set_estimates(_fixed(functions[tensor.op], tensor.shape))
    for op in ancestry([output.op]):
        if isinstance(op, ComputeOp):
            functions[op] = _defined(op, functions)
    last, axes = hl.Func(), [hl.Var() for _ in output.shape]
    last[axes] = functions[output.op][axes]
    last.set_estimates(_fixed(last.output_buffer(), output.shape))
    pipeline, target = hl.Pipeline(last), hl.get_host_target()
    target = target.with_feature(hl.TargetFeature.NoAsserts)
    options = hl.AutoschedulerParams(name, {"parallelism": str(threads)})
    pipeline.apply_autoscheduler(target, options)
    call = pipeline.compile_to_callable(parameters, target)
    result = np.empty(output.shape, "float32")
    buffers = [hl.Buffer(each) for each in (*inputs.values(), result)]

    def run() -> np.ndarray:
        call(*buffers)
        return result

    return run
