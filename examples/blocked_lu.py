"""LU factorisation, from its plain recurrence to LAPACK's blocked form, a call at a time.

An element needs the row to its left and the column above it. For a small tile, nearly all of those
terms lie in earlier tiles, and form an ordinary matrix product. `split_terms` sets them apart.
"""

import numpy as np

import tedsl
from tedsl import te

N, ROWS, COLUMNS = 240, 6, 8
A = te.placeholder((N, N), "float64", "A")


def element(LU, i, j):
    k = te.reduce_axis((0, te.min(i, j)), "k")
    rest = A[i, j] - te.sum(LU[i, k] * LU[k, j], axis=k)
    return te.if_then_else(j < i, rest / LU[j, j], rest)


LU = te.recurrence((N, N), element, "float64", "LU")
s = te.create_schedule(LU.op)
(total,) = LU.op.reductions

# The terms that every element of a tile takes become a stage of their own.
block = s.split_terms(total, [ROWS, COLUMNS])
down, across, _, _ = s[LU].tile(*LU.op.axis, ROWS, COLUMNS)
# Going down a column of tiles keeps the same few columns in cache.
s[LU].reorder(across, down)

# One block for a whole column of tiles would read elements that do not exist yet.
try:
    s[block].compute_at(s[LU], across)
except tedsl.ScheduleError as error:
    print(error, end="\n\n")
else:
    raise AssertionError("a tile needs the tiles above it")

# One for each tile is legal, and can be a register tile like any product's.
s[block].compute_at(s[LU], down)
(row, column), (k,) = block.op.axis, block.op.reduce_axis
s[block].reorder(k, row, column)
s[block].unroll(row)
s[block].vectorize(column)

matrix = np.random.default_rng(0).random((N, N)) + N * np.eye(N)
both = tedsl.build(s, [A, LU])(matrix)
np.testing.assert_allclose((np.tril(both, -1) + np.eye(N)) @ np.triu(both), matrix)
print(tedsl.visualize_ir(s, [A, LU]).measure(inputs=[matrix]).staircase())
