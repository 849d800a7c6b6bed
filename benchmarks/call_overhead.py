"""What a call costs beyond its machine code, on 16 floats, and what importing tedsl costs."""

import itertools
import subprocess
import sys
import timeit

import numpy as np
import torch

import tedsl
from benchmarks.report import table
from tedsl import te

_CALLS, _ROUNDS = 2000, 40
# Each call, and the call of NumPy's that does the same.
_PAIRS = {
    "`f(x, y, z)`": ("f(x, y, z)", "add(x, y, z)"),
    "`f(x, y)`": ("f(x, y)", "add(x, y)"),
    "with a scalar": ("g(x, 2.0, z)", "add(x, 2.0, z)"),
    "with `workspace=`": ("f(x, y, z, workspace=space)", "add(x, y, z)"),
    "with another shape each time": ("f(*next(shapes))", "add(*next(shapes))"),
    "with three PyTorch tensors": ("f(*tensors)", "add(x, y, z)"),
}


def _calls() -> str:
    n, scalar = te.var("n"), te.var("scalar", "float32")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    c, d = te.compute((n,), lambda i: a[i] + b[i]), te.compute((n,), lambda i: a[i] + scalar)
    f = tedsl.build(te.create_schedule(c.op), [a, b, c])
    g = tedsl.build(te.create_schedule(d.op), [a, scalar, d])
    x, y, z = arrays = [np.arange(16, dtype="float32") * factor for factor in (1, 2, 0)]
    names = {"f": f, "g": g, "add": np.add, "x": x, "y": y, "z": z, "space": np.empty(64, "uint8")}
    names["shapes"] = itertools.cycle([[each[:size] for each in arrays] for size in range(1, 17)])
    names["tensors"] = [*map(torch.from_numpy, arrays)]
    rows = []
    for name, sides in _PAIRS.items():
        timers = [timeit.Timer(each, globals=names) for each in sides]
        rounds = [[timer.timeit(_CALLS) / _CALLS for timer in timers] for _ in range(_ROUNDS)]
        ours, theirs = np.min(rounds, axis=0) * 1e6
        rows.append([name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.1f}"])
    np.testing.assert_array_equal([g(x, 2.0), f(x, y)], [x + 2, x + y])
    return table(["call", "tedsl, us", "`np.add`, us", "ratio"], rows)


def _seconds(code: str) -> float:
    run = lambda: subprocess.run([sys.executable, "-c", code], check=True)
    return min(timeit.repeat(run, number=1))


def measure() -> str:
    bare, imports = _seconds("pass"), ("import tedsl", "from tedsl import te, ops, build")
    rows = ([f"`{each}`", f"{_seconds(each) - bare:.2f}"] for each in imports)
    return f"{_calls()}\n\n{table(['', 'seconds'], rows)}"
