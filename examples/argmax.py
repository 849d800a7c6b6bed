"""The position and value of each row's largest element, with a reducer on pairs."""

import numpy as np

import tedsl
from tedsl import te


def better(x, y):
    """Of two (position, value) pairs the larger, and on a tie the earlier. NaN is the largest.

    A schedule may combine pairs in any order, so every two must have a winner. A comparison with
    NaN is always false, and so NaN needs a rule of its own.
    """
    above = lambda a, b: te.any(a > b, te.all(te.isnan(a), ~te.isnan(b)))
    wins = te.any(above(x[1], y[1]), te.all(~above(y[1], x[1]), x[0] < y[0]))
    return te.if_then_else(wins, x[0], y[0]), te.if_then_else(wins, x[1], y[1])


def worst(position_type, value_type):
    return te.max_value(position_type), te.const(-np.inf, value_type)


argmax = te.comm_reducer(better, worst, name="argmax")

rows, columns = te.var("rows"), te.var("columns")
scores = te.placeholder((rows, columns), name="scores")
k = te.reduce_axis((0, columns), name="k")
position, value = te.compute((rows,), lambda i: argmax((k, scores[i, k]), axis=k), name="best")

s = te.create_schedule(position.op)
plain = tedsl.build(s, [scores, position, value])

# Each lane keeps its own best pair, and the lanes are compared at the end of the row.
s[position].vectorize(k)
print(tedsl.lower(s, [scores, position, value]))
vectorized = tedsl.build(s, [scores, position, value])

# Whole numbers, so that there are ties, and a few NaNs.
data = np.random.default_rng(0).integers(0, 200, (256, 1001)).astype("float32")
data[::3, [77, 500]] = np.nan
for name, kernel in (("plain", plain), ("vectorized", vectorized)):
    positions, values = kernel(data)
    np.testing.assert_array_equal(positions, data.argmax(axis=1))
    np.testing.assert_array_equal(values, data.max(axis=1))
    seconds = kernel.time_evaluator(number=10, repeat=3)(data, positions, values).min
    print(f"{name:>10}: {seconds * 1e6:6.0f} us")
