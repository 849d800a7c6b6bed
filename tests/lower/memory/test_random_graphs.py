from dataclasses import replace

import numpy as np
import pytest

import tedsl
from tedsl.ir import index, stmt
from tedsl.ir.rewrite import map_statements, substitute_in
from tests.lower.memory.graphs import Graph
from tests.support import fenced


def backwards(loop):
    """Parallel iterations may run in any order, but small loops rarely do unless made to."""
    if not isinstance(loop, stmt.For) or loop.kind != "parallel":
        return loop
    mirrored = index.sub(index.add(loop.start, loop.stop, -1), loop.var)
    return replace(loop, body=substitute_in(loop.body, {loop.var: mirrored}))


def build_with_parallel_loops_reversed(s, args, **options):
    program = tedsl.lower(s, args, **options)
    return tedsl.build(program.map_bodies(lambda body: map_statements(body, backwards)))


def poison(shape, dtype):
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = 0xA5
    return array


def check_against_numpy(seed, stages):
    graph = Graph(seed, stages, symbolic=seed % 4 == 0)
    donate = graph.donations()
    args = [*graph.inputs, *graph.outputs]
    f = build_with_parallel_loops_reversed(graph.schedule(), args, donate=donate)
    arrays = {x: fenced(graph.values[x].astype(x.dtype)) for x in graph.inputs}
    for y in graph.outputs:
        blank = fenced(poison(graph.values[y].shape, y.dtype))
        arrays[y] = arrays[donate[y]] if y in donate else blank
    size = f.workspace_size(*arrays.values())
    f(*arrays.values(), workspace=fenced(poison(-(-size // 8) * 8, np.uint8)))
    for tensor in arrays.keys() - set(donate.values()):
        np.testing.assert_array_equal(arrays[tensor], graph.values[tensor], err_msg=tensor.name)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore::tedsl.ScheduleWarning")
def test_a_random_graph_agrees_with_numpy_in_a_poisoned_workspace(seed):
    check_against_numpy(seed, stages=7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 130))
def test_a_larger_random_graph_agrees_with_numpy_in_a_poisoned_workspace(seed):
    check_against_numpy(seed, stages=12)


def excess_over_the_lower_bound(seeds):
    ratios = []
    for seed in seeds:
        graph = Graph(seed, stages=20, side=32)
        plan = tedsl.lower(graph.schedule(False), [*graph.inputs, *graph.outputs]).memory
        if plan.lower_bound_bytes:
            ratios.append(plan.workspace_bytes / plan.lower_bound_bytes)
    assert min(ratios) >= 1
    return np.mean(ratios) - 1


def test_the_arena_averages_within_five_percent_of_its_lower_bound():
    assert excess_over_the_lower_bound(range(8)) <= 0.05
