"""Write an intrinsic, let `verify` find its bug, fix it, and tensorize a matrix product with it.

The instruction is SSE2's `pmaddwd` on x86 and NEON's `smull` on AArch64: whichever this machine
has. Both multiply 16-bit integers into 32-bit ones.
"""

import numpy as np

import tedsl
from tedsl import te, tir

IS_X86 = tedsl.Target("llvm").architecture.name == "x86_64"
TWO = tir.const(2, "uint32")


def pair_products(a, b):
    """For two int16x8 vectors, the int32x4 `a[2*i] * b[2*i] + a[2*i + 1] * b[2*i + 1]`."""
    if IS_X86:
        return tir.call_llvm_pure_intrin("int32x4", "llvm.x86.sse2.pmadd.wd", TWO, a, b)
    even, odd = (
        tir.call_llvm_pure_intrin(
            "int32x4", "llvm.aarch64.neon.smull", TWO, *(tir.Shuffle([v], lanes) for v in (a, b))
        )
        for lanes in ([0, 2, 4, 6], [1, 3, 5, 7])
    )
    return even + odd


def dot_4x2(accumulates):
    """Four dot products of two terms each."""
    # First say what it computes, as for any tensor.
    a, b = te.placeholder((2,), "int16", "a"), te.placeholder((4, 2), "int16", "b")
    k = te.reduce_axis((0, 2), "k")
    c = te.compute(
        (4,), lambda i: te.sum(a[k].astype("int32") * b[i, k].astype("int32"), axis=k), "c"
    )

    # Then say how: from scratch, to start a sum, and to add to one.
    def statements(ins, outs):
        pair = tir.reinterpret("int16x8", tir.Broadcast(ins[0].vload([0], "int32"), 4))
        products = pair_products(pair, ins[1].vload([0, 0], "int16x8"))
        so_far = outs[0].vload([0], "int32x4") if accumulates else 0
        return (
            outs[0].vstore([0], products),
            outs[0].vstore([0], tir.const(0, "int32x4")),
            outs[0].vstore([0], so_far + products),
        )

    return te.decl_tensor_intrin(c.op, statements, name="dot_4x2")


try:
    dot_4x2(accumulates=False).verify()
except tedsl.IntrinsicError as error:
    print(f"An update that forgets the sum so far is caught:\n{error}\n")
else:
    raise AssertionError("the wrong intrinsic passed")

intrinsic = dot_4x2(accumulates=True)
intrinsic.verify()

# The weights keep each pair of terms together. Of their ten columns, two fill no whole tile.
data = te.placeholder((6, 32), "int16", "data")
weight = te.placeholder((16, 10, 2), "int16", "weight")
step, term = te.reduce_axis((0, 16), "step"), te.reduce_axis((0, 2), "term")
out = te.compute(
    (6, 10),
    lambda i, j: te.sum(
        data[i, 2 * step + term].astype("int32") * weight[step, j, term].astype("int32"),
        axis=[step, term],
    ),
    "out",
)
s = te.create_schedule(out.op)
outer, inner = s[out].split(out.op.axis[1], factor=4)
s[out].reorder(outer, step, inner, term)
s[out].tensorize(inner, intrinsic)
print(tedsl.lower(s, [data, weight, out]))

rng = np.random.default_rng(0)
x, w = (rng.integers(-1000, 1000, each.shape, np.int16) for each in (data, weight))
expected = np.einsum("ist,sjt->ij", x.reshape(6, 16, 2), w, dtype=np.int32)
np.testing.assert_array_equal(tedsl.build(s, [data, weight, out])(x, w), expected)
print("\nThe tensorized product equals NumPy's.")
