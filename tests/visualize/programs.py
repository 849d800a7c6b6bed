"""Small scheduled programs to look at. Each returns a schedule and its arguments."""

import numpy as np

from tedsl import te

# Fixed, so that what is printed does not depend on the host.
HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def matmul(rows=21, columns=29, tile=(4, 8)):
    A = te.placeholder((rows, 40), name="A")
    B = te.placeholder((40, columns), name="B")
    k = te.reduce_axis((0, 40), name="k")
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, *tile)
    s[C].reorder(io, jo, k, ii, ji)
    s[C].vectorize(ji)
    s[C].parallel(io)
    return s, [A, B, C]


def register_tile(rows, columns, unroll=True):
    A = te.placeholder((rows * 4, 100), name="A")
    B = te.placeholder((100, columns * 4), name="B")
    k = te.reduce_axis((0, 100), name="k")
    C = te.compute(
        (rows * 4, columns * 4), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C"
    )
    s = te.create_schedule(C.op)
    tile = s.cache_write(C, "local")
    _, jo, _, _ = s[C].tile(*C.op.axis, rows, columns)
    s[tile].compute_at(s[C], jo)
    i, j = s[tile].op.axis
    s[tile].reorder(*s[tile].op.reduce_axis, i, j)
    if unroll:
        s[tile].unroll(i)
    s[tile].vectorize(j)
    return s, [A, B, C]


def blur():
    image = te.placeholder((34, 18), name="image")
    across = te.compute(
        (34, 16), lambda y, x: image[y, x] + image[y, x + 1] + image[y, x + 2], name="across"
    )
    down = te.compute(
        (32, 16), lambda y, x: across[y, x] + across[y + 1, x] + across[y + 2, x], name="down"
    )
    s = te.create_schedule(down.op)
    s[across].compute_at(s[down], down.op.axis[0])
    s[across].rolling_buffer()
    s[down].vectorize(down.op.axis[1])
    return s, [image, down]


def row_sums():
    n = te.var("n")
    A = te.placeholder((n, 64), name="A")
    k = te.reduce_axis((0, 64), name="k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    outer, _ = s[B].split(B.op.axis[0], factor=8)
    s[B].parallel(outer)
    s[B].vectorize(k)
    return s, [A, B]


def layers():
    """Has a stage for the build, a view, a fused loop and an update in place."""
    x = te.placeholder((4, 6), name="x")
    scale = te.constant(np.arange(24, dtype="float32"), name="scale")
    doubled = te.compute((24,), lambda i: scale[i] * 2, name="doubled")
    grown = te.compute((4, 6), lambda i, j: te.exp(x[i, j]), name="grown")
    flat = te.compute((24,), lambda i: grown[i // 6, i % 6], name="flat")
    scaled = te.compute((24,), lambda i: flat[i] * doubled[i], name="scaled")
    k = te.reduce_axis((0, 24), name="k")
    total = te.compute((), lambda: te.sum(scaled[k], axis=k), name="total")
    s = te.create_schedule(total.op)
    s[grown].fuse(*grown.op.axis)
    return s, [x, total]


def refused():
    """`B` is attached inside one of its two readers."""
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda i: A[i] + 1, name="B")
    C = te.compute((8,), lambda i: B[i] * 2, name="C")
    D = te.compute((8,), lambda i: B[i] + C[7 - i], name="D")
    s = te.create_schedule(D.op)
    s[B].compute_at(s[C], C.op.axis[0])
    s[D].unroll(D.op.axis[0])
    return s, [A, D]
