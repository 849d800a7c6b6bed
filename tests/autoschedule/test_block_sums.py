"""Products with a scale for each block, and products of signed bytes, against NumPy."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te
from tests.support import can_run

ZEN4, HASWELL = (f"llvm -mtriple=x86_64-linux-gnu -mcpu={each}" for each in ("znver4", "haswell"))
N1 = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
TARGETS = [(ZEN4, "vpdpbusd"), (HASWELL, "vpmadd"), (N1, "sdot")]


def i32(value):
    return value.astype("int32")


def paired(levels, x, j):
    return lambda n, b: te.sum(
        (i32(levels[n, b, j] & 15) - 8) * i32(x[b, j])
        + (i32(levels[n, b, j] >> 4) - 8) * i32(x[b, j + 16]),
        j,
    )


def unpacked(levels, x, _):
    def level(n, b, v):
        byte = levels[n, b, v % 16]
        return (te.if_then_else(v < 16, byte & 15, byte >> 4) - 8).astype("int8")

    w, k = te.compute((*levels.shape[:2], 32), level), te.reduce_axis((0, 32), "k")
    return lambda n, b: te.sum(i32(w[n, b, k]) * i32(x[b, k]), k)


@pytest.mark.parametrize(("target", "instruction"), TARGETS)
@pytest.mark.parametrize("spelling", [paired, unpacked])
@pytest.mark.parametrize("is_constant", [False, True])
def test_four_bit_matrix_times_a_vector(rng, target, instruction, spelling, is_constant):
    rows, blocks = 45, 19
    levels, scales = rng.integers(0, 256, (rows, blocks, 16), "uint8"), rng.random((rows, blocks))
    arrays = [levels, scales.astype("float32"), rng.integers(-128, 128, (blocks, 32), "int8")]
    first = 2 * is_constant
    inputs = [te.placeholder(each.shape, each.dtype) for each in arrays[first:]]
    w, scale, x = *map(te.constant, arrays[:first]), *inputs
    dots = te.compute((rows, blocks), spelling(w, x, te.reduce_axis((0, 16), "j")))
    b = te.reduce_axis((0, blocks), "b")
    y = te.compute((rows,), lambda n: te.sum(dots[n, b] * scale[n, b], b))
    program = tedsl.lower(ops.schedule(y, target), [*inputs, y], target=target)
    kernel = tedsl.build(program)
    assert instruction in kernel.get_source("asm")
    assert program.memory.constant_bytes < 2 * (levels.nbytes + 4 * scales.size)
    if can_run(target):
        whole = i32(np.concatenate([levels & 15, levels >> 4], -1)) - 8
        expected = ((whole * arrays[2]).sum(-1) * scales).sum(-1)
        assert_allclose(kernel(*arrays[first:]), expected, rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("target", ["llvm", N1])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blockwise_dense_at_any_number_of_rows(rng, target, bits):
    levels, scales = rng.integers(0, 256, (37, 3, 4 * bits), "uint8"), rng.random((37, 3), "f")
    x = te.placeholder((te.var("rows"), 96))
    y = ops.blockwise_dense(x, te.constant(levels), te.constant(scales), None, bits, True)
    kernel = tedsl.build(ops.schedule(y, target), [x, y], target)
    planes = [levels >> at & 2**bits - 1 for at in range(0, 8, bits)]
    weight = (i32(np.stack(planes, -1)) - 2 ** (bits - 1)) * scales[..., None, None]
    for rows in (0, 1, 2, 13):
        # With this peak in each block, rounding to 8 bits changes nothing.
        given = rng.integers(-127, 128, (rows, 96)).astype("float32")
        given[:, ::32] = 127
        assert_allclose(kernel(given), given @ weight.reshape(37, 96).T, rtol=1e-4, atol=0.05)


@pytest.mark.parametrize("shape", [(1, 520), (7, 64)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_signed_bytes_use_vnni_and_stay_exact(rng, shape, is_constant):
    a, b = (rng.choice([-128, 127, -1, 5], x).astype("int8") for x in (shape, (48, shape[1])))
    arrays = [a] if is_constant else [a, b]
    inputs = [te.placeholder(each.shape, "int8") for each in arrays]
    y = i32(inputs[0]) @ i32(te.constant(b) if is_constant else inputs[1]).T
    kernel = tedsl.build(ops.schedule(y, ZEN4), [*inputs, y], ZEN4)
    assert re.search(r"vpdpbusd.*zmm", kernel.get_source("asm"))
    if can_run(ZEN4):
        assert_array_equal(kernel(*arrays), i32(a) @ i32(b).T)


@pytest.mark.parametrize("seed", range(12))
def test_random_sums_of_sums(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    m, n, blocks, terms = (int(pick(1, 2, 3, 7, 16, 20, 33)) for _ in range(4))
    dtype, order = pick("int8", "uint8", "int16", "float32"), pick("nbj", "bjn", "bnj", "jnb")
    sizes, wide = {"n": n, "b": blocks, "j": terms}, "float32" if dtype == "float32" else "int32"
    w = rng.integers(0, 100, [sizes[each] for each in order]).astype(dtype)
    x = rng.integers(-100, 100, (m, blocks, terms)).astype(pick("int8", dtype))
    arrays, is_max = pick([x], [x, w]), pick(False, False, True)
    X = te.placeholder((pick(m, te.var("m")), blocks, terms), x.dtype)
    W = te.placeholder(w.shape, dtype) if arrays[1:] else te.constant(w)
    j, b = te.reduce_axis((0, terms), "j"), te.reduce_axis((0, blocks), "b")

    def dot(i, c, k):
        weight = W(*({"n": c, "b": k, "j": j}[each] for each in order))
        return te.sum(weight.astype(wide) * X[i, k, j].astype(wide), j)

    dots = te.compute((X.shape[0], n, blocks), dot)
    y = te.compute(
        dots.shape[:2], lambda i, c: (te.max if is_max else te.sum)(dots[i, c, b] * 2, b)
    )
    kernel = tedsl.build(ops.schedule(y), [*[X, W][: len(arrays)], y])
    expected = 2 * np.einsum(f"mbj,{order}->mnb", x.astype("int64"), w.astype("int64"))
    assert_allclose(kernel(*arrays), expected.max(2) if is_max else expected.sum(2), rtol=1e-6)
