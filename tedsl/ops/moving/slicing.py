"""NumPy's indexing: integers, slices, `None`, an ellipsis, and tensors of positions."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.whole_tensors import as_stage
from tedsl.ops.declaring.broadcasting import broadcast_read, broadcast_shape
from tedsl.ops.declaring.checks import check_integers, refusal
from tedsl.ops.declaring.requirements import decide, operator, require
from tedsl.ops.declaring.sizes import Size, as_index, larger, simplified, smaller
from tedsl.te import Tensor

# An index of the data, from the result's indices: those of the slices, and those of the tables.
Reader = Callable[[Sequence[Any], Sequence[Any]], Any]


@operator
def indexed(data: Tensor, key: Any) -> Tensor:
    """`data[key]`. A negative position counts from the end."""
    written = [*map(_as_key, key if isinstance(key, tuple) else [key])]
    keys = _spelt_out(data, written)
    tables = [each for each in keys if isinstance(each, Tensor)]
    common = broadcast_shape(*(each.shape for each in tables))
    is_pick = lambda key: not isinstance(key, slice | type(None) | type(...))
    picks = [at for at, each in enumerate(written) if is_pick(each)]
    # The tables' dimensions take their place if they stand together, and else come first.
    is_apart = bool(tables) and picks[-1] - picks[0] >= len(picks)
    first = 0 if is_apart or not tables else [*map(is_pick, keys)].index(True)
    shape: list[Size] = []
    readers: list[Reader] = []
    for each in keys:
        size = None if each is None else data.shape[len(readers)]
        if isinstance(each, slice):
            start, step, count = _progression(each, size)
            readers.append(_stepper(len(shape), start, step))
            shape.append(count)
        elif each is None:
            shape.append(1)
        else:
            readers.append(_picker(each, size))

    def element(*i: Any) -> Any:
        own, shared = (*i[:first], *i[first + len(common) :]), i[first : first + len(common)]
        return data(*(read(own, shared) for read in readers))

    return te.compute([*shape[:first], *common, *shape[first:]], element, "slice")


def _as_key(key: Any) -> Any:
    key = te.constant(key) if isinstance(key, list | np.ndarray) else as_stage(key)
    if isinstance(key, Tensor) and key.dtype == "bool":
        raise refusal(
            "indexing", "a mask would make the shape depend on data", "use te.if_then_else"
        )
    if isinstance(key, Tensor):
        check_integers("indexing", "positions", key)
    return key


def _spelt_out(data: Tensor, keys: Sequence[Any]) -> list[Any]:
    """The keys, with one for every dimension."""
    gaps = [at for at, each in enumerate(keys) if each is ...]
    missing = data.ndim - sum(each is not None and each is not ... for each in keys)
    if missing < 0 or len(gaps) > 1:
        raise refusal(
            "indexing",
            f"there are too many indices for the shape {data.shape}",
            f"give at most {data.ndim}, and one ellipsis",
        )
    at = gaps[0] if gaps else len(keys)
    return [*keys[:at], *[slice(None)] * missing, *keys[at + 1 :]]


def _stepper(dimension: int, start: Size, step: int) -> Reader:
    return lambda own, _: start + step * own[dimension]


def _picker(key: Any, size: Size) -> Reader:
    if isinstance(key, Tensor):
        return lambda _, shared: _wrapped(broadcast_read(key, shared), size)
    if as_index(key).reads_memory:
        return lambda *_: _wrapped(key, size)
    position = _from_end(key, size)
    problem = f"the index {key} is out of bounds for a dimension of {size}"
    require(position, "ge", 0, problem)
    require(position, "lt", size, problem)
    return lambda *_: position


def _wrapped(position: Any, size: Size) -> Any:
    return te.if_then_else(position < 0, position + size, position)


def _from_end(position: Any, size: Size) -> Size:
    is_negative = decide(position, "lt", 0)
    if is_negative is None:
        return simplified(_wrapped(position, size))
    return simplified(position + size if is_negative else position)


def _progression(key: slice, size: Size) -> tuple[Size, int, Size]:
    """A slice's start, step and length."""
    step = 1 if key.step is None else key.step
    if not isinstance(step, numbers.Integral) or step == 0:
        raise refusal("indexing", f"a slice has the step {step}", "give a constant other than 0")
    step = int(step)
    low, high = (0, size) if step > 0 else (-1, size - 1)
    start, stop = (
        default if end is None else smaller(larger(_from_end(end, size), low), high)
        for end, default in zip(
            (key.start, key.stop), (low, high)[:: 1 if step > 0 else -1], strict=True
        )
    )
    span = stop - start if step > 0 else start - stop
    ends = [0 if end is None else end for end in (key.start, key.stop)]
    if step > 0 and all(isinstance(end, int) for end in ends) and key.stop != 0:
        # So that x[1:] and x[:-1] have the same extent, whatever the size.
        span = size + ends[1] - ends[0] if ends[0] >= 0 >= ends[1] else span
    return start, step, larger(simplified((span + abs(step) - 1) // abs(step)), 0)
