"""Recurrences under `ops.schedule`, against the same plain loops in Numba."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tedsl
from benchmarks.harness import bench
from benchmarks.report import table
from tedsl import ops, te

HEIGHT, WIDTH = 1080, 1920


def _image(dtype: str) -> np.ndarray:
    """Smooth shading with some noise, so that neighbours are alike as in a photograph."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    noise = np.random.default_rng(0).normal(0, 4, (HEIGHT, WIDTH))
    return (128 + 100 * np.sin(x / 150) * np.cos(y / 90) + noise).astype("uint8").astype(dtype)


def integral_image(image: Any) -> Any:
    def cell(total: Any, i: Any, j: Any) -> Any:
        above = te.if_then_else(i > 0, total[i - 1, j], 0)
        left = te.if_then_else(j > 0, total[i, j - 1], 0)
        both = te.if_then_else(te.all(i > 0, j > 0), total[i - 1, j - 1], 0)
        return image[i, j] + above + left - both

    return te.recurrence(image.shape, cell, "int32", "total")


def integral_image_loops(image: Any, total: Any) -> None:
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            above = total[i - 1, j] if i > 0 else 0
            left = total[i, j - 1] if j > 0 else 0
            both = total[i - 1, j - 1] if i > 0 and j > 0 else 0
            total[i, j] = image[i, j] + above + left - both


def recursive_filter(x: Any) -> Any:
    def cell(y: Any, i: Any, j: Any) -> Any:
        return te.if_then_else(j > 0, 0.75 * y[i, j - 1] + 0.25 * x[i, j], x[i, j])

    return te.recurrence(x.shape, cell, name="y")


def recursive_filter_loops(x: Any, y: Any) -> None:
    for i in range(x.shape[0]):
        y[i, 0] = x[i, 0]
        for j in range(1, x.shape[1]):
            y[i, j] = np.float32(0.75) * y[i, j - 1] + np.float32(0.25) * x[i, j]


def histogram(image: Any) -> Any:
    y, x = te.reduce_axis((0, HEIGHT), "y"), te.reduce_axis((0, WIDTH), "x")
    return te.compute((256,), lambda v: te.sum(1, [y, x], image[y, x].equal(v)), "counts")


def histogram_loops(image: Any, counts: Any) -> None:
    counts[:] = 0
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            counts[image[y, x]] += 1


def edit_table(a: Any, b: Any) -> Any:
    def cell(d: Any, i: Any, j: Any) -> Any:
        changed = d[i - 1, j - 1] + (a[i - 1] != b[j - 1]).astype("int32")
        best = te.min(te.min(d[i - 1, j], d[i, j - 1]) + 1, changed)
        return te.if_then_else(te.any(i.equal(0), j.equal(0)), i + j, best)

    return te.recurrence((a.shape[0] + 1, b.shape[0] + 1), cell, "int32", "d")


def edit_table_loops(a: Any, b: Any, d: Any) -> None:
    for j in range(len(b) + 1):
        d[0, j] = j
    for i in range(1, len(a) + 1):
        d[i, 0] = i
        for j in range(1, len(b) + 1):
            d[i, j] = min(
                min(d[i - 1, j], d[i, j - 1]) + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            )


def edit_distance(a: Any, b: Any) -> Any:
    d = edit_table(a, b)
    return te.compute((1,), lambda _: d[a.shape[0], b.shape[0]], "distance")


def edit_distance_loops(a: Any, b: Any, distance: Any) -> None:
    old, new = np.arange(len(b) + 1).astype(np.int32), np.empty(len(b) + 1, np.int32)
    for i in range(1, len(a) + 1):
        new[0] = i
        for j in range(1, len(b) + 1):
            new[j] = min(min(old[j], new[j - 1]) + 1, old[j - 1] + (a[i - 1] != b[j - 1]))
        old, new = new, old
    distance[0] = old[-1]


def jacobi(x: Any) -> Any:
    m, n = x.shape

    def cell(u: Any, t: Any, i: Any, j: Any) -> Any:
        around = u[t - 1, i - 1, j] + u[t - 1, i + 1, j] + u[t - 1, i, j - 1] + u[t - 1, i, j + 1]
        inside = te.all(t > 0, i > 0, i < m - 1, j > 0, j < n - 1)
        return te.if_then_else(inside, 0.2 * (around + u[t - 1, i, j]), x[i, j])

    u = te.recurrence((101, m, n), cell, name="u")
    return te.compute((m, n), lambda i, j: u[100, i, j], "last")


