"""What `ops.schedule` costs, and how a plain declaration and a batch compare with their likes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tedsl
from benchmarks import declarations
from benchmarks.jobs import RESNET18_LAYERS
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


def in_turns(*programs: tuple[Callable[..., Any], Sequence[tuple[int, ...]]]) -> list[float]:
    """The least time of each program, which is a function that declares it and its shapes."""
    rng, timers = np.random.default_rng(0), []
    for declare, shapes in programs:
        inputs = [te.placeholder(shape) for shape in shapes]
        output = declare(*inputs)
        kernel = tedsl.build(ops.schedule(output), [*inputs, output])
        arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
        timers.append((kernel.time_evaluator(number=1, repeat=5), [*arrays, kernel(*arrays)]))
    return list(np.min([[run(*given).median for run, given in timers] for _ in range(8)], axis=0))


def plain_convolution(x: Any, w: Any) -> Any:
    c, r, s = map(declarations.over, w.shape[1:])
    shape = x.shape[0], w.shape[0], x.shape[2] - 2, x.shape[3] - 2
    return te.compute(
        shape, lambda n, o, y, v: te.sum(x[n, c, y + r, v + s] * w[o, c, r, s], [c, r, s])
    )


def main() -> None:
    tedsl.set_num_threads(1)
    declared = (
        each.declare(*map(te.placeholder, each.shapes)) for each in declarations.SAMPLE.values()
    )
    print(f"The slowest of the eight to schedule: {max(map(seconds_to_schedule, declared)):.2f} s")
    times = (f"{count} stages {seconds_to_schedule(chain(count)):.2f} s" for count in (20, 200))
    print("A chain of stencils:", ", ".join(times))
    for name, plain, operator, shapes in [
        ("product", declarations.product, ops.matmul, [(1024, 1024)] * 2),
        ("convolution", plain_convolution, ops.conv2d, [(1, 64, 58, 58), (64, 64, 3, 3)]),
    ]:
        own, theirs = in_turns((plain, shapes), (operator, shapes))
        print(f"A plain {name} against the operator: {theirs / own:.2f}x")
    for size, depth, filters, side, stride in RESNET18_LAYERS:
        shape = filters, depth, side, side
        weight = te.constant(np.random.default_rng(0).standard_normal(shape, "float32"))
        layer = lambda x: ops.conv2d(x, weight, stride=stride, padding=side // 2)
        one, eight = in_turns(*((layer, [(n, depth, size, size)]) for n in (1, 8)))
        about = f"{size}x{size}, {depth} to {filters}, {side}x{side}/{stride}"
        print(f"{about}: an image of a batch of 8 takes {eight / 8 / one:.2f}x", flush=True)
