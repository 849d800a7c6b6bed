"""Bit-serial convolutions and dense layers are exact on every target, and use its instructions."""

import numpy as np
import pytest

import tedsl
from benchmarks.arm_bitserial import CASES, TARGETS, excess
from tedsl import ops, te
from tedsl.ir.dtypes import as_dtype
from tedsl.ops.bitserial.counters import COUNTERS, counter_for
from tedsl.ops.bitserial.tile import Depth, tile_intrinsic
from tedsl.testing import inner_loops
from tedsl.topi.testing import conv2d_nhwc_python
from tests.support import AARCH64, ARMV7, fenced

DOTPROD = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
# Each counter's target, and what its inner loop must hold.
MACHINES = {
    "vpadal": (ARMV7, ["vcnt", "vpadal"]),
    "uadalp": (AARCH64, ["cnt", "uadalp"]),
    "udot": (DOTPROD, ["cnt", "udot"]),
    "shifts": (X86 + "x86-64", ["psrlw"]),
    "pshufb_ssse3": (X86 + "core2", ["pshufb"]),
    "pshufb_avx2": (X86 + "haswell", ["vpshufb"]),
    "pshufb_avx512bw": (X86 + "skylake-avx512", ["vpshufb"]),
    "vpopcnt": (X86 + "icelake-server", ["vpopcntd"]),
}


def operand(rng, shape, bits, ones, dtype):
    values = np.full(shape, 2**bits - 1) if ones else rng.integers(0, 2**bits, shape)
    return fenced(values.astype(dtype))


def signed(weights, bits, unipolar):
    return 2 * weights.astype(int) - (2**bits - 1) if unipolar else weights.astype(int)


def build_conv(target, data_shape, weight_shape, bits=(1, 1), unipolar=False, relu=False, stride=1,
               padding=1, dtype="uint32", out_dtype="int16"):  # fmt: skip
    with tedsl.Target(target):
        data = te.placeholder(data_shape, dtype, "data")
        weight = te.placeholder(weight_shape, dtype, "weight")
        out = ops.bitserial_conv2d(
            data, weight, stride, padding, *bits, "uint8", out_dtype, unipolar
        )
        out = ops.relu(out) if relu else out
        return tedsl.build(ops.schedule(out), [data, weight, out])


def check_conv(rng, target, data_shape, weight_shape, bits=(1, 1), unipolar=False, relu=False,
               stride=1, padding=1, dtype="uint32", out_dtype="int16"):  # fmt: skip
    """On random values and on all ones, into an output that starts as rubbish."""
    kernel = build_conv(
        target, data_shape, weight_shape, bits, unipolar, relu, stride, padding, dtype, out_dtype
    )
    for ones in (False, True):
        data = operand(rng, data_shape, bits[0], ones, dtype)
        weights = operand(rng, weight_shape, bits[1], ones, dtype)
        expected = conv2d_nhwc_python(data, signed(weights, bits[1], unipolar), stride, padding)
        out = fenced(np.full(expected.shape, 77, out_dtype))
        kernel(data, weights, out)
        np.testing.assert_array_equal(out, expected.clip(0) if relu else expected)
    return kernel


HAZARDS = {
    "8 channels": {"data_shape": (1, 5, 6, 8), "weight_shape": (3, 3, 8, 8), "unipolar": True},
    "16 channels": {"data_shape": (2, 6, 6, 16), "weight_shape": (3, 3, 16, 24), "stride": 2},
    "24 channels": {"data_shape": (1, 4, 7, 24), "weight_shape": (1, 3, 24, 10), "bits": (3, 2)},
    "48 channels, unequal padding": {
        "data_shape": (3, 5, 4, 48), "weight_shape": (3, 2, 48, 16), "padding": (0, 2, 1, 0),
        "stride": (2, 1), "bits": (2, 2), "unipolar": True, "dtype": "uint8",
    },
    "sums past int16": {
        "data_shape": (1, 3, 4, 512), "weight_shape": (3, 3, 512, 8), "bits": (2, 2),
        "out_dtype": "int32",
    },
    "primes": {"data_shape": (1, 3, 5, 37), "weight_shape": (2, 2, 37, 67), "dtype": "int8"},
}  # fmt: skip


