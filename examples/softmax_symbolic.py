"""A row softmax, built once for every shape: vectorised along rows and threaded across them."""

import numpy as np

import tedsl
from tedsl import te

rows, columns = te.var("rows"), te.var("columns")
x = te.placeholder((rows, columns), name="x")
k = te.reduce_axis((0, columns), name="k")

# Subtracting each row's peak keeps the exponentials from overflowing.
peak = te.compute((rows,), lambda i: te.max(x[i, k], axis=k), name="peak")
power = te.compute((rows, columns), lambda i, j: te.exp(x[i, j] - peak[i]), name="power")
total = te.compute((rows,), lambda i: te.sum(power[i, k], axis=k), name="total")
y = te.compute((rows, columns), lambda i, j: power[i, j] / total[i], name="y")

# One row at a time, so that it is still in cache for each stage after the first.
s = te.create_schedule(y.op)
row = y.op.axis[0]
s[y].parallel(row)
for stage in (peak, power, total):
    s[stage].compute_at(s[y], row)
for stage in (peak, power, total, y):
    s[stage].vectorize(s[stage].leaf_iter_vars[-1])

print(tedsl.lower(s, [x, y]))
softmax = tedsl.build(s, [x, y])
print(softmax.memory)

rng = np.random.default_rng(0)
for shape in [(1, 1), (3, 7), (0, 5), (5, 0), (64, 1000), (7, 4099)]:
    data = rng.normal(100, 5, shape).astype("float32")
    expected = np.exp(data.astype("float64") - 100)
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(softmax(data), expected, rtol=1e-5)
    print(f"{shape} matches NumPy")
