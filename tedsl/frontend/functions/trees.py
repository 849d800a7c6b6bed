"""Takes the arrays out of nested tuples, lists and dicts, and puts others in their places."""

from collections.abc import Callable, Iterator
from typing import Any

# Where an array was. Else a tree is `(kind, keys, children)`, or `(None, key, constant)`. The kind
# is a named tuple's class, or a builtin's name, since torch.compile cannot trace the builtin.
LEAF = "leaf"


def flattened(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """The value's tree. Its arrays are added to `leaves`."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, tuple | list | dict):
        keys, parts = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
        return _kind_of(value), keys, tuple([flattened(each, is_leaf, leaves) for each in parts])
    return None, _key_of(value), value


def _kind_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value) if hasattr(value, "_fields") else "tuple"
    return "list" if isinstance(value, list) else "dict"


def _key_of(constant: Any) -> tuple[Any, str | None]:
    """1, 1.0 and True are equal, and so are the two zeros, yet each declares something else."""
    return type(constant), str(constant) if isinstance(constant, float) else None


def rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree == LEAF:
        return next(leaves)
    kind, keys, children = tree
    if kind is None:
        return children
    parts = [rebuilt(each, leaves) for each in children]
    if kind == "dict":
        return dict(zip(keys, parts, strict=True))
    return parts if kind == "list" else tuple(parts) if kind == "tuple" else kind(*parts)
