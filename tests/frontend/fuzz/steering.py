"""Moves that the data steer: branches, loops, and rows of which there may be none, one or many."""

import numpy as np

from tests.frontend.graphs import Graph


def _subgraph(p, role):
    return Graph(21, f"{role}{len(p.steps)}.")


def branch(p, x):
    """One side may be sure to fail, and is then never taken."""
    if not x.ndim:
        return None
    then, otherwise = _subgraph(p, "then"), _subgraph(p, "else")
    sides = {"then_branch": then.graph(then.Abs(x.name))}
    flags = [np.array(each) for each in p.pick((True, False, True), (False, True, False))]
    reads, beyond = [x], np.arange(x.shape[0]) + p.pick(1, 10**6)
    match p.pick("sound", "sound", "constant", "data", "shape"):
        case "sound":
            wrong = None
        case "constant":
            wrong = otherwise.Gather(x.name, beyond)
        case "data":
            wrong = otherwise.Gather(x.name, p.steering(beyond).name)
        case "shape":
            wrong = otherwise.Reshape(x.name, [*x.shape[:-1], x.shape[-1] + 1])
    if wrong is None:
        result = otherwise.Concat(x.name, x.name, axis=0)
        result = otherwise.Slice(result, [1], [x.shape[0] + 1])
    else:
        flags, result = [np.array(True)], otherwise.Softmax(wrong) if x.is_float else wrong
    sides["else_branch"] = otherwise.graph(result)
    if is_swapped := p.pick(True, False):
        sides = dict(zip(sides, [*sides.values()][::-1], strict=True))
    flag = p.steering(*(np.array(each != is_swapped) for each in flags))
    meaning = lambda taken, a: np.abs(a) if taken != is_swapped else np.roll(a, -1, 0)
    return p.add("If", [flag], meaning, dtype=x.dtype, reads=reads, **sides)


def loop(p, x):
    """Each step takes the maximum with another value, reverses the first axis and may add one."""
    if not x.ndim or x.dtype.itemsize == 1:
        return None
    body, other = _subgraph(p, "body"), p.operand(x.shape, x.dtype)
    step, going = body.input(f"{body.prefix}i", [], "int64"), f"{body.prefix}going"
    going, state = body.input(going, [], "bool"), body.input(f"{body.prefix}x", None, x.dtype)
    result = body.Slice(body.Max(state, other.name), [-1], [-(2**62)], [0], [-1])
    result = result if x.is_float else body.Add(result, np.ones((), x.dtype))
    last = p.pick(1, 2, 10**6)
    graph = body.graph(body.And(going, body.Less(step, np.int64(last))), result)
    counts = [np.array(each) for each in p.rng.permutation([0, 1, 67])]
    count = p.steering(*counts) if p.pick(True, False) else p.constant(counts[0])

    def meaning(steps, _, a, b):
        for _ in range(min(steps, last + 1)):
            a = np.maximum(a, b)[::-1] + a.dtype.type(not x.is_float)
        return a

    operands = [count, p.constant(True), x]
    return p.add("Loop", operands, meaning, dtype=x.dtype, reads=[other], body=graph)


def found_rows(p, x):
    """Keeps many rows, then none, then one, and indexes them."""
    if not x.ndim:
        return None
    axis = p.pick(*range(x.ndim))
    size = x.shape[axis]
    one = np.arange(size) == p.rng.integers(size)
    mask = p.steering(one | (p.rng.random(size) < 0.6), np.zeros(size, bool), one)
    if p.pick(True, False):
        kept = p.add("Compress", [x, mask], lambda a, m: a.compress(m, axis), axis=axis)
    else:
        hits = p.add("NonZero", [mask], lambda m: np.array(m.nonzero()), dtype="int64")
        hits = p.add("Squeeze", [hits], lambda a: a[0], settings=[[0]])
        kept = p.add("Gather", [x, hits], lambda a, at: a.take(at, axis), axis=axis)
        del p.values[-3:-1]
    p.values.remove(kept)
    match p.pick("gather", "gather", "join", "slice", "squeeze", "as it is"):
        case "gather":
            at = np.int64(p.pick(0, -1, [0, -1]))

            def meaning(a):
                if not a.shape[axis]:
                    raise IndexError
                return a.take(at, axis)

            # A later node might read none of it, and then nothing would be wrong.
            p.is_closed = True
            return p.add("Gather", [kept], meaning, settings=[at], axis=axis)
        case "join":
            both = p.add("Concat", [kept, x], lambda *a: np.concatenate(a, axis), axis=axis)
            p.values.remove(both)
            meaning = lambda a: a.take(np.arange(size), axis)
            return p.add("Gather", [both], meaning, settings=[np.arange(size)], axis=axis)
        case "slice":
            run = p.pick((1, 3), (-2, 2**62), (0, -1))
            meaning = lambda a: a[(slice(None),) * axis + (slice(*run),)]
            kept = p.add("Slice", [kept], meaning, settings=[[run[0]], [run[1]], [axis]])
        case "squeeze":
            kept = p.add("Squeeze", [kept], np.squeeze)
    p.is_closed = True
    p.values.append(kept)
    return kept


STEERED = (branch, branch, loop, found_rows, found_rows, found_rows)
