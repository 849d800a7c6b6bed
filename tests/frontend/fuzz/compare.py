"""Draws a graph from a seed, and compares tedsl's answers with NumPy's and onnxruntime's."""

import math
from collections import Counter

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    RuntimeException,
)
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented

import tedsl
from tests.frontend.fuzz.moves import MOVES
from tests.frontend.fuzz.program import LONG, Program, widened
from tests.frontend.fuzz.steering import STEERED
from tests.frontend.graphs import reference

TYPES = ("float32",) * 8 + (
    "float16",
    "float16",
    "float16",
    "float16",
    "float64",
    "int32",
    "int64",
    "uint64",
    "uint8",
    "int8",
)
MOST_ELEMENTS = 300_000
NOISY_EVALUATIONS = 16


def random_program(seed):
    """A program of one to four moves, and the values that are its outputs."""
    p = Program(seed)
    shape = [p.pick(1, 2, 3, 5, 8, 17) for _ in range(p.pick(1, 2, 2, 3, 4, 4))]
    if p.rng.random() < 0.3:
        axis = p.pick(*range(len(shape)))
        shape = [p.pick(*LONG) if at == axis else min(size, 2) for at, size in enumerate(shape)]
    x, made, count = p.input(shape, p.pick(*TYPES)), [], p.pick(1, 2, 2, 3, 4)
    while (
        len(made) < count and not p.is_closed and (not made or math.prod(x.shape) <= MOST_ELEMENTS)
    ):
        if (result := p.pick(*MOVES, *STEERED)(p, x)) is not None:
            x = result
            made.append(x)
    return p, list(dict.fromkeys([x, p.pick(x, x, *made)]))


def mismatches(actual, exact, noisy):
    """Where a result is further from the exact one than rounding errors can take it."""
    largest = float(np.finfo(exact.dtype).max) if exact.dtype.kind == "f" else None
    actual, exact, noisy = widened(actual), widened(exact), [widened(each) for each in noisy]
    same = lambda a, b: (a == b) | ((a != a) & (b != b))
    if largest is None:
        return ~same(actual, exact) & np.all([same(each, exact) for each in noisy], axis=0)
    with np.errstate(all="ignore"):
        reach = np.max(
            [np.where(same(each, exact), 0, np.abs(each - exact)) for each in noisy], axis=0
        )
        return ~same(actual, exact) & (reach < largest / 4) & ~(np.abs(actual - exact) <= 4 * reach)


def check(seed, target=None, samples=3):
    """Raises if tedsl is wrong. Returns counts of what was compared."""
    p, outputs = random_program(seed)
    model = p.graph.model(*(each.name for each in outputs))
    compiled, counts = tedsl.compile_onnx(model, target), Counter(graphs=1)
    for number, inputs in enumerate(p.samples(samples)):
        try:
            exact, noisy = p.evaluate(inputs), []
        except IndexError:
            try:
                compiled.run(inputs)
            except tedsl.BoundsError:
                pass
            else:
                raise AssertionError(f"sample {number} has no such row") from None
            counts["reads of a row that was not found"] += 1
            continue

        def wrong_in(name, result):
            """Tries more noise, one evaluation after another, while any element is unexplained."""
            wrong = mismatches(result, exact[name], [each[name] for each in [exact, *noisy]])
            while wrong.any() and len(noisy) < NOISY_EVALUATIONS:
                signs = [(1,), (-1,), (-1, 1)][min(len(noisy), 2)]
                noisy.append(p.evaluate(inputs, lambda shape: p.rng.choice(signs, shape)))
                wrong &= mismatches(result, exact[name], [noisy[-1][name]])
            return wrong

        try:
            peer = reference(model, inputs)
        except (Fail, InvalidArgument, InvalidGraph, RuntimeException, Unimplemented):
            peer = {}
        for name, actual in compiled.run(inputs).items():
            assert (actual.shape, actual.dtype) == (exact[name].shape, exact[name].dtype), name
            counts["results"] += 1
            wrong = wrong_in(name, actual)
            if wrong.any() and name in peer:
                # A tie may go either way: the greater of two zeros, or a sum against a threshold.
                wrong &= ~np.isclose(widened(actual), widened(peer[name]), 1e-6, 0)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                raise AssertionError(
                    f"sample {number}: {name}{list(at)} is {actual[at]}, not {exact[name][at]}, "
                    f"and {wrong.sum()} of {wrong.size} are wrong; onnxruntime has "
                    f"{peer[name][at] if peer else 'no answer'}\n"
                    + onnx.printer.to_text(model.graph)[:1500]
                )
            if name in peer:
                counts["results that onnxruntime also gave"] += 1
                counts["of those that it got wrong"] += bool(wrong_in(name, peer[name]).any())
    return counts
