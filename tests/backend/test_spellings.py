"""Plain expressions become their one instruction, however they are spelt."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te, tir
from tedsl.visualize.assembly import inner_loops
from tests.support import AARCH64, ARMV7, fenced

DOT = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
ICELAKE = "llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server"
LENGTH = 2048


def wide(x, dtype="int32"):
    return x.astype(dtype)


def operands(rng, *placeholders):
    arrays = []
    for each in placeholders:
        info = np.iinfo(each.dtype)
        values = rng.integers(info.min, info.max, each.shape, str(each.dtype), endpoint=True)
        edges = rng.choice(np.array([info.min, info.max], str(each.dtype)), each.shape)
        arrays.append(np.where(rng.random(each.shape) < 0.2, edges, values))
    return arrays


def check(rng, args, loop, lanes, target, mnemonics, reference):
    """Vectorises a loop of the last argument, and returns the hot loop if it has the mnemonics."""
    out = args[-1]
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(loop, lanes)[1])
    kernel = tedsl.build(s, args, target)
    if kernel.emulated or not kernel.target.is_foreign:
        arrays = operands(rng, *args[:-1])
        expected = reference(*(each.astype("int64") for each in arrays))
        assert_array_equal(kernel(*map(fenced, arrays)), expected.astype(out.dtype))
    loops = inner_loops(kernel.get_source("asm"), target)
    found = [each for each in loops if each.counts.keys() >= set(mnemonics.split())]
    assert found, loops
    return found[0]


def fixed_product(a, b):
    return ((a * b + 2**14) >> 15).clip(None, 32767)


# The instruction, the types of the operands and the result, the meaning, and some spellings.
IDIOMS = [
    ("uqadd", "uint8 uint8", lambda a, b: (a + b).clip(0, 255), [
        lambda a, b: te.min(wide(a) + b, 255),
        lambda a, b: te.max(0, te.min(255, wide(a, "uint16") + wide(b, "uint16"))),
        lambda a, b: te.if_then_else(wide(a) + b > 255, 255, wide(a) + b),
        lambda a, b: tir.Select(wide(a) + b < 256, a + b, te.const(255, "uint8")),
        lambda a, b: te.if_then_else(a > 255 - b, 255, a + b),
        lambda a, b: a + te.min(b, ~a),
        lambda a, b: te.if_then_else(a + b < a, te.const(255, "uint8"), a + b),
    ]),
    ("uqadd", "uint8 uint8", lambda a, b: (a + 2).clip(0, 255), [lambda a, b: te.min(a + 2, 255)]),
    ("uqsub", "uint8 uint8", lambda a, b: (a - b).clip(0), [
        lambda a, b: te.max(wide(a) - b, 0),
        lambda a, b: te.if_then_else(a > b, a - b, 0),
        lambda a, b: te.max(a, b) - b,
        lambda a, b: a - te.min(a, b),
    ]),
    ("urhadd", "uint8 uint8", lambda a, b: (a + b + 1) // 2, [
        lambda a, b: (a + 1 + b) // 2,
        lambda a, b: (1 + (wide(a, "uint16") + b)) >> 1,
        lambda a, b: te.truncdiv(wide(a) + wide(b) + 1, 2),
    ]),
    ("uabd", "uint8 uint8", lambda a, b: abs(a - b), [
        lambda a, b: te.abs(wide(a, "int16") - b),
        lambda a, b: te.if_then_else(a < b, b - a, a - b),
        lambda a, b: te.max(a, b) - te.min(b, a),
        lambda a, b: te.max(wide(a) - b, wide(b) - a),
    ]),
    ("sqrshrun", "int16 uint8", lambda a, b: ((a + 8) >> 4).clip(0, 255), [
        lambda a, b: te.min(te.max((a + 8) // 16, 0), 255),
        lambda a, b: te.max(te.min(((a >> 3) + 1) >> 1, 255), 0),
        lambda a, b: te.if_then_else(
            (x := (a + 8) >> 4) < 0, 0, te.if_then_else(x > 255, 255, x)
        ),
    ]),
    ("sqrdmulh", "int16 int16", fixed_product, [
        lambda a, b: te.min((wide(a) * b + 16384) >> 15, 32767),
        lambda a, b: te.min(te.max((2 * wide(a, "int64") * b + 2**15) >> 16, -32768), 32767),
        lambda a, b: te.min((wide(a, "int64") * b * 2 + 2**15) // 2**16, 32767),
    ]),
    ("sqrdmulh", "int16 int16", lambda a, b: fixed_product(a, 23170), [
        lambda a, b: (a * 23170 + 16384) >> 15
    ]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("mnemonic", "types", "meaning", "spelling"),
    [(*row[:3], each) for row in IDIOMS for each in row[3]],
    ids=[f"{row[0]}-{at}" for row in IDIOMS for at in range(len(row[3]))],
)
def test_each_spelling_is_one_instruction(rng, mnemonic, types, meaning, spelling):
    operand, result = types.split()
    a, b = (te.placeholder((LENGTH,), operand) for _ in "ab")
    out = te.compute((LENGTH,), lambda i: spelling(a[i], b[i]).astype(result))
    lanes = 128 // np.iinfo(operand).bits
    loop = check(rng, [a, b, out], out.op.axis[0], lanes, AARCH64, mnemonic, meaning)
    assert loop.counts.keys() <= {mnemonic, "ldr", "str", "add", "cmp", "b"}


def product(a, b):
    return wide(a) * wide(b)


@pytest.mark.parametrize(
    ("target", "types", "mnemonics"),
    [
        (DOT, "int8 int8", "sdot"),
        (DOT, "uint8 uint8", "udot"),
        (AARCH64, "int8 int8", "smull sadalp"),
        (ARMV7, "uint8 uint8", "vmull vpadal"),
        (ARMV7, "int16 int16", "vmlal"),
        (ICELAKE, "int8 uint8", "vpdpbusd"),
        (HASWELL, "int8 int8", "vpmaddwd"),
    ],
)
def test_products_summed_over_a_vector_loop(rng, target, types, mnemonics):
    a, b = (te.placeholder((2, 2003), each) for each in types.split())
    k = te.reduce_axis((0, 2003))
    out = te.compute((2,), lambda i: te.sum(product(a[i, k], b[i, k]), axis=k))
    check(rng, [a, b, out], k, 32, target, mnemonics, lambda x, y: (x * y).sum(1))


@pytest.mark.parametrize(
    ("target", "types", "depth", "mnemonics"),
    [
        (DOT, "int8 int8", 4, "sdot"),
        (DOT, "uint8 uint8", 16, "udot"),
        (DOT, "int8 int8", 67, "sdot"),
        (ICELAKE, "uint8 int8", 4, "vpdpbusd"),
        (HASWELL, "uint8 uint8", 4, "vpmaddwd"),
        (HASWELL, "int16 int16", 2, "vpmaddwd"),
    ],
)
def test_products_summed_inside_a_vector_loop(rng, target, types, depth, mnemonics):
    a, b = map(te.placeholder, [(depth,), (300, depth)], types.split())
    k = te.reduce_axis((0, depth))
    out = te.compute((300,), lambda i: te.sum(product(a[k], b[i, k]), axis=k))
    check(rng, [a, b, out], out.op.axis[0], 8, target, mnemonics, lambda x, y: y @ x)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("target", [ARMV7, AARCH64])
def test_a_long_multiply_add_by_a_scalar(rng, target, dtype):
    a, b = te.placeholder((40,), dtype), te.placeholder((40, 64), dtype)
    k = te.reduce_axis((0, 40))
    out = te.compute((64,), lambda i: te.sum(product(a[k], b[k, i]), axis=k))
    mnemonic = "vmlal" if target == ARMV7 else "umlal" if dtype == "uint8" else "smlal"
    check(rng, [a, b, out], out.op.axis[0], 16, target, mnemonic, np.matmul)


def test_256_values_that_fit_neither_kind_of_byte_are_summed_as_words(rng):
    a, k = te.placeholder((256, 4), "int16"), te.reduce_axis((0, 4))
    out = te.compute((256,), lambda i: te.sum(te.min(te.max(a[i, k], -1), 254) * 127, axis=k))
    meaning = lambda x: x.clip(-1, 254).sum(1) * 127
    check(rng, [a, out], out.op.axis[0], 8, HASWELL, "vpmaddwd", meaning)


@pytest.mark.parametrize("attached", [False, True])
def test_a_stored_sum_is_known_to_be_short(rng, attached):
    a, k = te.placeholder((LENGTH + 8,), "uint8"), te.reduce_axis((0, 9))
    total = te.compute((LENGTH,), lambda i: te.sum(wide(a[i + k]), axis=k))
    mean = te.compute((LENGTH,), lambda i: (total[i] // 9).astype("uint8"))
    s = te.create_schedule(mean.op)
    outer, inner = s[mean].split(mean.op.axis[0], 16)
    s[mean].vectorize(inner)
    s[total].vectorize(total.op.axis[0])
    if attached:
        s[total].compute_at(s[mean], outer)
    kernel, values = tedsl.build(s, [a, mean], AARCH64), rng.integers(0, 256, LENGTH + 8, "uint8")
    values[:20] = 255
    assert "sqdmulh" in kernel.get_source("asm")
    assert_array_equal(kernel(values), np.convolve(values, np.ones(9, int), "valid") // 9)


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize(
    ("target", "load", "store"), [(ARMV7, "vld", "vst"), (AARCH64, "ld", "st")]
)
def test_interleaved_channels_are_structure_loads_and_stores(rng, target, load, store, channels):
    pixels, planes = (te.placeholder(x, "uint8") for x in [(500, channels), (channels, 500)])
    c = te.reduce_axis((0, channels))
    peak = te.compute((500,), lambda x: te.max(pixels[x, c], axis=c))
    woven = te.compute((500, channels), lambda x, c: planes[c, x])
    flat = te.compute((500 * channels,), lambda i: planes[i % channels, i // channels])
    loads, stores = f"{load}{channels}", f"{store}{channels}"
    check(rng, [pixels, peak], peak.op.axis[0], 16, target, loads, lambda x: x.max(1))
    check(rng, [planes, woven], woven.op.axis[0], 16, target, stores, lambda x: x.T)
    check(
        rng, [planes, flat], flat.op.axis[0], 16 * channels, target, stores, lambda x: x.T.ravel()
    )


@pytest.mark.parametrize(
    ("target", "size", "dtype", "mnemonic"),
    [
        (AARCH64, 256, "uint8", "tbl"),
        (AARCH64, 10, "int32", "tbl"),
        (ARMV7, 16, "int16", "vtbl"),
        (HASWELL, 32, "uint8", "vpshufb"),
        (ICELAKE, 64, "int8", "vpermb"),
    ],
)
def test_a_small_table_is_looked_up_in_registers(rng, target, size, dtype, mnemonic):
    x, table = te.placeholder((LENGTH,), "uint8"), te.placeholder((size,), dtype)
    out = te.compute((LENGTH,), lambda i: table[te.min(x[i], size - 1)])
    meaning = lambda x, table: table[x.clip(0, size - 1)]
    check(rng, [x, table, out], out.op.axis[0], 32, target, mnemonic, meaning)


@pytest.mark.parametrize("wrong", [16, -1])
def test_a_lookup_outside_its_table_is_still_refused(wrong):
    x, table = te.placeholder((64,), "int8"), te.constant(np.arange(16, dtype="uint8")[::-1])
    out = te.compute((64,), lambda i: table[x[i]])
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], 16)[1])
    kernel, positions = tedsl.build(s, [x, out], AARCH64), np.arange(64, dtype="int8") % 16
    assert "tbl" in kernel.get_source("asm")
    assert_array_equal(kernel(positions), 15 - positions)
    positions[37] = wrong
    with pytest.raises(tedsl.BoundsError, match=f"was {wrong}"):
        kernel(positions)
