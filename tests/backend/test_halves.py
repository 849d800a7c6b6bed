"""bfloat16 and float16: their meaning on any target, and the instructions that some have."""

import operator
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te, tir
from tedsl.testing import inner_loops
from tests.qemu import programs, run_under_qemu
from tests.support import AARCH64, ARMV7, can_run

N1, V2 = (f"llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-{each}" for each in ("n1", "v2"))
ZEN4 = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"


def built(declare, *arrays, target="llvm"):
    inputs = [te.placeholder(each.shape, each.dtype) for each in arrays]
    with tedsl.Target(target):
        output = declare(*inputs)
        return tedsl.build(ops.schedule(output), [*inputs, output])


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.astype("float64"), expected.astype("float64"))


def product(widen):
    def declare(a, b):
        k = te.reduce_axis((0, a.shape[1]), "k")
        element = lambda i, j: te.sum(widen(a[i, k]) * widen(b[k, j]), k)
        return te.compute((a.shape[0], b.shape[1]), element)

    return declare


WIDE, NARROW = product(lambda x: x.astype("float32")), product(lambda x: x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", ["llvm", AARCH64, ARMV7])
def test_bfloat16_converts_as_ml_dtypes_does(rng, target):
    every = np.arange(2**16, dtype="uint16").view("bfloat16")
    widened = built(lambda x: x.astype("float32"), every, target=target)(every)
    assert_array_equal(widened.view("uint32"), np.arange(2**16) << 16)
    low = rng.choice(np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32"), 2**16)
    for x in ((widened.view("uint32") | low).view("float32"), rng.integers(-(2**31), 2**31, 99)):
        assert_same(
            built(lambda x: x.astype("bfloat16"), x, target=target)(x), x.astype("bfloat16")
        )


@pytest.mark.parametrize(("dtype", "target"), [("bfloat16", "llvm"), ("float16", N1)])
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_each_operation_rounds_once(rng, dtype, target, op):
    a, b = rng.standard_normal((2, 1003)).astype(dtype)
    declare = lambda a, b: te.compute(
        a.shape, lambda i: te.if_then_else(a[i] < b[i], op(a[i], b[i]), te.max(-a[i], abs(b[i])))
    )
    kernel = built(declare, a, b, target=target)
    assert_same(kernel(a, b), np.where(a < b, op(a, b), np.maximum(-a, abs(b))))
    assert target != N1 or "fcvt" not in kernel.get_source("asm")


def test_bfloat16_constants_scalars_and_mixed_types():
    x, gain = te.placeholder((3,), "bfloat16"), te.var("gain", "bfloat16")
    y = te.compute((3,), lambda i: x[i] * gain + te.const(0.1, "bfloat16"))
    given, scalar = np.array([1, 2, 300], "bfloat16"), ml_dtypes.bfloat16
    kernel = tedsl.build(ops.schedule(y), [x, gain, y])
    doubled = built(lambda x: x + x, given)
    for _ in range(3):
        assert_same(kernel(given, 1.7), given * scalar(1.7) + scalar(0.1))
        assert_same(doubled(given), given + given)
    assert (x[0] + te.const(1, "float16")).dtype == "float32"
    assert float(te.max_value("bfloat16")) == float(ml_dtypes.finfo("bfloat16").max)


CASES = [
    ("bfloat16", WIDE, ZEN4, (24, 64, 32), r"vdpbf16ps"),
    (
        "bfloat16",
        lambda a, b: a.astype("float32") @ b.astype("float32"),
        ZEN4,
        (24, 64, 32),
        "vdpbf",
    ),
    ("bfloat16", WIDE, "llvm", (13, 77, 35), r"."),
    ("bfloat16", WIDE, N1, (8, 32, 16), r"fmla\s+v\d+\.4s"),
    ("bfloat16", WIDE, V2, (8, 32, 16), r"bfmmla"),
    ("bfloat16", WIDE, V2, (7, 34, 16), r"bfdot"),
    ("float16", WIDE, V2, (8, 32, 16), r"fmlal2"),
    ("float16", NARROW, N1, (8, 32, 32), r"fmla\s+v\d+\.8h"),
]


@pytest.mark.parametrize(("dtype", "declare", "target", "sizes", "instruction"), CASES)
def test_a_plain_product_gets_its_instruction(rng, dtype, declare, target, sizes, instruction):
    a, b = (rng.integers(-7, 8, shape).astype(dtype) for shape in (sizes[:2], sizes[1:]))
    kernel = built(declare, a, b, target=target)
    assert re.search(instruction, kernel.get_source("asm"))
    assert dtype != "float16" or "fcvt" not in kernel.get_source("asm")
    if can_run(target):
        assert_array_equal(
            kernel(a, b).astype("float64"), a.astype("float64") @ b.astype("float64")
        )


@pytest.mark.needs(*programs(V2))
@pytest.mark.parametrize("case", [each for each in CASES if each[2] in (N1, V2)])
def test_the_emulator_agrees_with_qemu_to_the_bit(rng, case):
    dtype, declare, target, sizes, _ = case
    spread = 70 if dtype == "bfloat16" else 5
    scaled = lambda shape: rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, spread, shape)
    a, b = scaled(sizes[:2]).astype(dtype), scaled(sizes[1:]).astype(dtype)
    a[0], a[1, ::2], b[:, 0] = 2.0**-spread, 0, -(2.0**-spread)
    kernel = built(declare, a, b, target=target)
    assert_same(kernel(a, b), run_under_qemu(kernel, a, b))


@pytest.mark.parametrize("target", ["llvm", V2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_operators_sum_in_float32(rng, dtype, target):
    x, w = (rng.standard_normal(each).astype(dtype) for each in ((1, 16, 3, 4), (16, 16, 1, 1)))
    expected = np.einsum("nchw,ocxy->nohw", x.astype("float64"), w.astype("float64"))
    for declare in (ops.conv2d, lambda x, w: ops.einsum("nchw,ocxy->nohw", x, w)):
        result = built(declare, x, w, target=target)(x, w)
        assert result.dtype == dtype
        assert_allclose(result.astype("float64"), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("bits", ["uint16", "int16"])
def test_a_bfloat16_that_is_held_in_an_integer_gets_the_same_instruction(rng, bits):
    declare = product(lambda x: tir.reinterpret("float32", x.astype("uint32") << 16))
    a, b = (rng.integers(-7, 8, shape).astype("bfloat16") for shape in ((24, 64), (64, 32)))
    given = a.view(bits), b.view(bits)
    assert "vdpbf16ps" in built(declare, *given, target=ZEN4).get_source("asm")
    assert_array_equal(built(declare, *given)(*given), a.astype("float32") @ b.astype("float32"))


def assert_no_rows_are_joined(kernel):
    hot = next(each for each in inner_loops(kernel) if "bfmmla" in each.counts)
    assert ".d[1]" not in hot.text and not hot.spills


@pytest.mark.needs(*programs(V2))
@pytest.mark.parametrize(("window", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_a_convolution_loads_the_rows_of_a_matrix_instruction_in_pairs(rng, window, stride):
    x = rng.integers(-2, 3, (2, 64, 4, 12 * stride)).astype("bfloat16")
    w, sides = rng.integers(-2, 3, (192, 64, window, window)).astype("bfloat16"), window // 2
    settings = {"stride": stride, "padding": sides, "algorithm": "direct"}
    kernel = built(lambda x: ops.conv2d(x, te.constant(w), **settings), x, target=V2)
    assert_no_rows_are_joined(kernel)
    padded = np.pad(x.astype("float32"), [(0, 0), (0, 0), (sides, sides), (sides, sides)])
    windows = sliding_window_view(padded, (window, window), (2, 3))[:, :, ::stride, ::stride]
    wanted = np.einsum("nchwyx,ocyx->nohw", windows, w.astype("float32"))
    assert_same(run_under_qemu(kernel, x), wanted.astype("bfloat16"))


@pytest.mark.needs(*programs(V2))
def test_a_product_loads_the_rows_of_a_matrix_instruction_in_pairs(rng):
    a, b = (rng.integers(-7, 8, shape).astype("bfloat16") for shape in ((134, 32), (32, 140)))
    kernel = built(WIDE, a, b, target=V2)
    assert_no_rows_are_joined(kernel)
    assert_array_equal(run_under_qemu(kernel, a, b), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize("target", [N1, V2])
def test_a_product_that_sums_in_float16_keeps_its_tile_in_registers(target):
    a = np.ones((96, 96), "float16")
    assert not inner_loops(built(NARROW, a, a, target=target))[0].spills


def test_a_warm_call_takes_bfloat16_and_no_other_type_of_its_size(monkeypatch):
    x = np.array([1, 2, 300], "bfloat16")
    doubled = built(lambda x: x + x, x)
    for _ in range(3):
        doubled(x)
    for other in ("uint16", "float16"):
        with pytest.raises(tedsl.CallError):
            doubled(x.view(other))
    monkeypatch.delattr("tedsl.driver.kernel.arguments.read_arguments")
    assert_same(doubled(x), x + x)
