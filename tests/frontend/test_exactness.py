"""Results that must be exact: integers at their limits, and constant rows under a norm."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tedsl
from tests.frontend.graphs import Graph

F = np.float32


def run(declare, *arrays, opset=21):
    g = Graph(opset)
    inputs = {g.input(f"x{at}", x.shape, x.dtype): x for at, x in enumerate(arrays)}
    outputs = declare(g, *inputs)
    model = tedsl.compile_onnx(g.model(*(outputs if isinstance(outputs, list) else [outputs])))
    results = list(model.run(inputs).values())
    return results if isinstance(outputs, list) else results[0]


def dequantized(g, levels, scale, zero=None):
    return g.DequantizeLinear(levels, F(scale), *([] if zero is None else [zero]))


@pytest.mark.parametrize("kind", ["Conv", "Gemm"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_quantised_bias_at_the_limit_of_int32_does_not_wrap(kind, sign):
    shape = (1, 1, 1, 1) if kind == "Conv" else (1, 1)

    def declare(g, x):
        weight = dequantized(g, np.full(shape, 5 * sign, "int8"), 1e-4)
        bias = dequantized(g, np.int32([sign * (2**31 - 1)]), F(1e-5) * F(1e-4))
        return getattr(g, kind)(dequantized(g, x, 1e-5), weight, bias)

    assert run(declare, np.ones(shape, "uint8")).item() == pytest.approx(sign * 2.1474836)


def test_a_quantised_product_too_deep_for_int32_does_not_wrap():
    weight = np.full((70_000, 1), 127, "int8")
    declare = lambda g, x: g.MatMul(dequantized(g, x, 1), dequantized(g, weight, 1))
    result = run(declare, np.full((1, 70_000), 255, "uint8"))
    assert result.item() == pytest.approx(70_000 * 127 * 255, 1e-3)


@pytest.mark.parametrize("exponent_type", ["int64", "uint8", "float32"])
def test_integer_powers_are_exact(exponent_type):
    bases, exponents = [3, -3, 7, 2**31 + 1, 0, -1, 1], [39, 39, 22, 2, 0, 101, 100]
    result = run(lambda g, x, y: g.Pow(x, y), np.int64(bases), np.array(exponents, exponent_type))
    assert result.tolist() == [
        base**exponent for base, exponent in zip(bases, exponents, strict=True)
    ]


def test_constant_and_negative_integer_exponents():
    declare = lambda g, x: [g.Pow(x, np.int64(each)) for each in (39, -3)]
    large, negative = run(declare, np.int64([3, -1, 1, -2]))
    assert large.tolist() == [3**39, -1, 1, -(2**39)]
    assert negative.tolist() == [0, -1, 1, 0]


def test_a_huge_odd_exponent_keeps_a_float_s_sign():
    result = run(lambda g, x, y: g.Pow(x, y), F([-1, -1]), np.int64([2**60 + 1, 2**60]))
    assert result.tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_a_mean_of_integers_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high] * 4, [low] * 4, [high, high - 1, high - 5, 3], [low, low + 1, low + 5, 0]]
    result = run(lambda g, x: g.ReduceMean(x, [1], keepdims=0), np.array(rows, dtype))
    assert result.tolist() == [math.trunc(Fraction(sum(row), 4)) for row in rows]


def test_the_length_of_an_integer_vector_is_exact():
    rows = [
        [2**54 + 1, 0],
        [3 * (2**52 + 1), 4 * (2**52 + 1)],
        [1, 1],
        [1, 2],
        [94906267, 1],
        [0, 0],
        [2, 2],
    ]
    result = run(lambda g, x: g.ReduceL2(x, [1], keepdims=0), np.int64(rows))
    assert result.tolist() == [math.isqrt(a * a + b * b) for a, b in rows]


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (3.0, -2.0), (0.5, 0.25), (-1.5, 1.0)])
@pytest.mark.parametrize(("dtype", "size"), [("int32", 2**28 + 1), ("int64", 2**59 + 1)])
def test_gemm_of_integers_is_exact(dtype, size, alpha, beta):
    a, b, c = (np.array(x, dtype) for x in ([[size, 2], [-size, 1]], [[1], [3]], [[size], [7]]))
    result = run(lambda g, x: g.Gemm(x, b, c, alpha=alpha, beta=beta), a)
    pairs = zip((a @ b).flatten().tolist(), c.flatten().tolist(), strict=True)
    expected = [math.trunc(Fraction(alpha) * y + Fraction(beta) * z) for y, z in pairs]
    assert result.flatten().tolist() == expected


def by_hand(g, x):
    """A layer norm as it is exported before opset 17."""
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    variance = g.ReduceMean(g.Pow(centred, F(2)), [-1])
    return g.Div(centred, g.Sqrt(g.Add(variance, F(1e-12))))


@pytest.mark.parametrize("length", [768, 100_003])
def test_every_norm_gives_zero_for_a_constant_row(length):
    one, zero = np.ones(4, F), np.zeros(4, F)

    def declare(g, x):
        return [
            g.LayerNormalization(x, np.ones(length, F), epsilon=1e-12),
            g.InstanceNormalization(x, one, zero, epsilon=1e-12),
            g.GroupNormalization(x, one, zero, num_groups=2, epsilon=1e-12),
            g.MeanVarianceNormalization(x, axes=[2]),
            by_hand(g, x),
        ]

    x = np.broadcast_to(F([1.1, -3e37, 7e-5])[:, None, None], (3, 4, length))
    assert not any(each.any() for each in run(declare, x))


def test_float16_is_summed_in_float32():
    x = np.full((1, 1, 5000), 0.7, "float16")

    def declare(g, x):
        ones = np.ones((5000, 1), "float16")
        sums = g.ReduceSum(x), g.ReduceL1(x), g.MatMul(x, ones), g.Einsum(x, equation="abc->ab")
        return [*sums, g.CumSum(x, np.int64(2))]

    for result in run(declare, x):
        assert result.flat[-1] == np.float16(5000 * float(x.flat[0]))


@pytest.mark.parametrize(("old", "new"), [(20, 6), (10, 3), (14, 6), (6, 20)])
def test_given_sizes_resize_by_exact_ratios(old, new):
    g = Graph()
    y = g.Resize(g.input("x", [old]), "", "", [new], nearest_mode="round_prefer_ceil")
    actual = tedsl.compile_onnx(g.model(y)).kernel(np.arange(old, dtype="float32"))
    assert actual.tolist() == [(2 * at + 1) * old // (2 * new) for at in range(new)]


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_grid_at_infinity_samples_the_border(mode):
    g = Graph(20)
    operands = g.input("x", [1, 1, 2, 3]), g.input("grid", [1, 1, 2, 2])
    kernel = tedsl.compile_onnx(
        g.model(g.GridSample(*operands, mode=mode, padding_mode="border"))
    ).kernel
    grid = np.float32([[[[np.inf, -np.inf], [-np.inf, np.inf]]]])
    assert kernel(np.float32([[[[1, 2, 3], [4, 5, 6]]]]), grid).ravel().tolist() == [3, 4]


@pytest.mark.parametrize("kind", ["ThresholdedRelu", "Shrink"])
def test_nan_passes_no_threshold(kind):
    g = Graph()
    kernel = tedsl.compile_onnx(g.model(getattr(g, kind)(g.input("x", [2])))).kernel
    assert kernel(np.float32([np.nan, 0.25])).tolist() == [0, 0]
