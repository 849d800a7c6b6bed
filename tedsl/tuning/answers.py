"""The right answer, from a declaration with no schedule, and whether a candidate gives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ComputeOp, Tensor, ancestry
from tedsl.driver.kernel import Kernel
from tedsl.driver.units import build
from tedsl.errors import BoundsError, CallError
from tedsl.target import Target

# By a float's bytes: the error allowed, as a share of the value plus the mean of all values.
_TOLERANCES = {2: 5e-2, 4: 3e-4, 8: 1e-10}
# Rounding a float may go either way at a tie, so this share of such integers may be off by one.
_TIES = 2e-3


@dataclass(frozen=True)
class Reference:
    """Each argument after a right call, and the positions of the outputs among them."""

    values: Sequence[Any]
    outputs: Sequence[int]
    has_floats: bool


def _is_output(argument: Any) -> bool:
    return isinstance(argument, Tensor) and isinstance(argument.op, ComputeOp)


def reference(args: Sequence[Any], inputs: Sequence[Any] | None, target: Target) -> Reference:
    outputs = [at for at, each in enumerate(args) if _is_output(each)]
    ops = [args[at].op for at in outputs]
    kernel = build(te.create_schedule(ops), list(args), target)
    declared = [each for each in args if not _is_output(each)]

    def run(given: Sequence[Any]) -> list[Any]:
        results = kernel(*given)
        values = list(given)
        for at, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            values.insert(at, result)
        return values

    if inputs is not None and len(inputs) != len(declared):
        raise CallError(
            f"`inputs` has {len(inputs)} values",
            f"give one for each of ({', '.join(each.name for each in declared)})",
        )
    try:
        values = run(_samples(declared, tame=False) if inputs is None else inputs)
        is_usable = all(np.isfinite(values[at]).all() for at in outputs)
    except BoundsError:
        if inputs is not None:
            raise
        is_usable = False
    if inputs is None and not is_usable:
        values = run(_samples(declared, tame=True))
    has_floats = any(each.dtype.is_float for op in ancestry(ops) for each in op.outputs)
    return Reference(values, outputs, has_floats)


def _samples(declared: Sequence[Any], tame: bool) -> list[np.ndarray]:
    """Tame values suit logarithms and indices; the others also try signs and saturation."""
    rng, arrays = np.random.default_rng(0), []
    for each in declared:
        if not isinstance(each, Tensor) or any(extent.free for extent in each.op.extents):
            raise CallError(
                f"cannot make up a value for `{each.name}`, which is a scalar or of symbolic shape",
                "give autotune the values to tune for: inputs=[...]",
            )
        dtype, shape = np.dtype(each.dtype), tuple(map(int, each.shape))
        if "float" in dtype.name:
            values: Any = rng.uniform(0.1 if tame else -1, 1, shape)
        else:
            low = -128 if dtype.kind == "i" else 0
            values = rng.integers(
                *((0, 2) if tame or dtype.kind == "b" else (low, low + 256)), shape
            )
        arrays.append(np.asarray(values, dtype))
    return arrays


def mistake(kernel: Kernel, right: Reference) -> str | None:
    """How the kernel's answer is wrong, if it is."""
    values = list(right.values)
    for at in right.outputs:
        # An element that is never written must not pass.
        expected = values[at]
        is_float = "float" in expected.dtype.name
        values[at] = np.asarray(np.full_like(expected, np.nan) if is_float else ~expected)
    kernel(*values)
    for at in right.outputs:
        actual, expected = values[at], right.values[at]
        if (wrong := _differences(actual, expected, right.has_floats)).any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            return (
                f"wrong answer: argument {at} has {actual[first]} at {first}, not {expected[first]}"
            )
    return None


def _differences(actual: np.ndarray, expected: np.ndarray, has_floats: bool) -> Any:
    if "float" in expected.dtype.name:
        finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
        share = _TOLERANCES[expected.itemsize]
        floor = share * finite.mean() if finite.size else 0
        return ~np.isclose(actual, expected.astype(np.float64), share, floor, equal_nan=True)
    wrong = actual != expected
    if has_floats and wrong.sum() <= _TIES * wrong.size:
        return np.abs(actual.astype(np.float64) - expected) > 1
    return wrong
