"""A matrix product, taken from three plain loops to a packed, tiled and threaded kernel.

The declaration never changes. Each step edits the schedule, checks the answer and prints the speed.
"""

import numpy as np

import tedsl
from tedsl import te

SIZE = 512
A = te.placeholder((SIZE, SIZE), name="A")
B = te.placeholder((SIZE, SIZE), name="B")
k = te.reduce_axis((0, SIZE), name="k")
C = te.compute((SIZE, SIZE), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
i, j = C.op.axis

rng = np.random.default_rng(0)
a, b = rng.normal(size=(2, SIZE, SIZE)).astype("float32")
expected = np.einsum("ik,kj->ij", a.astype("float64"), b.astype("float64"))


def report(step, s):
    kernel = tedsl.build(s, [A, B, C])
    c = kernel(a, b)
    np.testing.assert_allclose(c, expected, atol=1e-3)
    seconds = kernel.time_evaluator(number=1, repeat=3, min_repeat_ms=30)(a, b, c).min
    print(f"{step:<28}{2 * SIZE**3 / seconds / 1e9:7.1f} GFLOP/s")


s = te.create_schedule(C.op)
report("three loops", s)

# Walk along the rows of B, not down its columns.
s[C].reorder(i, k, j)
report("reordered", s)

s[C].vectorize(j)
report("vectorized", s)

# Every multiply-add above loads and stores C. Start again, and keep a tile of C in registers for
# the whole reduction: two vectors wide, and as tall as leaves room for the operands.
target = tedsl.Target("llvm")
height, width = target.vector_registers * 3 // 8, 2 * target.lanes(32)
s = te.create_schedule(C.op)
tile = s.cache_write(C, "tile")
i_outer, j_outer, i_inner, j_inner = s[C].tile(i, j, height, width)
s[C].reorder(j_outer, i_outer)
s[tile].compute_at(s[C], i_outer)
tile_i, tile_j = s[tile].op.axis
s[tile].reorder(k, tile_i, tile_j)
s[tile].unroll(tile_i)
s[tile].vectorize(tile_j)
s[C].unroll(i_inner)
s[C].vectorize(j_inner)
report(f"{height}x{width} tile in registers", s)

# A column of tiles reads a narrow panel of B, whose rows are far apart and compete for a few sets
# of the cache. Copy the panel to a dense buffer first.
panel = s.cache_read(B, "panel", [tile])
s[panel].compute_at(s[C], j_outer)
s[panel].vectorize(s[panel].op.axis[1])
report("B packed", s)

s[C].parallel(j_outer)
report(f"on {tedsl.get_num_threads()} threads", s)
