"""Figures and tables as text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(each).rstrip() for each in lines)


def _scaled(value: float, units: dict[str, float]) -> str:
    rounded = float(f"{value:.3g}")
    unit = next((name for name, size in units.items() if rounded >= size), [*units][-1])
    return f"{rounded / units[unit]:g} {unit}".rstrip()


def duration(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}) if seconds else "0"


def quantity(count: float) -> str:
    return _scaled(count, {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1})
