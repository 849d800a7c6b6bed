"""What the kernels in this folder are declared with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
import torch

from tedsl import te

RANDOM = np.random.default_rng(0)
CASES: dict[str, "functools.partial[Case]"] = {}

shared = torch.from_numpy


@dataclass
class Case:
    """`declare` takes placeholders like the `inputs`, or of the `shapes` if those are free.

    Each of the `peers` returns the first result. `donate` maps an output's position to an input's,
    and `tol` is a share of the largest value in the `reference`.
    """

    declare: Callable[..., Any]
    inputs: list[np.ndarray]
    reference: Any
    peers: dict[str, Callable[[], Any]]
    shapes: list[Any] | None = None
    donate: dict[int, int] = field(default_factory=dict)
    tol: float = 1e-4


def case(*variants: Any) -> Callable[[Callable[..., Case]], Callable[..., Case]]:
    """Lists a function in `CASES`, once for each of these arguments."""

    def listed(function: Callable[..., Case]) -> Callable[..., Case]:
        for each in variants or [()]:
            given = each if isinstance(each, tuple) else (each,)
            title = " ".join([function.__name__.replace("_", " "), *map(str, given)])
            CASES[title] = functools.partial(function, *given)
        return function

    return listed


def normal(*shape: int, dtype: str = "float32") -> np.ndarray:
    return RANDOM.standard_normal(shape, "float32").astype(dtype)


def over(extent: Any, name: str = "k") -> Any:
    return te.reduce_axis((0, extent), name)


def f32(value: Any) -> Any:
    return value.astype("float32")


def i32(value: Any) -> Any:
    return value.astype("int32")


def njit(function: Callable[..., Any]) -> Any:
    numba.set_num_threads(threads := torch.get_num_threads())
    return numba.njit(fastmath=True, error_model="numpy", parallel=threads > 1)(function)


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(torch.compile(function), *arguments)
