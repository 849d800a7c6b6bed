"""What the explorer draws its pictures from: iteration spaces, the stage graph, the plan, the time.

An expression travels as a number, a variable's key, or a list of an operation and its operands.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation
from tedsl.cost.evaluate import SAMPLE_SIZE, evaluate, is_known, operation
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var
from tedsl.ir.printer import Printer, printable
from tedsl.lower.program import Program
from tedsl.profiling.measuring import gigahertz
from tedsl.profiling.modelling import Machine
from tedsl.profiling.report import Report
from tedsl.profiling.sizes import Sizes
from tedsl.schedule.analysis.distances import Distances
from tedsl.schedule.analysis.loop_map import Definition, loop_positions
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.printing.sketch import Sketcher
from tedsl.schedule.sets import affine, ast_build
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.state import Skew, StageState
from tedsl.visualize.domains import Space

Json = Any


def space_picture(space: Space, given: Sizes) -> Json:
    """A stage's loops, its axes in terms of them, and its isl set as a test of them.

    Each loop's `position` is in terms of the axes, so that the page can start from the few cells
    that it draws. Loops around the stage stand at their first iteration.
    None if the loops depend on data.
    """
    if space.stage.op.is_opaque:
        return None
    own = [variable for step in space.steps for variable in step.variables]
    box: list[Expr] = []
    parts: list[Expr] = [*space.axis_values.values(), *space.stage.op.extents]
    parts += [span.origin for span in space.loop_map.ranges.values()]
    for step in space.steps:
        if isinstance(step, Definition):
            box += step.ensures
            parts += step.values
        else:
            box += affine.within(step.variable, 0, step.extent)
            parts.append(step.extent)
    if not all(map(is_known, parts)):
        return None
    opaque = [each for each in poly.parameters(space.points) if affine.is_size(each)]
    free = frozenset().union(*(each.free for each in (*parts, *opaque)))
    # A free size leaves room for a few of the largest tiles, and a tail.
    factors = (
        abs(k) for x in space.axis_values.values() for atoms, k in index.terms(x).items() if atoms
    )
    fitted = max(SAMPLE_SIZE, 7 * max(factors, default=0) // 2 | 1)
    sizes = {each: given.get(each, fitted) for each in e.in_order(free) if each.is_parameter}
    if not all(map(is_known, opaque)):
        return None
    known = poly.where(affine.relation("eq", each, int(evaluate(each, sizes))) for each in opaque)
    if (space.points & known).is_empty():
        return None
    first = poly.witness(space.points & known)
    around = [variable for step in space.outer for variable in step.variables]
    fixed = sizes | {each: index.constant(first.get(each, 0)) or 0 for each in around}
    known &= poly.where(affine.relation("eq", each, fixed[each]) for each in around)
    test = ast_build.condition(space.points, known & poly.where(filter(affine.is_affine, box)))
    axes = [*space.stage.op.axis, *space.stage.op.reduce_axis]
    keys = {variable: f"v{at}" for at, variable in enumerate(own)}
    keys |= {axis.index: f"a{at}" for at, axis in enumerate(axes)}
    positions = loop_positions(space.stage, space.loop_map)

    def encoded(node: Expr) -> Json:
        if node.free <= fixed.keys():
            return int(evaluate(node, fixed))
        if isinstance(node, Var):
            return keys[node]
        if isinstance(node, e.Poly):
            products = (["mul", k, *map(encoded, atoms)] for atoms, k in node.terms)
            return ["add", node.constant, *products]
        return [operation(node), *map(encoded, node.operands)]

    steps: list[Json] = []
    for step in space.steps:
        if isinstance(step, Definition):
            pairs = zip(step.variables, step.values, strict=True)
            steps += [{"key": keys[name], "value": encoded(value)} for name, value in pairs]
        else:
            steps.append(
                {
                    "key": keys[step.variable],
                    "name": printable(step.axis.name),
                    "extent": encoded(step.extent),
                    "kind": space.stage.kind(step.axis) or "range",
                    "position": encoded(positions[step.axis]),
                }
            )
    start = {**dict.fromkeys(own, 0), **{k: index.constant(v) for k, v in first.items()}, **fixed}

    # A recurrence's axes are held in the middle, since its borders often read nothing.
    carry, sources = space.stage.op.carry, [Var("source") for _ in axes]
    carried = [x for at, x in enumerate(axes) if carry and at not in carry.free]
    keys |= {each: f"from a{at}" for at, each in enumerate(sources)}
    dependences = []
    if carried and space.stage.key.carry and not space.stage.key.partners:
        flows = Distances(space.stage.key).pairs([each.index for each in axes], sources)
        flows = [poly.tractable(each & known) for each in flows]
        dependences = [ast_build.condition(each, known) for each in flows if not each.is_empty()]

    def described(axis: IterVar) -> Json:
        value, span = space.axis_values[axis.index], space.loop_map.ranges.get(axis)
        if span is None or not span.last.free <= fixed.keys():
            low, high = poly.extremes(space.points & known, value)
        else:
            low, high = encoded(span.origin), encoded(span.last)
            high = high if axis.is_reduce else min(high, encoded(axis.stop) - 1)
        return {
            "name": printable(axis.name),
            "carries": bool(carried) and axis is carried[0],
            "key": keys[axis.index],
            "reduces": axis.is_reduce,
            "low": low,
            "high": high,
            "first": (low + high) // 2 if carried else int(evaluate(value, start)),
            "value": encoded(value),
            "tile": encoded(origin := _tile_origin(value, set(own))),
            "period": min((abs(k) for x, k in index.terms(origin).items() if x), default=1),
        }

    notes = [f"{printable(each.name)} = {size}" for each, size in sizes.items()]
    notes += [f"{printable(each.name)} = {fixed[each]}" for each in around if each in free]
    return {
        "steps": steps,
        "axes": [*map(described, axes)],
        "test": encoded(test),
        "at": notes,
        # A skewed loop runs over just its own range, so what it passes over is no tail.
        "hasTails": not any(isinstance(each, Skew) for each in space.stage.relations),
        "dependences": [encoded(x) for x in dependences if x.free <= {*keys, *fixed}],
    }


def _tile_origin(value: Expr, loops: set[Var]) -> Expr:
    """An axis that has been split, less its innermost part. Zero for one that has not."""
    terms = {atoms: k for atoms, k in index.terms(value).items() if atoms}
    inner = [atoms[0] for atoms, k in terms.items() if len(atoms) == 1 and abs(k) == 1]
    inner = [each for each in inner if each in loops]
    # A skewed axis, such as `a - b`, has no tiles.
    is_plain = all(k > 0 for k in terms.values())
    has_tiles = len(inner) == 1 and any(abs(k) > 1 for k in terms.values())
    is_split = len(value.free & loops) > 1 and (is_plain or has_tiles)
    return index.sub(value, inner[-1]) if inner and is_split else index.ZERO


def graph_node(
    key: Operation, stage: StageState | StageModel | None, role: str | None, sketcher: Sketcher
) -> dict[str, Json]:
    """A stage in the graph. `role` says what it is, if its own state cannot."""
    state = stage.stage if isinstance(stage, StageModel) else stage
    op, attachment = (state.op, state.attachment) if state else (key, None)
    if not isinstance(op, ComputeOp):
        role = "constant" if isinstance(op, ConstantOp) else "input"
    elif state is not None and state.inlined:
        role = "inlined"
    is_modelled = isinstance(stage, StageModel) and not op.is_opaque
    extents = [x.extent for x in stage.ranges] if is_modelled else op.extents  # type: ignore[union-attr]
    # The graph has no edges back to a recurrence from itself or its cell.
    itself = [key, *key.partners] if op.carry else []
    if state is not None and state.home is not None:
        itself += [state.home.parent, *state.home.parent.partners]
    hidden = {*itself, *(each.carry.state.op for each in itself if each.carry)}
    shape = ", ".join(map(sketcher.names.text, extents))
    return {
        "role": role or ("attached" if attachment else "root"),
        "type": f"{key.outputs[0].dtype}[{shape}]",
        "reads": list(
            dict.fromkeys(
                sketcher.title(each.op) for each in op.input_tensors if each.op not in hidden
            )
        ),
        "host": attachment
        and f"{sketcher.title(attachment.parent)}, {getattr(attachment.axis, 'name', 'innermost')}",
    }


def memory_picture(program: Program, printer: Printer, stages: list[str], given: Sizes) -> Json:
    """Each home, with its buffers' offsets, sizes and live ranges."""
    plan, sizes = program.memory, dict[Var, int]()

    def number(size: Expr) -> int:
        sizes.update({each: given.get(each, SAMPLE_SIZE) for each in e.in_order(size.free)})
        return int(evaluate(size, sizes))

    titles: Mapping[object, str] = {
        "workspace": "workspace",
        "worker": "each thread, in the workspace",
        "stack": "each thread, on its stack",
    }
    homes: dict[object, list[Json]] = {"workspace": []}
    for each in plan.buffers:
        homes.setdefault(each.place, []).append(
            {
                "name": printer.name(each.buffer),
                "offset": number(each.start),
                "bytes": number(each.buffer.bytes),
                "first": each.first,
                "last": each.last,
            }
        )
    every = (*(each.buffer for each in plan.buffers), *(view for view, _ in plan.views))
    return {
        "stages": stages,
        "homes": [
            {
                "title": f"{printer.name(place)}, before it is written"
                if isinstance(place, Buffer)
                else titles[place],
                "buffers": buffers,
            }
            for place, buffers in homes.items()
            if buffers
        ],
        "views": [[printer.name(view), printer.name(base)] for view, base in plan.views],
        "peak": max(range(len(plan.live)), key=lambda at: number(plan.live[at]), default=None),
        "totals": {
            "arena": number(plan.arena),
            "lower bound": max(map(number, plan.live), default=0),
            "unplanned": sum(number(each.bytes) for each in every),
            "each thread": number(plan.thread),
            "arguments": sum(number(each.bytes) for each in plan.arguments),
            "constants": sum(number(each.bytes) for each in plan.constants),
        },
        "at": [f"{printable(each.name)} = {size}" for each, size in sizes.items()],
    }


def time_picture(report: Report) -> Json:
    """The stages, and the roofs: float32 operations and bytes in a second, on all the threads."""
    machine = Machine.of(report.target)
    speeds = machine.speeds
    hertz = 1e9 * (gigahertz() if report.measured else speeds.gigahertz) * report.threads
    sources = "second cache", "last cache", "memory"
    return {
        "stages": [*map(asdict, report.stages)],
        "conditions": report.conditions,
        "limit": report.limit,
        "notes": report.notes,
        "peak": hertz * speeds.multiplies * 2 * speeds.datapath / 4,
        "bandwidths": [[x, hertz * y] for x, y in zip(sources, speeds.bandwidths, strict=True)],
    }
