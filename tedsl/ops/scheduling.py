"""`ops.schedule`: fuses elementwise stages onto operators, picks layouts, and applies recipes."""

from typing import Any

from tedsl import te
from tedsl.errors import ScheduleError, user_location
from tedsl.ops.fusion import fuse_stages
from tedsl.ops.generic import schedule_generic
from tedsl.ops.graph import Graph
from tedsl.ops.layouts import channel_blocks
from tedsl.ops.recipe import Group
from tedsl.target.target import Target, as_target
from tedsl.te import Schedule


def schedule(outputs: Any, target: str | Target | None = None) -> Schedule:
    """A schedule, still editable, for these tensors and the operators that lead to them.

    List every tensor that will be an argument: the others may be inlined or laid out anew.
    """
    s = te.create_schedule(outputs)
    graph = Graph(s)
    declared = [recipe.target for recipe in graph.recipes.values()]
    machine = declared[0] if declared and target is None else as_target(target)
    if any(each.architecture is not machine.architecture for each in declared):
        raise ScheduleError(
            f"an operator is for another architecture than `{machine}` ({user_location()})",
            "declare the operators under `with tedsl.Target(...):`",
        )
    fusion = fuse_stages(s, graph)
    blocks = channel_blocks(graph, fusion)
    for head, last in fusion.groups:
        group = Group(last.outputs[0], blocks, machine)
        (graph.recipes[head].apply if head in graph.recipes else schedule_generic)(s, group)
        if (block := group.block) is not None:
            s[last].transform_layout(lambda n, c, h, w: [n, c // block, h, w, c % block])
    return s
