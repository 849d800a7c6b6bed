"""Outputs whose shapes the data decide: how much room a call gives them, and what it returns.

A call that allocates its outputs guesses. If the results do not fit, it learns their shapes, and
runs again.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tedsl.driver.kernel.arguments import Call
from tedsl.driver.signature import Signature

# Pages that nothing is written to cost nothing, so the least guess can be generous.
_LEAST_BYTES = 2**22


def guessed_rooms(signature: Signature, last: Call | None = None) -> dict[int, int]:
    """The elements to allocate, by their words: enough for half as many again as in `last`."""
    rooms = {}
    for at in signature.sized_by_data:
        parameter = signature.parameters[at]
        needed = 0 if last is None else math.prod(shapes_found(last)[at])
        least = _LEAST_BYTES // np.dtype(parameter.dtype).itemsize
        rooms[parameter.shape[0][1]] = max(least, needed + needed // 2)
    return rooms


def shapes_found(call: Call) -> Mapping[int, list[int]]:
    return {at: call.values[x].tolist() for at, x in call.signature.sized_by_data.items()}


def results_of(call: Call) -> Any:
    """What a call with inputs alone returns: its output, or a tuple of them."""
    values = list(call.values)
    for at, shape in shapes_found(call).items():
        filled = values[at][: math.prod(shape)].reshape(shape)
        values[at] = filled if 2 * filled.size > values[at].size else filled.copy()
    outputs = tuple(values[at] for at in call.signature.results)
    return outputs if len(outputs) > 1 else outputs[0]
