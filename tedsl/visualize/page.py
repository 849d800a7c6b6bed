"""Writes the explorer: a trace as JSON, inside one page with its styles and scripts.

A network has a thousand steps, so each is stored as what it changes: in the listing's sections,
and in the graph's stages. Lines and iteration spaces are stored once and referred to by number.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.resources import files
from string import Template

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import LimitError
from tedsl.lower.listing import buffer_printer
from tedsl.lower.program import Program
from tedsl.profiling.report import Report
from tedsl.profiling.sizes import Sizes
from tedsl.schedule.analysis.dependences import DependenceError
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.state import StageState, State
from tedsl.target import Target
from tedsl.visualize.assembly import InnerLoop
from tedsl.visualize.loops import Loops
from tedsl.visualize.pictures import Json, graph_node, memory_picture, space_picture, time_picture
from tedsl.visualize.steps import RefusedCall, Step

_SCRIPTS = (
    "dom",
    "code",
    "space",
    "dependences",
    "order",
    "graph",
    "memory",
    "loops",
    "time",
    "main",
)

# A stage as far as lowering has got with it, and its role in the graph if that does not say.
_Stage = tuple[StageState | StageModel | None, str | None]


def page(
    steps: Sequence[Step],
    target: Target,
    inner: Sequence[InnerLoop],
    loops: Loops | None,
    report: Report | None,
    sizes: Sizes,
) -> str:
    encoder, last = _Encoder(sizes), steps[-1]
    data = {
        "title": ", ".join(each.name for each in last.renderer.interface.outputs),
        "target": str(target),
        "steps": [encoder.step(each) for each in steps],
        "lines": list(encoder.lines),
        "spaces": encoder.spaces,
        "memory": _memory(last, sizes),
        "time": report and time_picture(report),
        "loops": loops and {"rows": [asdict(each) for each in loops], "sizes": loops.sizes},
        "inner": [
            {
                "function": each.function,
                "stage": each.stage,
                "share": each.share,
                "depth": each.depth,
                "counts": each.counts.most_common(),
                "instructions": each.instructions,
                "multiplyAdds": each.multiply_adds,
                "lines": each.lines,
                "spills": each.spill_lines,
            }
            for each in inner
        ],
    }
    folder = files("tedsl.visualize.explorer")
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        style=(folder / "style.css").read_text("utf-8"),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        # With no `<` in it, nothing in the data can end its element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _memory(last: Step, sizes: Sizes) -> Json:
    program, sketcher = last.subject, last.renderer.sketcher
    if not isinstance(program, Program) or program.plan is None:
        return None
    stages = [each.title(sketcher) for each in program.nests]
    return memory_picture(program, buffer_printer(program, sketcher.names), stages, sizes)


def _refused(refused: RefusedCall, step: Step) -> Json:
    """One that would break a dependence has the elements that show it."""
    entry = {"call": refused.call, "location": refused.location}
    entry["message"] = ". ".join(refused.reasons) + "."
    if not isinstance(refused.error, DependenceError):
        return entry
    witness = refused.error.witness
    return entry | {
        "stage": step.renderer.sketcher.title(witness.source.stage),
        "reader": witness.reader.indices,
        "source": witness.source.indices,
    }


def _graph(step: Step) -> Iterator[tuple[Operation, _Stage]]:
    subject, stages = step.subject, step.renderer.stages(step.subject)
    if isinstance(subject, State):
        yield from ((key, (stage, None)) for key, stage in stages.items())
        return
    early = {each.stage.key for nest in subject.setup if nest.model for each in nest.model.family()}
    for key in subject.storage:
        role = "at build" if key in early else None if key in stages else "view"
        yield key, (stages.get(key), role)


class _Encoder:
    def __init__(self, sizes: Sizes) -> None:
        self._draw = functools.partial(space_picture, given=sizes)
        self.lines: dict[str, int] = {}
        self.spaces: list[Json] = []
        self._stages: dict[Operation, _Stage] = {}
        self._subject: State | Program | None = None
        self._nodes: dict[Operation, dict[str, Json]] = {}

    def _line(self, line: str) -> int:
        return self.lines.setdefault(line, len(self.lines))

    def step(self, step: Step) -> Json:
        entry: dict[str, Json] = {"kind": step.kind, "name": step.name, "changed": step.changed}
        if step.summary or step.reason:
            entry["summary"] = step.summary or step.reason
        if step.seconds:
            entry["seconds"] = step.seconds
        if step.call:
            entry |= {"call": step.call, "location": step.location}
            entry["stage"] = step.stage and step.renderer.sketcher.title(step.stage)
        if step.remarks:
            entry["remarks"] = [
                [".".join(filter(None, (each.stage, each.axis))) + ":", each.message]
                for each in step.remarks
            ]
        if step.refused_calls:
            entry["refusedCalls"] = [_refused(each, step) for each in step.refused_calls]
        if step.refusal is not None:
            entry["blamed"] = True
        if step.error is not None:
            entry["error"] = f"{type(step.error).__name__}: {step.error}"
        elif step.kind in ("llvm", "asm"):
            return entry | {"text": step.text}
        entry["edits"] = [
            {
                "start": change.start,
                "stop": change.start + len(change.old),
                "sections": [
                    [title, [*map(self._line, lines)]] for title, lines in change.sections
                ],
                "marks": "".join(row.mark for row in change.rows),
                "rows": [self._line(row.line) for row in change.rows],
            }
            for change in step.changes
        ]
        entry["stages"] = list(self._changed_stages(step))
        return entry

    def _changed_stages(self, step: Step) -> Iterator[tuple[str, Json]]:
        """The new node of each stage that is not as it was, or None for one that has gone."""
        sketcher, subject = step.renderer.sketcher, step.subject
        if subject is self._subject:
            return
        self._subject = subject
        stages: dict[Operation, _Stage]
        if isinstance(subject, State) and step.kind == "schedule":
            touched = step.renderer.call_changes(subject).stages
            stages = {key: (stage, None) for key, stage in touched.items()}
        else:
            stages = dict(_graph(step))
            for key in [each for each in self._stages if each not in stages]:
                del self._stages[key]
                yield sketcher.title(key), None
        for key, (stage, role) in stages.items():
            if isinstance(stage, StageState) and stage.home and not isinstance(key, ComputeOp):
                continue
            if self._stages.get(key) != (stage, role):
                node = graph_node(key, stage, role, sketcher)
                if stage is None and isinstance(key, ComputeOp):
                    node["reads"] = self._nodes[key]["reads"]
                elif stage is not None and node["role"] not in ("input", "constant", "inlined"):
                    with suppress(LimitError):
                        self.spaces.append(step.renderer.in_space(stage, self._draw))
                        node["space"] = len(self.spaces) - 1
                self._nodes[key] = node
                yield sketcher.title(key), node
        self._stages |= stages
