"""What a call costs beyond its machine code: a three-array kernel on 16 floats, against np.add."""

import timeit

import numpy as np

import tedsl
from tedsl import te

_CALLS, _ROUNDS = 5000, 40


def main() -> None:
    a, b = te.placeholder((16,), name="a"), te.placeholder((16,), name="b")
    c = te.compute((16,), lambda i: a[i] + b[i], name="c")
    f = tedsl.build(te.create_schedule(c.op), [a, b, c])
    x, y, z = (np.arange(16, dtype="float32") * factor for factor in (1, 2, 0))
    names = {"f": f, "add": np.add, "x": x, "y": y, "z": z}
    pairs = {"f(x, y, z)": "add(x, y, z)", "f(x, y)": "add(x, y)"}
    print("| call | tedsl | np.add | ratio |\n|---|---|---|---|")
    for sides in pairs.items():
        timers = [timeit.Timer(each, globals=names) for each in sides]
        rounds = [[timer.timeit(_CALLS) / _CALLS for timer in timers] for _ in range(_ROUNDS)]
        ours, theirs = np.min(rounds, axis=0) * 1e6
        print(f"| `{sides[0]}` | {ours:.2f} us | {theirs:.2f} us | {ours / theirs:.1f} |")
    np.testing.assert_array_equal([z, f(x, y)], [x + y, x + y])


if __name__ == "__main__":
    main()
