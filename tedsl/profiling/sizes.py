"""The sizes at which a program is counted, and arguments of those sizes to time it on."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.cost.evaluate import evaluate, is_known
from tedsl.driver.kernel.arguments import read_arguments
from tedsl.driver.units.describe import describe
from tedsl.driver.units.ranges import size_limit
from tedsl.errors import CallError
from tedsl.ir.expr import Expr, Var
from tedsl.lower.interface import Interface
from tedsl.lower.program import Program
from tedsl.lower.work import USUAL_SIZE, usual_sizes
from tedsl.support.limits import TENSOR_BYTES

Sizes = Mapping[Var, int]

# What sizes that are not given may be, the likeliest first, and the bytes that they should keep to.
_USUAL_SIZES, _USUAL_BYTES = (USUAL_SIZE, 64, 1024, 16, 4096, 4, 1), 2**28


def given_sizes(interface: Interface, sizes: object) -> dict[Var, int]:
    """From a user's dict, whose keys are variables or their names."""
    if not isinstance(sizes, Mapping | None):
        raise CallError(f"the sizes are {sizes!r:.60}", 'give a dict, such as {"n": 100}')
    free = [x for x in (*interface.sizes, *interface.scalars) if x.dtype == "index"]
    found: dict[Var, int] = {}
    for key, size in (sizes or {}).items():
        name = key.name if isinstance(key, Var) else key
        named = [x for x in free if (x is key.lowered if isinstance(key, Var) else x.name == key)]
        is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not (named and is_whole and all(x.bounds[0] <= size <= x.bounds[1] for x in named)):
            names = ", ".join(sorted({each.name for each in free}))
            raise CallError(
                f"cannot take the size `{name}` to be {size!r:.60}",
                f"give a whole number for any of: {names}" if names else "no size is free",
            )
        found |= dict.fromkeys(named, int(size))
    return found


def completed(program: Program, sizes: Sizes) -> dict[Var, int]:
    """With the usual value for each other size, or else one with which a call can be made."""
    limit = size_limit(program) if usual_sizes(program.interface) else 0
    options = [usual_sizes(program.interface, each) | dict(sizes) for each in _USUAL_SIZES]
    allowed = [each for each in options if not _refusal(program, each, limit)]
    small = [each for each in allowed if bytes_needed(program, each) <= _USUAL_BYTES]
    chosen = (small or allowed or options)[0]
    # A broken precondition keeps a kernel from running, but its loops can still be counted.
    if chosen and _is_too_large(program, chosen, limit):
        check_sizes(program, chosen)
    return chosen


def _is_too_large(program: Program, sizes: Sizes, limit: int) -> bool:
    is_long = any(abs(size) > limit for size in sizes.values())
    return is_long or bytes_needed(program, sizes) > TENSOR_BYTES


def _refusal(program: Program, sizes: Sizes, limit: int) -> str | None:
    if _is_too_large(program, sizes, limit):
        return "its arrays would be too large to address"
    for each in program.preconditions:
        is_decided = is_known(each.condition) and each.condition.free <= sizes.keys()
        if is_decided and not evaluate(each.condition, sizes):
            return each.message
    return None


def check_sizes(program: Program, sizes: Sizes) -> None:
    """Refuses those with which no call could be made."""
    if why := _refusal(program, sizes, size_limit(program) if sizes else 0):
        shown = ", ".join(f"{each.name} = {size}" for each, size in sizes.items())
        raise CallError(f"the kernel cannot run with {shown}", why, "give other `sizes`")


def sizes_of_inputs(program: Program, inputs: Sequence[Any]) -> dict[Var, int]:
    call = read_arguments(describe(program, []), inputs, {})
    pairs = zip((*program.interface.sizes, *program.interface.scalars), call.numbers, strict=True)
    return {each: int(size) for each, size in pairs if each.dtype == "index"}


def _number(value: Expr, sizes: Sizes) -> int:
    return max(int(evaluate(value, sizes)), 0)


def bytes_needed(program: Program, sizes: Sizes) -> int:
    parts = (program.memory.arena, *(each.bytes for each in program.arguments.values()))
    return sum(_number(each, sizes) for each in parts)


def sample_arguments(program: Program, sizes: Sizes) -> list[Any]:
    """Floats lie between a half and one. Integers are zero, the safest index."""
    random, arrays = np.random.default_rng(0), {}
    for tensor in program.interface.tensors:
        shape = [_number(each, sizes) for each in tensor.op.extents]
        arrays[tensor] = sample_array(shape, str(tensor.dtype), random)
    arrays |= {output: arrays[donor] for output, donor in program.interface.donated.items()}
    return [
        sizes.get(each.lowered, 1) if isinstance(each, Var) else arrays[each]
        for each in program.interface.arguments
    ]


def sample_array(shape: Sequence[int], dtype: str, random: np.random.Generator) -> np.ndarray:
    array = np.full(shape, 0, dtype)
    if "float" in dtype:
        array[...] = (random.random(shape, "float32") + 1) / 2
    return array
