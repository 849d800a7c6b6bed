"""Edit distance, from a refused `parallel` to a tiled parallel wavefront.

Each entry of the table needs those above it and to its left, so neither loop can be shared among
threads. But the tiles on one diagonal need only earlier diagonals, and `skew` makes that a loop.

Give it a file name, and it writes the explorer there. The Order picture shows the dependences.
"""

import sys

import numpy as np

import tedsl
from tedsl import te

m, n = te.var("m"), te.var("n")
a, b = te.placeholder((m,), "uint8", "a"), te.placeholder((n,), "uint8", "b")


def entry(d, i, j):
    changed = d[i - 1, j - 1] + (a[i - 1] != b[j - 1]).astype("int32")
    best = te.min(te.min(d[i - 1, j], d[i, j - 1]) + 1, changed)
    return te.if_then_else(te.any(i.equal(0), j.equal(0)), i + j, best)


d = te.recurrence((m + 1, n + 1), entry, "int32", "d")
s = te.create_schedule(d.op)
i, j = d.op.axis

try:
    s[d].parallel(i)
except tedsl.ScheduleError as error:
    print(error)
else:
    raise AssertionError("rows of the table depend on each other")

# Every dependence points down or right, so tiles are legal as they are.
rows, columns, _, _ = s[d].tile(i, j, 64, 256)
# The tiles with one value of `rows + columns` are independent.
wave = s[d].skew(rows, columns)
s[d].reorder(wave, rows)
s[d].parallel(rows)


def plain_python(x, y):
    row = list(range(len(y) + 1))
    for i, letter in enumerate(x, 1):
        above, row = row, [i]
        for j, other in enumerate(y, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (letter != other)))
    return row[-1]


distance = tedsl.build(s, [a, b, d])
rng = np.random.default_rng(0)
x, y = rng.integers(0, 4, 300, "uint8"), rng.integers(0, 4, 700, "uint8")
assert distance(x, y)[-1, -1] == plain_python(x.tolist(), y.tolist())
print(f"\nThe strings are {distance(x, y)[-1, -1]} edits apart.")

if __name__ == "__main__" and len(sys.argv) > 1:
    tedsl.visualize_ir(s, [a, b, d]).save(sys.argv[1])
