"""Keeps the loops of a result that replaces a box of an input plain.

If the input is donated, lowering can then cut each loop down to the box.
"""

from collections.abc import Collection

from tedsl.compute.tensor import Operation, PlaceholderOp
from tedsl.compute.update import updated_tensor
from tedsl.ir import index
from tedsl.schedule.handles import because
from tedsl.te import Schedule


def schedule_updates(s: Schedule, fixed: Collection[Operation]) -> set[Operation]:
    found = set()
    for op in (each for each in s.outputs if each not in fixed):
        base = updated_tensor(op)
        loops = [each for each in op.axis if each.extent is not index.ONE]
        if base is not None and isinstance(base.op, PlaceholderOp) and loops:
            with because(s, "it mostly copies an input, and skips that if the input is donated"):
                s[op].vectorize(loops[-1])
                if len(loops) > 1:
                    s[op].parallel(loops[0])
            found.add(op)
    return found
