"""`create()` returns a builder with `emit`, `allocate`, `for_range`, `if_scope` and `get`."""

from tedsl.compute.statements import create

__all__ = ["create"]
