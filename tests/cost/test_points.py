import numpy as np
import pytest

from tedsl.cost.evaluate import evaluate
from tedsl.cost.points import Counter, Name, Sweep
from tedsl.cost.points import Test as Holds
from tedsl.ir import builder, index
from tedsl.ir.expr import Var


def random_frames(rng):
    frames, known = [], []

    def term():
        value = index.lift(int(rng.integers(-3, 9)))
        for each in known:
            value = index.add(value, index.mul(each, int(rng.choice([0, 0, 0, 1, -1, 2]))))
        return rng.choice([value, index.floordiv(value, 2), index.floormod(value, 3)])

    for _ in range(rng.integers(1, 7)):
        kind = rng.choice(["loop", "loop", "name", "test"])
        if kind == "test":
            tests = [
                index.compare(str(rng.choice(["lt", "ge", "ne"])), term(), term()) for _ in "ab"
            ]
            frames.append(Holds(builder.binary(str(rng.choice(["and", "or"])), *tests)))
            continue
        variable, start = Var("v"), term()
        stop = index.add(start, index.minimum(index.add(term(), 4), 6))
        frames.append(Sweep(variable, start, stop) if kind == "loop" else Name(variable, start))
        known.append(variable)
    return frames


def by_running(frames, values):
    if not frames:
        return 1
    first, *rest = frames
    if isinstance(first, Holds):
        return by_running(rest, values) if evaluate(first.condition, values) else 0
    if isinstance(first, Name):
        return by_running(rest, values | {first.variable: evaluate(first.value, values)})
    trips = range(evaluate(first.start, values), evaluate(first.stop, values))
    return sum(by_running(rest, values | {first.variable: each}) for each in trips)


def test_counts_equal_those_of_running_the_loops():
    rng, counts = np.random.default_rng(0), []
    for _ in range(300):
        frames = random_frames(rng)
        counts.append(by_running(frames, {}))
        assert Counter({}).count(frames) == (counts[-1], False)
    assert len(set(counts)) > 30


def square(size):
    n, i, j = Var("n"), Var("i"), Var("j")
    return Counter({n: size}), i, j, [Sweep(each, index.ZERO, n) for each in (i, j)]


def test_loops_that_nothing_tests_are_counted_exactly_at_any_size():
    counter, i, j, (outer, inner) = square(100_000)
    assert counter.count([outer, inner]).points == 10**10
    assert counter.count([outer, Sweep(j, index.ZERO, i)]).points == 4_999_950_000


@pytest.mark.parametrize(("op", "share"), [("lt", 1 / 2), ("eq", 1 / 3000)])
def test_what_is_too_large_to_enumerate_is_sampled(op, share):
    counter, i, j, loops = square(3000)
    counted = counter.count([*loops, Holds(index.compare(op, i, j))]).points
    assert counted == pytest.approx(share * 3000**2, rel=0.15 if op == "eq" else 0.002)


def test_a_loop_whose_end_is_unknown_is_a_guess():
    assert Counter({}).count([Sweep(Var("i"), index.ZERO, Var("unknown"))]).is_guess
