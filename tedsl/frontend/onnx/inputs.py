"""The shapes of a model's inputs, from what it declares and what the caller gives."""

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tedsl.errors import ModelError, suggestion
from tedsl.support.limits import INPUT_DIMENSION

# Each dimension is a size, or the name of a free one.
Shape = tuple[int | str, ...]
GivenShapes = Mapping[str, Sequence[int | str | None]]
# What exporters and people write for a size that they do not know. It ties no two dimensions.
_UNKNOWN = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"}


def declared_shapes(inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, Shape | None]:
    """None for an input whose rank is not stated. A free dimension with no name is given one."""
    shapes: dict[str, Shape | None] = {}
    for each in inputs:
        if not each.type.HasField("tensor_type"):
            raise ModelError(f"the input `{each.name}` is not a tensor", "make it a plain tensor")
        kind = each.type.tensor_type
        dims = (x.dim_value if x.HasField("dim_value") else x.dim_param for x in kind.shape.dim)
        shape = tuple(_named(dim, each.name, at) for at, dim in enumerate(dims))
        shapes[each.name] = shape if kind.HasField("shape") else None
    return shapes


def free_shape(owner: str, rank: int) -> Shape:
    return tuple(_named(None, owner, axis) for axis in range(rank))


def input_shapes(
    declared: Mapping[str, Shape | None], given: GivenShapes
) -> dict[str, Shape | None]:
    """What is given for a named dimension of one input holds for the other inputs too."""
    if not isinstance(given, Mapping):
        raise ModelError(f"input_shapes is {given!r}", 'give a dict, such as {"x": [1, 3, 8, 8]}')
    shapes: dict[str, Shape] = {}
    named: dict[int | str, int | str] = {}
    for name, shape in given.items():
        if name not in declared:
            raise ModelError(f"the model has no input `{name}`", suggestion(name, declared))
        shapes[name] = _given_shape(name, shape, declared[name])
        pairs = {*zip(declared[name] or (), shapes[name], strict=False)}
        # A name that is given two sizes was not meant to tie them.
        counts = Counter(old for old, _ in pairs)
        renamed = ((old, new) for old, new in pairs if isinstance(old, str) and old != new)
        named.update((old, new) for old, new in renamed if counts[old] == 1)
    result: dict[str, Shape | None] = {}
    for name, own in declared.items():
        if own is None and name not in shapes:
            result[name] = None
            continue
        sizes = shapes.get(name, own or ())
        result[name] = found = tuple(named.get(each, each) for each in sizes)
        if any(isinstance(each, int) and each > INPUT_DIMENSION for each in found):
            raise ModelError(
                f"the input `{name}` has the shape {written(sizes)}",
                f"a dimension can be at most {INPUT_DIMENSION}",
            )
    return result


def _given_shape(name: str, shape: Any, declared: Shape | None) -> Shape:
    def is_valid(size: Any) -> bool:
        is_number = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        return int(size) >= -1 if is_number else size is None or isinstance(size, str)

    is_list = isinstance(shape, tuple | list) and all(map(is_valid, shape))
    if not is_list or (declared is not None and len(shape) != len(declared)):
        raise ModelError(
            f"the shape given for `{name}` is {shape!r}",
            "give a whole number for each of its dimensions, or a name, -1 or ? for a free one",
            "" if declared is None else f"the model has {written(declared)}",
        )

    def size(at: int) -> int | str:
        new = _named(shape[at], name, at)
        old = declared[at] if declared else 0
        is_own = declared is not None and isinstance(old, str) and declared.count(old) == 1
        return old if is_own and new == _named(None, name, at) else new

    return tuple(map(size, range(len(shape))))


def _named(size: Any, owner: str, axis: int) -> int | str:
    if str(size).strip().lower() in _UNKNOWN:
        return f"{owner}[{axis}]"
    return int(size) if not isinstance(size, str) or size.isdecimal() else size


def written(shape: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, shape))}]"
