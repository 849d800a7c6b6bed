"""What `ops.schedule` costs, and how a plain declaration compares with the operator."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import declarations
from benchmarks.harness import in_turns
from benchmarks.peers import Run, with_tedsl
from benchmarks.report import table
from tedsl import ops, te


def seconds_to_schedule(output: Any) -> float:
    start = time.process_time()
    ops.schedule(output)
    return time.process_time() - start


def chain(stages: int) -> Any:
    """Blurs, one after another."""
    x = te.placeholder((256 + stages, 256 + stages))
    for _ in range(stages // 2):
        x = declarations.blur(x)
    return x


def prepared(declare: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> Run:
    rng = np.random.default_rng(0)
    inputs = {te.placeholder(shape): rng.standard_normal(shape, "float32") for shape in shapes}
    return with_tedsl(1, inputs, declare(*inputs))


def plain_convolution(x: Any, w: Any) -> Any:
    c, r, s = map(declarations.over, w.shape[1:])
    shape = x.shape[0], w.shape[0], x.shape[2] - 2, x.shape[3] - 2
    return te.compute(
        shape, lambda n, o, y, v: te.sum(x[n, c, y + r, v + s] * w[o, c, r, s], [c, r, s])
    )


def measure() -> str:
    programs = declarations.SAMPLE.values()
    declared = (each.declare(*map(te.placeholder, each.shapes)) for each in programs)
    slowest = max(map(seconds_to_schedule, declared))
    rows = [["scheduling the slowest of the eight", f"{slowest:.2f} s"]]
    for count in (20, 200):
        seconds = seconds_to_schedule(chain(count))
        rows.append([f"scheduling a chain of {count} stencils", f"{seconds:.2f} s"])
    for name, plain, operator, shapes in [
        ("1024-cubed product", declarations.product, ops.matmul, [(1024, 1024)] * 2),
        ("3x3 convolution", plain_convolution, ops.conv2d, [(1, 64, 58, 58), (64, 64, 3, 3)]),
    ]:
        own, theirs = in_turns(prepared(plain, shapes), prepared(operator, shapes))
        rows.append([f"the speed of a plain {name}, over the operator's", f"{theirs / own:.2f}x"])
    return table(["", "measured"], rows)
