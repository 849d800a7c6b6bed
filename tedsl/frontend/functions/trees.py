"""Takes the arrays out of nested tuples, lists and dicts, and puts others in their places."""

from collections.abc import Callable, Iterator
from typing import Any

# Where an array was. Else a tree is `(class, keys, children)`, or `(None, key, constant)`.
LEAF = "leaf"


def flattened(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """The value's tree. Its arrays are added to `leaves`."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, tuple | list | dict):
        keys, parts = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
        return type(value), keys, tuple([flattened(each, is_leaf, leaves) for each in parts])
    return None, _key_of(value), value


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
    if issubclass(kind, dict):
        return dict(zip(keys, parts, strict=True))
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