@pytest.mark.parametrize("target", ["llvm", ARMV7, pytest.param(AARCH64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_convolution_is_exact_on_awkward_shapes(rng, hazard, target):
    check_conv(rng, target, **HAZARDS[hazard])


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "unipolar", "relu"), CASES)
def test_full_size_layers_are_exact_on_armv7(rng, bits, unipolar, relu):
    check_conv(rng, ARMV7, (1, 56, 56, 64), (3, 3, 64, 64), bits, unipolar, relu)


@pytest.mark.parametrize("target", ["llvm", pytest.param(DOTPROD, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("bits", "unipolar", "relu"), CASES)
def test_both_polarities_are_exact_on_threads(rng, threads, bits, unipolar, relu, target):
    threads(3)
    check_conv(rng, target, (1, 20, 20, 64), (3, 3, 64, 64), bits, unipolar, relu)


@pytest.mark.parametrize("target", ["llvm", pytest.param(ARMV7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pack_dtype", ["uint16", "uint32", "uint64"])
def test_planes_are_packed_in_the_type_that_is_asked_for(rng, pack_dtype, target):
    x, w = rng.integers(0, 4, (1, 5, 6, 70), "int8"), rng.integers(0, 2, (3, 3, 70, 12), "uint32")
    with tedsl.Target(target):
        data = te.placeholder(x.shape, "int8")
        out = ops.bitserial_conv2d(data, te.constant(w), 1, 1, 2, 1, pack_dtype)
        s = ops.schedule(out)
        program = tedsl.lower(s, [data, out])
    planes = [each.op.output(0) for each in s.stages if each.op.name.endswith("_planes")]
    assert [each.dtype for each in planes] == [pack_dtype] * 2
    expected = conv2d_nhwc_python(x, signed(w, 1, True), 1, 1)
    np.testing.assert_array_equal(tedsl.build(program)(x), expected)


def test_relu_is_fused_and_keeps_the_arm_instructions(rng):
    kernel = check_conv(rng, ARMV7, (1, 8, 8, 32), (3, 3, 32, 16), (2, 1), True, relu=True)
    assert all(each in kernel.get_source("asm") for each in ("vcnt", "vpadd", "vpadal"))
    assert "bitserial_conv2d" not in [each.name for each in kernel.memory.buffers]


@pytest.mark.parametrize("name", MACHINES)
def test_the_inner_loop_counts_bits_without_spilling(name):
    target, wanted = MACHINES[name]
    assert counter_for(tedsl.Target(target)).name == name
    kernel = build_conv(target, (1, 56, 56, 64), (3, 3, 64, 64))
    loop = inner_loops(kernel)[0]
    assert all(loop.counts[each] >= 4 for each in wanted), loop
    assert loop.spills == 0, loop.text


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [CASES[0], CASES[-1]], ids=str)
def test_arm_kernels_stay_within_twice_the_fewest_instructions(case, target):
    assert 1 < excess(TARGETS[target], *case) < 2


@pytest.mark.parametrize("counter", COUNTERS, ids=lambda each: each.name)
@pytest.mark.parametrize(
    "depth",
    [
        Depth(2, 2, 3, 2, as_dtype("uint8")),
        pytest.param(Depth(1, 1, 2, 67, as_dtype("uint64")), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_intrinsic_agrees_with_its_declaration(counter, depth):
    # `vpopcnt` names no instruction, so it runs anywhere.
    target = tedsl.Target("llvm" if counter.name == "vpopcnt" else MACHINES[counter.name][0])
    if target.is_foreign and target.architecture.name == "x86_64":
        pytest.skip(f"this CPU lacks {counter.feature}")
    tile_intrinsic(counter, depth, 2, counter.vector_bytes // depth.word_bytes + 3).verify(target)


@pytest.mark.parametrize(
    ("target", "rows", "depth", "columns"),
    [("llvm", 6, 1000, 50), ("llvm", 1, 1, 1), (ARMV7, 2, 140_000, 4), (AARCH64, 5, 70, 9)],
)
def test_dense_is_exact_however_deep(rng, target, rows, depth, columns):
    with tedsl.Target(target):
        data = te.placeholder((rows, depth), "uint8", "data")
        weight = te.placeholder((columns, depth), "uint8", "weight")
        out = ops.bitserial_dense(data, weight, 2, 1, out_dtype="int32")
        kernel = tedsl.build(ops.schedule(out), [data, weight, out])
    for ones in (False, True):
        x, w = (
            operand(rng, data.shape, 2, ones, "uint8"),
            operand(rng, weight.shape, 1, ones, "uint8"),
        )
        np.testing.assert_array_equal(kernel(x, w), x.astype(int) @ signed(w, 1, True).T)


def test_constant_weights_and_symbolic_sizes_read_only_the_low_bits(rng):
    weights = rng.integers(0, 2, (3, 3, 40, 12)).astype(bool)
    data = te.placeholder((te.var("n"), te.var("h"), te.var("w"), 40), "int16", "data")
    out = ops.bitserial_conv2d(data, te.constant(weights), 1, 1, 2, 1)
    kernel = tedsl.build(ops.schedule(out), [data, out])
    for shape in [(1, 1, 1, 40), (2, 5, 11, 40)]:
        values = rng.integers(-999, 999, shape).astype("int16")
        expected = conv2d_nhwc_python(values & 3, signed(weights, 1, True), 1, 1)
        np.testing.assert_array_equal(kernel(values), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": (2, 2)}, r"(?s)41472, which int16 cannot hold.*int32"),
        ({"bits": (16, 16), "out_dtype": "int64"}, "past int32"),
        ({"unipolar": True, "out_dtype": "uint16"}, "from -4608 to 4608"),
        ({"dtype": "float32"}, "holds float32"),
        ({"dtype": "uint8", "bits": (9, 1)}, "activation_bits is 9"),
        ({"bits": (1, 0)}, "weight_bits is 0"),
        ({"out_dtype": "float32"}, "integer type"),
        ({"padding": 0}, "larger than the padded data"),
        ({"stride": 0}, "stride is 0"),
    ],
)
def test_bad_declarations_are_refused(changes, message):
    with pytest.raises(tedsl.DeclarationError, match=message):
        build_conv("llvm", (1, 2, 2, 512), (3, 3, 512, 8), **changes)


def test_mismatched_channels_are_refused():
    with pytest.raises(tedsl.DeclarationError, match="must match the data's last"):
        build_conv("llvm", (1, 4, 4, 32), (3, 3, 64, 8))
