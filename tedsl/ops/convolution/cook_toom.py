"""Derives Winograd's transforms, and writes one as an expression.

F(m, r) gets m outputs of an r-tap filter from m + r - 1 products, as `At((G g) * (Bt d))`. It is
the transpose of multiplying polynomials by evaluation and interpolation (Lavin and Gray, 2015).
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tedsl import te, tir

Matrix = tuple[tuple[float, ...], ...]
# By the number of products: where the polynomials are evaluated, besides zero and infinity.
_WHOLE_POINTS = {4: (1, -1), 6: (1, -1, 2, -2)}
# Points nearly reciprocal keep the matrices better conditioned, and these are exact in binary.
_ACCURATE_POINTS = {
    3: (1,),
    4: (1, -1),
    5: (0.75, -0.75, 1.5),
    6: (0.625, -0.625, 1.5, -1.5),
    7: (1, -1, 0.625, -0.625, 2.75),
    8: (1, -1, 0.5, -0.5, 2, -2),
}
MOST_PRODUCTS = max(_ACCURATE_POINTS)


@dataclass(frozen=True)
class Transforms:
    output: Matrix
    weight: Matrix
    data: Matrix


@functools.cache
def transforms(outputs: int, taps: int, stride: int = 1, *, whole: bool = False) -> Transforms:
    """With `whole`, the data and output matrices hold integers; without, they round less.

    With a stride, the taps that leave each remainder are a filter of their own.
    """
    size = (outputs - 1) * stride + taps
    output, weight, data = map(np.zeros, [(outputs, size), (size, taps), (size, size)])
    for phase in range(min(stride, taps)):
        own = slice(phase, None, stride)
        matrices = _unstrided(outputs, len(range(taps)[own]), whole)
        output[:, own], weight[own, own], data[own, own] = matrices
    return Transforms(*(tuple(map(tuple, each.tolist())) for each in (output, weight, data)))


def _unstrided(outputs: int, taps: int, whole: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = outputs + taps - 1
    if outputs == 1 or taps == 1:
        output = np.ones((1, size)) if outputs == 1 else np.eye(size)
        return output, np.ones((size, 1)) if taps == 1 else np.eye(size), np.eye(size)
    points = [*map(Fraction, (0, *(_WHOLE_POINTS if whole else _ACCURATE_POINTS)[size]))]

    def evaluation(terms: int) -> np.ndarray:
        finite = [[point**power for power in range(terms)] for point in points]
        return np.array([*finite, [Fraction(0)] * (terms - 1) + [Fraction(1)]])

    def vanishing(roots: Sequence[Fraction]) -> np.ndarray:
        """The coefficients of the monic polynomial with these roots, lowest first."""
        product = functools.reduce(np.convolve, (np.array([-x, Fraction(1)]) for x in roots))
        return np.array([*product, *[Fraction(0)] * (size - len(product))])

    # Lagrange's interpolation: each point's polynomial is 1 there, and 0 at the others.
    others = ([each for each in points if each != point] for point in points)
    basis = [
        vanishing(roots) / math.prod(point - each for each in roots)
        for point, roots in zip(points, others, strict=True)
    ]
    data, weight = np.array([*basis, vanishing(points)]), evaluation(taps)
    # Fractions move to the weights, which are transformed once.
    for row in range(size):
        entries = [each for each in data[row] if each != 0]
        scale = 1 / (min(map(abs, entries)) if whole else entries[-1])
        data[row] *= scale
        weight[row] /= scale
    return evaluation(outputs).T, weight, data


def apply_row(matrix: Matrix, row: Any, element: Callable[[int], Any]) -> Any:
    """Row `row` of the matrix times a vector. Unrolling that index leaves just its own terms."""
    values = [element(at) for at in range(len(matrix[0]))]
    result = _combination(matrix[-1], values)
    for at in reversed(range(len(matrix) - 1)):
        result = tir.Select(row == at, _combination(matrix[at], values), result)
    return result


def _combination(factors: Sequence[float], values: Sequence[Any]) -> Any:
    """Terms of one magnitude are added first, which gives sums that other rows share."""
    by_size: dict[float, list[tuple[float, Any]]] = {}
    for factor, value in zip(factors, values, strict=True):
        if factor:
            by_size.setdefault(abs(factor), []).append((factor, value))
    terms = []
    for (leading, total), *rest in (
        by_size[size] for size in sorted(by_size, key=lambda each: each != 1)
    ):
        for factor, value in rest:
            total = total + value if factor == leading else total - value
        terms.append((leading, total))
    terms.sort(key=lambda term: term[0] != 1)
    factor, result = terms[0]
    result = result if factor == 1 else result * te.const(factor, result.dtype)
    for factor, value in terms[1:]:
        scaled = value if abs(factor) == 1 else value * te.const(factor, value.dtype)
        result = result - scaled if factor == -1 else result + scaled
    return result
