"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_INK = "#59636e"
_COLOURS = ("#9ec5f0", "#1f6fc5")


def draw(speedups: Mapping[int, Mapping[str, float]], cpu: str, path: Path) -> None:
    """`speedups` has, for each thread count, each piece of work's ratio to its fastest peer."""
    labels = list(next(iter(speedups.values())))
    figure, axes = plt.subplots(figsize=(8, 0.9 + 0.46 * len(labels)), layout="constrained")
    thickness = 0.76 / len(speedups)
    for at, (threads, ratios) in enumerate(speedups.items()):
        rows = np.arange(len(labels)) + (at - (len(speedups) - 1) / 2) * thickness
        name = "1 thread" if threads == 1 else f"{threads} threads"
        bars = axes.barh(rows, list(ratios.values()), thickness, color=_COLOURS[at], label=name)
        axes.bar_label(bars, fmt="%.2fx", padding=3, color=_INK, fontsize=8)
    axes.axvline(1, color=_INK, linewidth=1, linestyle="--", zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed relative to the fastest peer (dashed), on {cpu}", color=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(speedups))
    figure.savefig(path, dpi=110)
