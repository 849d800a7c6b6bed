"""`python -m tests.fuzz.cliffs --pairs N [--seed S] [--timed]` lists spellings that cost too much.

Each pair is a random program and another spelling of it, both under `ops.schedule`. Their cycles
are counted by the cost module, at two sizes, so that a cost which grows faster shows.
"""

import argparse
import copy
import functools
import random
import sys
import time
import traceback
from dataclasses import dataclass, replace

import numpy as np

import tedsl
from tedsl import ops
from tedsl.profiling.explaining import study_of
from tests.fuzz import pipelines
from tests.fuzz.spellings import RESPELLINGS, Plain

# No pair should pass the first ratio, and 95% should be within the second.
CLIFF, NEAR = 2, 1.3
_SIZES = [48, 64, 65, 96, 100, 128, 150, 200]
_THIN = [1, 1, 1, 2, 3, 4, 7]
# About what a call from Python costs, whatever it does.
_CALL_SECONDS = 1e-6


@dataclass(frozen=True)
class Pair:
    """The plain spelling has the `free` sizes too, unless they are the only difference."""

    layers: list
    spelling: type
    sizes: dict
    free: str

    def __str__(self):
        layers = ", ".join(each.__name__ for each in self.layers)
        sizes = ", ".join(f"{x} = {n}{' free' * (x in self.free)}" for x, n in self.sizes.items())
        return f"{self.spelling.__name__}: {layers}; {sizes}"

    def larger(self):
        return replace(self, sizes={x: n if n in _THIN else 4 * n for x, n in self.sizes.items()})

    def programs(self, target):
        """The respelt program, the plain one, and any extra work that the first does, alone."""
        free = "" if self.spelling is Plain else self.free
        plain = Program(self.layers, Plain(self.sizes, free), target)
        found = [Program(self.layers, self.spelling(self.sizes, self.free), target), plain]
        if self.spelling.has_extra_work:
            shape = [eval(str(n), dict(self.sizes)) for n in plain.outputs[0].shape]
            found.append(
                Program([], self.spelling(dict(zip("mk", shape, strict=True), n=1)), target)
            )
        return found


@functools.lru_cache(maxsize=64)
def _lowered(layers, kind, fixed, free, target):
    """The values of free sizes make no difference, so both sizes of a pair may share a program."""
    spelling = kind(dict(fixed), free)
    outputs = pipelines.declare(layers, spelling)
    arguments = [*spelling.inputs, *spelling.variables.values(), *outputs]
    return spelling, outputs, tedsl.lower(ops.schedule(outputs, target), arguments, target=target)


class Program:
    def __init__(self, layers, spelling, target):
        free = "".join(spelling.variables)
        fixed = tuple((x, None if x in free else n) for x, n in spelling.sizes.items())
        made = _lowered(tuple(layers), type(spelling), fixed, free, target)
        self.spelling, self.outputs, self.lowered = copy.copy(made[0]), *made[1:]
        self.spelling.sizes, self._variables = spelling.sizes, self.spelling.variables

    def counted(self):
        sizes = {x.lowered: self.spelling.sizes[name] for name, x in self._variables.items()}
        return study_of(self.lowered, sizes).seconds

    def called(self):
        """The results, and a function that computes them again."""
        given = [*self.spelling.arrays(), *map(self.spelling.sizes.get, self._variables)]
        kernel = tedsl.build(self.lowered)
        results = kernel(*given)
        results = list(results) if isinstance(results, tuple) else [results]
        return results, lambda: kernel(*given, *results)

    def timed(self):
        (_, call), times = self.called(), []
        while len(times) < 5 or (sum(times) < 0.05 and len(times) < 200):
            start = time.thread_time()
            call()
            times.append(time.thread_time() - start)
        return min(times)


def random_pair(seed):
    choices = random.Random(seed)
    layers, sizes = pipelines.random_layers(choices), {x: choices.choice(_SIZES) for x in "mkn"}
    if choices.random() < 0.25:
        sizes[choices.choice("mkn")] = choices.choice(_THIN)
    spelling = Plain if choices.random() < 0.3 else choices.choice(RESPELLINGS)
    is_free = spelling is Plain or choices.random() < 0.35
    return Pair(layers, spelling, sizes, choices.choice(["m", "m", "n", "mn", "mkn"]) * is_free)


def slowdown(pair, target="llvm -num-cores=1", seconds=Program.counted):
    """At the worse of two sizes."""
    ratios = []
    for each in (pair, pair.larger()):
        own, *fair = map(seconds, each.programs(target))
        ratios.append((own + _CALL_SECONDS) / (sum(fair) + _CALL_SECONDS))
    return max(ratios)


def check_results(pair, target="llvm"):
    """Against the plain spelling with no schedule."""
    plain = Plain(pair.sizes)
    (y,) = pipelines.declare(pair.layers, plain)
    wanted = tedsl.build(tedsl.te.create_schedule(y.op), [*plain.inputs, y])(*plain.arrays())
    other = Program(pair.layers, pair.spelling(pair.sizes, pair.free), target)
    for got, want in zip(other.called()[0], other.spelling.expected(wanted), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(wanted).max())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.cliffs", description=__doc__)
    parser.add_argument("--pairs", type=int, default=2000, help="how many to compare")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--target", default="llvm -num-cores=1")
    parser.add_argument("--timed", action="store_true", help="run every tenth, and each cliff")
    options, found = parser.parse_args(), []
    tedsl.set_num_threads(1)
    for seed in range(options.seed, options.seed + options.pairs):
        pair, timed = random_pair(seed), ""
        try:
            ratio = slowdown(pair, options.target)
            if options.timed and (seed % 10 == 0 or ratio > CLIFF):
                check_results(pair, options.target)
                timed = f" (timed {slowdown(pair, options.target, Program.timed):.2f}x)"
        except Exception:
            ratio = np.inf
            print(f"=== {seed} {pair}\n{traceback.format_exc(-4)}", flush=True)
        found.append((ratio, f"{ratio:7.2f}x{timed} {seed} {pair}"))
    found.sort(reverse=True)
    print(*(line for ratio, line in found if ratio > NEAR), sep="\n")
    cliffs, near = (sum(ratio > limit for ratio, _ in found) for limit in (CLIFF, NEAR))
    print(f"{len(found)} pairs from {options.seed}: {cliffs} over {CLIFF}x, {near} over {NEAR}x")
    return int(cliffs > 0 or near > 0.05 * len(found))


if __name__ == "__main__":
    sys.exit(main())