def jacobi_loops(x: Any, last: Any) -> None:
    last[:] = x
    old, new = last, x.copy()
    for _ in range(100):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                around = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
                new[i, j] = np.float32(0.2) * (around + old[i, j])
        old, new = new, old


def cholesky(A: Any) -> Any:
    def cell(L: Any, i: Any, j: Any) -> Any:
        k = te.reduce_axis((0, j), "k")
        rest = A[i, j] - te.sum(L[i, k] * L[j, k], axis=k)
        return te.if_then_else(j < i, rest / L[j, j], te.if_then_else(j.equal(i), te.sqrt(rest), 0))

    return te.recurrence(A.shape, cell, "float64", "L")


def cholesky_loops(A: Any, L: Any) -> None:
    for i in range(len(A)):
        for j in range(i + 1):
            rest = A[i, j]
            for k in range(j):
                rest -= L[i, k] * L[j, k]
            L[i, j] = rest / L[j, j] if j < i else np.sqrt(rest)
        L[i, i + 1 :] = 0


def _strings() -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(0, 4, (2, 4000), "uint8"))


def _positive_definite() -> list[np.ndarray]:
    root = np.random.default_rng(0).random((1000, 1000))
    return [(root + root.T) / 2 + 1000 * np.eye(1000)]


INPUTS: dict[str, Callable[[], list[np.ndarray]]] = {
    "integral_image": lambda: [_image("uint8")],
    "recursive_filter": lambda: [_image("float32")],
    "histogram": lambda: [_image("uint8")],
    "edit_distance": _strings,
    "edit_table": _strings,
    "jacobi": lambda: [np.random.default_rng(0).random((2000, 2000), "float32")],
    "cholesky": _positive_definite,
}


@dataclass(frozen=True)
class Recurrence:
    """Both sides write into an output that they are given."""

    name: str

    @property
    def sides(self) -> list[str]:
        return ["tedsl", "numba", *["numpy"] * (self.name == "histogram")]

    def declared(self) -> tuple[list[np.ndarray], list[Any]]:
        arrays = INPUTS[self.name]()
        inputs = [te.placeholder(each.shape, each.dtype.name) for each in arrays]
        result = globals()[self.name](*inputs)
        return [*arrays, np.zeros(result.shape, str(result.dtype))], [*inputs, result]

    def tedsl(self, threads: int) -> Callable[[], np.ndarray]:
        tedsl.set_num_threads(threads)
        arrays, tensors = self.declared()
        kernel = tedsl.build(ops.schedule(tensors[-1]), tensors)
        return lambda: (kernel(*arrays), arrays[-1])[1]

    def numba(self, threads: int) -> Callable[[], np.ndarray]:
        import numba

        arrays, loops = self.declared()[0], numba.njit(globals()[f"{self.name}_loops"])
        return lambda: (loops(*arrays), arrays[-1])[1]

    def numpy(self, threads: int) -> Callable[[], np.ndarray]:
        values = INPUTS[self.name]()[0].ravel()
        return lambda: np.bincount(values, minlength=256)

    def check(self, side: str, result: np.ndarray) -> None:
        if side != "numba":
            np.testing.assert_allclose(result, self.numba(1)(), rtol=1e-5, atol=1e-9)


_TITLES = {
    "integral_image": "integral image, 1080 x 1920 `uint8` to `int32`",
    "recursive_filter": "first-order filter along the rows, 1080 x 1920",
    "histogram": "histogram of 256 bins, 1080 x 1920",
    "edit_distance": "edit distance of two strings of 4,000",
    "edit_table": "the same, keeping the whole table",
    "jacobi": "100 steps of a five-point Jacobi stencil, 2000 x 2000",
    "cholesky": "Cholesky, 1000 x 1000 `float64`",
}


def measure() -> str:
    with bench(1) as sides:
        results = {name: sides.compare(Recurrence(name)).seconds for name in INPUTS}
    ratios = {name: each["numba"] / each["tedsl"] for name, each in results.items()}
    rows = [[_TITLES[x], f"{results[x]['tedsl'] * 1e3:.3g}", f"{ratios[x]:.2f}x"] for x in INPUTS]
    rows.append(["geometric mean", "", f"**{statistics.geometric_mean(ratios.values()):.2f}x**"])
    counting = results["histogram"]["numpy"] / results["histogram"]["tedsl"]
    return (
        table(["program", "ms", "speed-up"], rows)
        + f"\n\nThe histogram is {counting:.1f}x as fast as `np.bincount`."
    )
