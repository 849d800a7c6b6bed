"""Kernels that people write, beside the libraries that they would otherwise call."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import tedsl
from benchmarks.peers import Run
from benchmarks.written import language, narrow, products, science, training
from benchmarks.written.cases import CASES, RANDOM, Case
from tedsl import ops, te


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@functools.lru_cache(1)
def _case(title: str, threads: int) -> Case:
    """The same data in every process."""
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state
    torch.set_num_threads(threads)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return CASES[title]()


def _assert_near(case: Case, result: np.ndarray, wanted: np.ndarray) -> None:
    error = np.abs(result.reshape(wanted.shape).astype("float64") - wanted).max()
    assert error <= case.tol * np.abs(wanted).max()


@dataclass(frozen=True)
class Written:
    title: str

    def __str__(self) -> str:
        return self.title

    @property
    def sides(self) -> list[str]:
        return ["tedsl", *_case(self.title, 1).peers]

    def check(self, side: str, result: np.ndarray) -> None:
        case = _case(self.title, torch.get_num_threads())
        # With donated inputs each call goes on from the last, so `tedsl` checks its first.
        if not (case.donate and side == "tedsl"):
            _assert_near(case, result, _listed(case.reference)[0])

    def tedsl(self, threads: int) -> Run:
        case = _case(self.title, 1)
        shapes = case.shapes or [each.shape for each in case.inputs]
        inputs = [te.placeholder(x, str(y.dtype)) for x, y in zip(shapes, case.inputs, strict=True)]
        outputs = _listed(case.declare(*inputs))
        donate = {outputs[a]: inputs[b] for a, b in case.donate.items()}
        kernel = tedsl.build(ops.schedule(outputs), [*inputs, *outputs], donate=donate)
        tedsl.set_num_threads(threads)
        results = _listed(kernel(*case.inputs))
        for pair in zip(results, _listed(case.reference), strict=True):
            _assert_near(case, *pair)
        arguments = [*case.inputs, *results]
        return lambda: (kernel(*arguments), results[0])[1]

    def __getattr__(self, side: str) -> Any:
        if side.startswith("_") or side in ("title", "sides"):
            raise AttributeError(side)
        return lambda threads: _case(self.title, threads).peers[side]


NARROW = [Written(x) for x, make in CASES.items() if make.func.__module__ == narrow.__name__]
KERNELS = [each for each in map(Written, CASES) if each not in NARROW]
