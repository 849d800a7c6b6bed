"""Tables that keep only their latest entries."""

from collections.abc import Hashable
from typing import Any


def remember(table: dict[Any, Any], key: Hashable, value: object, most: int) -> None:
    """Adds an entry, and drops the oldest past `most`. Other threads may be using the table."""
    table[key] = value
    for oldest in list(table)[:-most]:
        table.pop(oldest, None)
