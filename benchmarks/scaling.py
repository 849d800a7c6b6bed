"""Build time against the number of stages, LLVM included. Ten times the stages may cost fifteen.

Times are this process's CPU time. No two stages compile to the same code, so none is shared.
"""

import os
import random
import time
from collections.abc import Callable
from unittest import mock

import tedsl
from benchmarks.report import table
from tedsl import te

Graph = tuple[te.Tensor, te.Tensor]
_SMALL, _LARGE = 200, 2000


def chain(stages: int) -> Graph:
    """Each stage runs in place on the one before."""
    last = first = te.placeholder((256,), name="x")
    for at in range(stages):
        last = te.compute((256,), lambda i: last[i] * 0.5 + float(at), name=f"t{at}")
    return first, last


def tangle(stages: int) -> Graph:
    """Stages of many sizes, each also reading an earlier one backwards."""
    draw = random.Random(0)
    tensors = [te.placeholder((256,), name="x")]
    for at in range(stages):
        a, b = tensors[-1], draw.choice(tensors[-20:])
        m, n = a.shape[0], b.shape[0]
        value = lambda i: a[i % m] + b[n - 1 - i % n] * float(at)
        tensors.append(te.compute((64 * draw.randint(1, 8),), value, name=f"t{at}"))
    return tensors[0], tensors[-1]


def tape(stages: int) -> Graph:
    """A forward and a backward pass: half of all the stages are live at once."""
    tensors = [te.placeholder((256,), name="x")]
    for at in range(stages // 2):
        tensors.append(te.compute((256,), lambda i: tensors[-1][i] + float(at), name=f"f{at}"))
    last = tensors[-1]
    for at, saved in enumerate(reversed(tensors[:-1])):
        last = te.compute((256,), lambda i: last[i] * saved[i] + float(at), name=f"b{at}")
    return tensors[0], last


def tree(stages: int) -> Graph:
    """Leaves declared first and summed in pairs, so the order of stages decides the peak."""
    first = te.placeholder((256,), name="x")
    level = [te.compute((256,), lambda i: first[i] + float(at)) for at in range(stages // 2)]
    while len(level) > 1:
        a, b, *level = level
        level.append(te.compute((256,), lambda i: a[i] + b[i] * float(len(level))))
    return first, level[0]


def build_seconds(declare: Callable[[int], Graph], stages: int) -> float:
    start = time.process_time()
    first, last = declare(stages)
    tedsl.build(te.create_schedule(last.op), [first, last])
    return time.process_time() - start


def measure() -> str:
    rows = []
    with mock.patch.dict(os.environ, TEDSL_CACHE="off"):
        build_seconds(chain, 10)
        for declare in (chain, tangle, tape, tree):
            small, large = build_seconds(declare, _SMALL), build_seconds(declare, _LARGE)
            rows.append([declare.__doc__, f"{small:.2f}", f"{large:.1f}", f"{large / small:.1f}"])
    return table(["graph", f"{_SMALL} stages, s", f"{_LARGE:,} stages, s", "ratio"], rows)
