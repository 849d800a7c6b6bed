"""Random products of narrow types under `ops.schedule`, on x86 and ARM, against NumPy.

The values are small integers, so that every sum is exact in any order.
"""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import tedsl
from tedsl import ops, te
from tests.support import can_run

_X86, _ARM = "llvm -mtriple=x86_64-linux-gnu -mcpu=", "llvm -mtriple=aarch64-linux-gnu -mcpu="
_TARGETS = ["llvm", f"{_X86}haswell", f"{_ARM}neoverse-n1", f"{_ARM}neoverse-v2"]
# The types of the two operands, and of the sum.
_TYPES = [
    ("bfloat16", "bfloat16", "float32"),
    ("float16", "float16", "float32"),
    ("float16", "float16", "float16"),
    ("int8", "int8", "int32"),
    ("uint8", "int8", "int32"),
]
_SIZES = [1, 2, 3, 5, 8, 12, 17, 32, 45, 64, 130]


class Case:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.arrays = [], []

    def size(self, most=130):
        return self.random.choice([each for each in _SIZES if each <= most])

    def operand(self, shape, dtype, values=range(-2, 3), is_weight=True):
        """A tensor and its values: a constant or an argument, whose rows may be free."""
        values = [x for x in values if x >= 0 or not dtype.startswith("u")]
        array = self.rng.choice(values, shape)
        if is_weight and self.random.random() < 0.5:
            return te.constant(array.astype(dtype)), array
        rows = te.var("rows") if not is_weight and self.random.random() < 0.25 else shape[0]
        self.inputs.append(te.placeholder((rows, *shape[1:]), dtype))
        self.arrays.append(array.astype(dtype))
        return self.inputs[-1], array

    def product(self):
        left, right, wide = self.random.choice(_TYPES)
        rows, terms, columns = self.size(), self.size(), self.size()
        a, x = self.operand((rows, terms), left, is_weight=False)
        if self.random.random() < 0.5:
            b, y = self.operand((columns, terms), right)
            return a.astype(wide) @ b.astype(wide).T, x @ y.T
        b, y = self.operand((terms, columns), right)
        return a.astype(wide) @ b.astype(wide), x @ y

    def convolution(self):
        left, right, wide = self.random.choice(_TYPES)
        channels, filters, side = self.size(32), self.size(45), self.size(12)
        window, stride = self.random.choice([1, 3]), self.random.choice([1, 2])
        whole = (side - 1) * stride + window
        a, x = self.operand((2, channels, whole, whole), left, is_weight=False)
        b, y = self.operand((filters, channels, window, window), right)
        c, p, q = (te.reduce_axis((0, each)) for each in y.shape[1:])

        def element(n, f, i, j):
            pixel = a[n, c, i * stride + p, j * stride + q]
            return te.sum(pixel.astype(wide) * b[f, c, p, q].astype(wide), [c, p, q])

        patches = sliding_window_view(x, y.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        expected = np.einsum("ncijpq,fcpq->nfij", patches, y)
        return te.compute((a.shape[0], filters, side, side), element), expected

    def blocks(self):
        """A matrix of packed levels, with a scale for each block, times a vector."""
        bits, length = self.random.choice([2, 4, 8]), self.random.choice([4, 8, 16, 32])
        dtype, wide = self.random.choice([("int8", "int32"), ("float32", "float32")])
        rows, blocks, planes = self.size(), self.size(45), range(8 // bits)
        zero = self.random.choice([0, 2 ** (bits - 1)])
        w, levels = self.operand((rows, blocks, length), "uint8", range(256))
        scale, scales = self.operand((rows, blocks), "float32")
        self.inputs.append(x := te.placeholder((blocks, len(planes), length), dtype))
        self.arrays.append(given := self.rng.integers(-9, 10, x.shape).astype(dtype))
        j, b = te.reduce_axis((0, length)), te.reduce_axis((0, blocks))

        has_codes = self.random.random() < 0.3
        codes = self.rng.integers(-9, 10, 2**bits) if has_codes else np.arange(2**bits) - zero
        book = te.constant(codes.astype(dtype)) if has_codes else None

        def term(i, c, plane):
            code = (w[i, c, j] >> bits * plane & 2**bits - 1).astype("int32")
            level = book[code] if has_codes else code - zero
            return level.astype(wide) * x[c, plane, j].astype(wide)

        terms = lambda i, c: sum(term(i, c, each) for each in planes)
        dots = te.compute((rows, blocks), lambda i, c: te.sum(terms(i, c), j))
        y = te.compute((rows,), lambda i: te.sum(dots[i, b].astype("float32") * scale[i, b], b))
        whole = codes[np.stack([levels >> bits * each & 2**bits - 1 for each in planes], 2)]
        return y, np.einsum("icpj,cpj,ic->i", whole, given.astype(int), scales)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 120))]
)
def test_a_random_product(seed):
    case, target = Case(seed), _TARGETS[seed % 4]
    with tedsl.Target(target):
        y, expected = [case.product, case.convolution, case.blocks][seed % 3]()
    kernel = tedsl.build(ops.schedule(y, target), [*case.inputs, y], target)
    if not can_run(target):
        pytest.skip("this machine cannot run the target")
    assert_array_equal(kernel(*case.arrays), expected)
