"""How well a model in a narrower type agrees with the float32 one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Agreement:
    """How one output of the narrower model compares with the float model's, over the samples.

    `same_top` is the share of rows whose greatest element is the same, if the output has rows.
    """

    output: str
    least_cosine: float
    decibels: float
    same_top: float | None

    def __str__(self) -> str:
        top = "" if self.same_top is None else f", top-1 agreement {self.same_top:.1%}"
        return (
            f"{self.output}: cosine similarity at least {self.least_cosine:.4f}, "
            f"signal to noise {self.decibels:.1f} dB{top}"
        )


def compared(runs: Iterable[tuple[Arrays, Arrays]]) -> list[Agreement]:
    """Each run has the float32 model's outputs, and the other's. Unequal shapes are left out."""
    measures: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for exact, near in runs:
        for name in (each for each in exact if np.shape(exact[each]) == np.shape(near[each])):
            measures[name].append(_measured(*(x[name].astype("float64") for x in (exact, near))))
    report = []
    for name, rows in measures.items():
        cosines, signal, noise, same = np.array(rows).T
        with np.errstate(all="ignore"):
            decibels = float(10 * np.log10(signal.sum() / noise.sum()))
        top = None if np.isnan(same).any() else float(same.mean())
        report.append(Agreement(name, float(cosines.min()), decibels, top))
    return report


def _measured(exact: np.ndarray, near: np.ndarray) -> tuple[float, ...]:
    signal, scale = np.sum(exact**2), np.sqrt(np.sum(exact**2) * np.sum(near**2))
    cosine = np.sum(exact * near) / scale if scale else float(np.array_equal(exact, near))
    has_rows = exact.ndim in (2, 3) and exact.shape[-1] > 1 and exact.size
    same = np.mean(exact.argmax(-1) == near.argmax(-1)) if has_rows else np.nan
    return cosine, signal, np.sum((exact - near) ** 2), same
