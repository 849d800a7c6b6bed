"""Which products are fused with an addition depends on the declaration, never on the schedule."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.support import AARCH64, ARMV7

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
TARGETS = pytest.mark.parametrize("target", ["llvm", AARCH64, ARMV7], ids=["host", "a64", "armv7"])
LENGTH = 37


def stage(function):
    return te.compute((LENGTH,), function)


def built(args, target, how):
    """The last argument. With `how`, its producers are inlined and its loop is transformed."""
    out = args[-1]
    s = te.create_schedule(out.op)
    if how is not None:
        for each in s.stages:
            if each is not s[out] and isinstance(each.op, te.ComputeOp):
                each.compute_inline()
        outer, inner = s[out].split(out.op.axis[0], 8)
        getattr(s[out], how)(inner)
        if how == "unroll":
            s[out].unroll(outer)
    return tedsl.build(s, args, target)


def read_by(producer, function):
    return stage(lambda i: function(producer, i))


CANCELLING = {
    "one expression": lambda x, z: stage(lambda i: x[i] * x[i] - z[i] * z[i]),
    "negated": lambda x, z: stage(lambda i: -(x[i] * x[i]) + z[i] * z[i]),
    "python's sum": lambda x, z: stage(lambda i: sum([x[i] * x[i], -z[i] * z[i]])),
    "rectified": lambda x, z: stage(lambda i: te.max(x[i] * x[i], 0) - z[i] * z[i]),
    "two stages": lambda x, z: read_by(stage(lambda i: z[i] * z[i]), lambda p, i: x[i] ** 2 - p[i]),
    "three stages": lambda x, z: read_by(
        [stage(lambda i: x[i] * x[i]), stage(lambda i: z[i] * z[i])], lambda p, i: p[0][i] - p[1][i]
    ),
}


@pytest.mark.parametrize("declare", CANCELLING.values(), ids=CANCELLING)
@pytest.mark.parametrize("how", [None, "vectorize"])
def test_equal_products_cancel(rng, declare, how):
    x, z = te.placeholder((LENGTH,)), te.placeholder((LENGTH,))
    values = rng.standard_normal(LENGTH, "float32")
    assert_array_equal(built([x, z, declare(x, z)], "llvm", how)(values, values.copy()), 0)


def test_an_inlined_product_is_still_rounded(rng):
    a, b, c = (te.placeholder((LENGTH,)) for _ in range(3))
    product = stage(lambda i: a[i] * b[i])
    x, y, z = rng.standard_normal((3, LENGTH), "float32")
    kernel = built([a, b, c, stage(lambda i: product[i] + c[i])], "llvm", "vectorize")
    assert_array_equal(kernel(x, y, z), x * y + z)


@TARGETS
def test_no_schedule_changes_a_value(rng, target):
    a, gain = te.placeholder((LENGTH,)), te.placeholder(())
    table = te.constant(rng.standard_normal(LENGTH, "float32"))
    folded = stage(lambda i: te.exp(table[i]) * table[i] + 0.3)
    three = stage(lambda i: te.const(3.0))
    product = stage(lambda i: a[i] * 1.1)
    parts = [
        lambda i: te.if_then_else(i > 0, a[i - 1] * a[i], 0.0) + a[i],
        lambda i: gain() * gain() - a[i],
        lambda i: (i.astype("float32") * 0.1 + 0.7) / a[i],
        lambda i: te.power(a[i], three[i]) - product[i],
        lambda i: folded[i] - a[i],
    ]
    parts = [stage(each) for each in parts]
    out = te.compute((LENGTH,), lambda i: [each[i] for each in parts])
    values = rng.standard_normal(LENGTH, "float32"), np.array(1.3, "float32")
    first, *rest = (built([a, gain, *out], target, x) for x in (None, "vectorize", "unroll"))
    for kernel in rest:
        assert_array_equal(kernel(*values), first(*values))


@pytest.mark.parametrize(
    "term",
    [
        lambda x, c, k: x * c,
        lambda x, c, k: (x - c) * (x - c),
        lambda x, c, k: te.if_then_else(x > k, x * c, 0.0),
    ],
)
def test_a_sum_of_products_is_fused(term):
    a, b, k = te.placeholder((100, 8)), te.placeholder((100,)), te.reduce_axis((0, 100))
    out = te.compute((8,), lambda i: te.sum(term(a[k, i], b[k], k), axis=k))
    s = te.create_schedule(out.op)
    s[out].reorder(k, out.op.axis[0])
    s[out].vectorize(out.op.axis[0])
    source = tedsl.build(s, [a, b, out], HASWELL).get_source("asm")
    assert "vfmadd" in source
    assert "vmulps" not in source
