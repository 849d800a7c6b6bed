"""PolyBench's 30 computations under `ops.schedule`, beside gcc, Polly, and NumPy or SciPy."""

import ctypes
import functools
import statistics
import timeit
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import threadpoolctl

import tedsl
from benchmarks.harness import in_turns
from benchmarks.polybench import products, solvers, stencils
from benchmarks.polybench.compilers import COMMANDS, compiled
from benchmarks.polybench.notation import KERNELS, PRECISION
from benchmarks.report import table
from tedsl import ops, te
from tedsl.target.host import usable_cpus

Run = Callable[[], object]
# The other columns: their floats, and the factor on every size but the steps of time.
_VARIANTS = {"at 0.63 of the size": ("float64", 0.63), "float32, 1.17 of it": ("float32", 1.17)}
_TOLERANCES = {"float64": 1e-9, "float32": 5e-3}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class Trial:
    """Every side reads the same inputs, and is checked against gcc's plain loops."""

    def __init__(self, name: str, dtype: str = "float64", scale: float = 1) -> None:
        PRECISION.set(dtype)
        self._name, self._kernel = name, KERNELS[name]
        self._sizes = {
            x: n if x == "T" else round(n * scale) for x, n in KERNELS[name].sizes.items()
        }
        self._inputs, self._outputs = self._kernel.arrays(**self._sizes)
        self._wanted = {key: each.copy() for key, each in self._outputs.items()}
        compiled(["gcc"], name, self._sizes, self._inputs | self._wanted)()

    def _check(self, results: Iterable[np.ndarray]) -> None:
        for result, wanted in zip(results, self._wanted.values(), strict=True):
            error = np.abs(result - wanted).max() / np.abs(wanted).max()
            assert error <= _TOLERANCES[PRECISION.get()], f"{self._name} is off by {error}"

    def _timed_once(self, run: Run) -> float:
        for each in self._outputs.values():
            each.fill(-1)
        seconds = timeit.timeit(run, number=1)
        self._check(self._outputs.values())
        return seconds

    def peers(self) -> dict[str, Run]:
        """The fastest form of the loops, and then the library if there is one."""
        arrays = self._inputs | self._outputs
        forms = [(x, compiled(command, self._name, self._sizes, arrays)) for x, command in COMMANDS]
        found = dict([min(forms, key=lambda x: min(self._timed_once(x[1]) for _ in range(2)))])
        if library := self._kernel.library:
            found["SciPy"] = functools.partial(library, *self._inputs.values(), **self._sizes)
            self._check(_listed(found["SciPy"]()))
        return found

    def tedsl(self, is_free: bool = False) -> Run:
        sizes = {x: te.var(x) if is_free and x != "T" else n for x, n in self._sizes.items()}
        extents = {n: sizes[x] for x, n in self._sizes.items()}
        inputs = [
            te.placeholder([extents[n] for n in each.shape], str(each.dtype), key)
            for key, each in self._inputs.items()
        ]
        outputs = _listed(self._kernel.declare(*inputs, **sizes))
        kernel = tedsl.build(ops.schedule(outputs), [*inputs, *outputs])
        run = functools.partial(kernel, *self._inputs.values(), *self._outputs.values())
        self._timed_once(run)
        return run


def _row(name: str) -> tuple[float, str, list[float]]:
    """Our seconds, the fastest peer, and the ratios."""
    trial = Trial(name)
    peers, fixed = trial.peers(), trial.tedsl()
    ours, free, *theirs = in_turns(fixed, trial.tedsl(is_free=True), *peers.values(), rounds=3)
    tedsl.set_num_threads(usable_cpus())
    ratios = [theirs[0] / ours, min(theirs) / ours, min(theirs) / in_turns(fixed, rounds=3)[0]]
    ratios.append(min(theirs) / free)
    tedsl.set_num_threads(1)
    for variant in (Trial(name, *each) for each in _VARIANTS.values()):
        own, *others = in_turns(variant.tedsl(), *variant.peers().values(), rounds=2)
        ratios.append(min(others) / own)
    return ours, [*peers][theirs.index(min(theirs))], ratios


def measure(names: Iterable[str] = ()) -> str:
    tedsl.set_num_threads(1)
    # NumPy allocates its results. With no `mmap` and no trimming, glibc spares it the page faults.
    for setting in ((-4, 0), (-1, 1 << 30)):
        ctypes.CDLL(None).mallopt(*setting)
    with threadpoolctl.threadpool_limits(1):
        found = {name: _row(name) for name in names or sorted(KERNELS)}
    rows = [
        [name, f"{seconds * 1e3:.3g}", peer, *(f"{each:.2f}x" for each in ratios)]
        for name, (seconds, peer, ratios) in found.items()
    ]
    columns = zip(*(ratios for *_, ratios in found.values()), strict=True)
    rows.append(
        ["geometric mean", "", "", *(f"**{statistics.geometric_mean(x):.2f}x**" for x in columns)]
    )
    header = ["", "ms", "fastest peer", "over gcc and Polly", "over the fastest"]
    return table([*header, f"with {usable_cpus()} threads", "with free sizes", *_VARIANTS], rows)
