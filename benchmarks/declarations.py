"""Plain declarations, written as a user would: `te.compute` and reducers, with no hints.

Each function declares one program on its inputs. The function below it does the same in PyTorch.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.peers import Run, with_tedsl
from tedsl import te


def over(extent: Any) -> Any:
    return te.reduce_axis((0, extent))


def product(a: Any, b: Any) -> Any:
    k = over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


def scores(q: Any, keys: Any) -> Any:
    k = over(q.shape[2])
    shape = *q.shape[:2], keys.shape[1]
    return te.compute(shape, lambda h, i, j: te.sum(q[h, i, k] * keys[h, j, k], k))


def convolution(x: Any, w: Any) -> Any:
    r, s, c = map(over, w.shape[:3])
    shape = x.shape[0], x.shape[1] - 2, x.shape[2] - 2, w.shape[3]
    sums = te.compute(
        shape, lambda n, y, v, o: te.sum(x[n, y + r, v + s, c] * w[r, s, c, o], [r, s, c])
    )
    return te.compute(shape, lambda *at: te.max(sums[at], 0))


def torch_convolution(torch: Any, x: Any, w: Any) -> Any:
    sums = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1))
    return sums.relu_().permute(0, 2, 3, 1)


def distances(x: Any, centres: Any) -> Any:
    k = over(x.shape[1])
    gap = lambda i, j: x[i, k] - centres[j, k]
    return te.compute((x.shape[0], centres.shape[0]), lambda i, j: te.sum(gap(i, j) ** 2, k))


def torch_distances(torch: Any, x: Any, centres: Any) -> Any:
    return torch.cdist(x, centres, compute_mode="donot_use_mm_for_euclid_dist").square_()


def blur(x: Any) -> Any:
    height, width = x.shape
    rows = te.compute((height, width - 2), lambda y, v: (x[y, v] + x[y, v + 1] + x[y, v + 2]) / 3)
    return te.compute(
        (height - 2, width - 2), lambda y, v: (rows[y, v] + rows[y + 1, v] + rows[y + 2, v]) / 3
    )


def torch_blur(_: Any, x: Any) -> Any:
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


def _sobel(at: Callable[[int, int], Any]) -> Any:
    return (at(0, 2) - at(0, 0)) + 2 * (at(1, 2) - at(1, 0)) + (at(2, 2) - at(2, 0))


def _response(xx: Any, yy: Any, xy: Any) -> Any:
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def harris(x: Any) -> Any:
    shape, inner = ([each - border for each in x.shape] for border in (2, 4))
    across = te.compute(shape, lambda y, v: _sobel(lambda a, b: x[y + a, v + b]))
    down = te.compute(shape, lambda y, v: _sobel(lambda a, b: x[y + b, v + a]))

    def window(p: Any, q: Any) -> Any:
        both, a, b = te.compute(shape, lambda y, v: p[y, v] * q[y, v]), over(3), over(3)
        return te.compute(inner, lambda y, v: te.sum(both[y + a, v + b], [a, b]))

    sums = window(across, across), window(down, down), window(across, down)
    return te.compute(inner, lambda y, v: _response(*(each[y, v] for each in sums)))


def _shifted(x: Any, a: int, b: int, border: int = 2) -> Any:
    return x[a : x.shape[0] - border + a, b : x.shape[1] - border + b]


def torch_harris(_: Any, x: Any) -> Any:
    across, down = _sobel(lambda a, b: _shifted(x, a, b)), _sobel(lambda a, b: _shifted(x, b, a))
    products = across * across, down * down, across * down
    return _response(
        *(sum(_shifted(p, a, b) for a in range(3) for b in range(3)) for p in products)
    )


def softmax(x: Any) -> Any:
    j, k = over(x.shape[-1]), over(x.shape[-1])
    peak = te.compute(x.shape[:-1], lambda *i: te.max(x(*i, j), j))
    powers = te.compute(x.shape, lambda *i: te.exp(x[i] - peak(*i[:-1])))
    total = te.compute(x.shape[:-1], lambda *i: te.sum(powers(*i, k), k))
    return te.compute(x.shape, lambda *i: powers[i] / total(*i[:-1]))


def attention(q: Any, keys: Any, values: Any) -> Any:
    weights, k = softmax(scores(q, keys)), over(values.shape[1])
    return te.compute(q.shape, lambda h, i, d: te.sum(weights[h, i, k] * values[h, k, d], k))


def torch_attention(torch: Any, *operands: Any) -> Any:
    batched = (each[None] for each in operands)
    return torch.nn.functional.scaled_dot_product_attention(*batched, scale=1.0)[0]


def normal_equations(a: Any, x: Any) -> Any:
    """PolyBench's atax."""
    i, j = over(a.shape[0]), over(a.shape[1])
    inner = te.compute(a.shape[:1], lambda row: te.sum(a[row, j] * x[j], j))
    return te.compute(a.shape[1:], lambda column: te.sum(a[i, column] * inner[i], i))


def covariance(x: Any) -> Any:
    (count, width), i, k = x.shape, over(x.shape[0]), over(x.shape[0])
    total = te.compute((width,), lambda j: te.sum(x[i, j], i))
    centred = te.compute(x.shape, lambda row, j: x[row, j] - total[j] / count)
    sums = te.compute((width, width), lambda a, b: te.sum(centred[k, a] * centred[k, b], k))
    return te.compute(sums.shape, lambda a, b: sums[a, b] / (count - 1))


def shortest_paths(a: Any, b: Any) -> Any:
    k = over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], k))


def _heat(at: Callable[[int, int, int], Any]) -> Any:
    around = at(0, 1, 1) + at(2, 1, 1) + at(1, 0, 1) + at(1, 2, 1) + at(1, 1, 0) + at(1, 1, 2)
    return 0.125 * around + 0.25 * at(1, 1, 1)


def heat(x: Any) -> Any:
    shape = [each - 2 for each in x.shape]
    return te.compute(shape, lambda i, j, k: _heat(lambda a, b, c: x[i + a, j + b, k + c]))


def torch_heat(_: Any, x: Any) -> Any:
    n = x.shape[0] - 2
    return _heat(lambda a, b, c: x[a : a + n, b : b + n, c : c + n])


def filtered(x: Any, w: Any) -> Any:
    a, b = map(over, w.shape)
    shape = [size - taps + 1 for size, taps in zip(x.shape, w.shape, strict=True)]
    return te.compute(shape, lambda y, v: te.sum(x[y + a, v + b] * w[a, b], [a, b]))


def unsharp(x: Any, w: Any) -> Any:
    (height, width), a, b = x.shape, over(7), over(7)
    down = te.compute((height - 6, width), lambda y, v: te.sum(x[y + a, v] * w[a], a))
    smooth = te.compute((height - 6, width - 6), lambda y, v: te.sum(down[y, v + b] * w[b], b))
    return te.compute(smooth.shape, lambda y, v: 2 * x[y + 3, v + 3] - smooth[y, v])


def torch_unsharp(torch: Any, x: Any, w: Any) -> Any:
    convolve = torch.nn.functional.conv2d
    smooth = convolve(convolve(x[None, None], w.view(1, 1, 7, 1)), w.view(1, 1, 1, 7))
    return 2 * x[3:-3, 3:-3] - smooth[0, 0]


def layer_norm(x: Any) -> Any:
    (rows, width), j, k = x.shape, over(x.shape[1]), over(x.shape[1])
    total = te.compute((rows,), lambda i: te.sum(x[i, j], j))
    squares = te.compute((rows,), lambda i: te.sum((x[i, k] - total[i] / width) ** 2, k))
    scale = te.compute((rows,), lambda i: 1 / te.sqrt(squares[i] / width + 1e-5))
    return te.compute(x.shape, lambda i, v: (x[i, v] - total[i] / width) * scale[i])


@dataclass(frozen=True)
class Program:
    """`in_torch` takes the `torch` module and then the inputs."""

    shapes: Sequence[tuple[int, ...]]
    declare: Callable[..., Any]
    in_torch: Callable[..., Any]
    in_numpy: Callable[..., Any] | None = None


SAMPLE = {
    "matrix product, 512 cubed": Program(
        [(512, 512)] * 2, product, lambda _, a, b: a @ b, np.matmul
    ),
    "attention scores": Program(
        [(12, 200, 64)] * 2, scores, lambda _, q, k: q @ k.mT, lambda q, k: q @ k.mT
    ),
    "NHWC convolution and ReLU": Program(
        [(1, 58, 58, 64), (3, 3, 64, 96)], convolution, torch_convolution
    ),
    "squared distances": Program([(1000, 96), (250, 96)], distances, torch_distances),
    "separable blur": Program([(1082, 1922)], blur, torch_blur),
    "Harris corners": Program([(1084, 1924)], harris, torch_harris),
    "softmax in four stages": Program([(2048, 1000)], softmax, lambda _, x: x.softmax(-1)),
    "attention in three steps": Program([(8, 512, 64)] * 3, attention, torch_attention),
}
OTHERS = {
    "two products, odd sizes": Program(
        [(333, 450), (450, 275), (275, 390)],
        lambda a, b, c: product(product(a, b), c),
        lambda _, a, b, c: a @ b @ c,
        lambda a, b, c: a @ b @ c,
    ),
    "A.T @ (A @ x)": Program(
        [(1900, 2100), (2100,)], normal_equations, lambda _, a, x: a @ x @ a, lambda a, x: a @ x @ a
    ),
    "covariance": Program(
        [(1400, 300)], covariance, lambda _, x: x.T.cov(), lambda x: np.cov(x.T, dtype=x.dtype)
    ),
    "min-plus product": Program(
        [(200, 200)] * 2, shortest_paths, lambda _, a, b: (a[:, :, None] + b).amin(1)
    ),
    "3-D heat step": Program([(122, 122, 122)], heat, torch_heat),
    "7x7 filter": Program(
        [(1086, 1926), (7, 7)],
        filtered,
        lambda torch, x, w: torch.nn.functional.conv2d(x[None, None], w[None, None])[0, 0],
    ),
    "unsharp mask": Program([(1086, 1926), (7,)], unsharp, torch_unsharp),
    "layer norm in four stages": Program(
        [(1024, 768)], layer_norm, lambda torch, x: torch.nn.functional.layer_norm(x, [768])
    ),
    "transposition": Program(
        [(2000, 1500)],
        lambda x: te.compute(x.shape[::-1], lambda i, j: x[j, i]),
        lambda _, x: x.T.contiguous(),
    ),
}


@dataclass(frozen=True)
class Declaration:
    """One of the programs above. Every operand is an argument, so packing is inside the time."""

    name: str

    @property
    def sides(self) -> list[str]:
        always = ["tedsl", "pytorch", "torch_compile", "halide_adams", "halide_mullapudi"]
        return always + ["numpy"] * bool(self.program.in_numpy)

    def __str__(self) -> str:
        return self.name

    @property
    def program(self) -> Program:
        return (SAMPLE | OTHERS)[self.name]

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, "float32") for shape in self.program.shapes]

    def declared(self) -> tuple[dict[Any, np.ndarray], Any]:
        inputs = {te.placeholder(each.shape): each for each in self.arrays()}
        return inputs, self.program.declare(*inputs)

    def check(self, side: str, result: np.ndarray) -> None:
        import torch

        torch.set_num_threads(torch.get_num_threads() if "torch" in side else 1)
        wide = (torch.from_numpy(each).double() for each in self.arrays())
        expected = self.program.in_torch(torch, *wide).numpy()
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    def tedsl(self, threads: int) -> Run:
        return with_tedsl(threads, *self.declared())

    def numpy(self, _: int) -> Run:
        assert self.program.in_numpy is not None
        return functools.partial(self.program.in_numpy, *self.arrays())

    def torch_compile(self, threads: int) -> Run:
        import torch

        torch.compiler.reset()
        return torch.compile(self.pytorch(threads))

    def pytorch(self, threads: int) -> Run:
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        tensors = list(map(torch.from_numpy, self.arrays()))
        return lambda: self.program.in_torch(torch, *tensors)

    def halide_adams(self, threads: int) -> Run:
        from benchmarks.to_halide import autoscheduled

        return autoscheduled("Adams2019", threads, *self.declared())

    def halide_mullapudi(self, threads: int) -> Run:
        from benchmarks.to_halide import autoscheduled

        return autoscheduled("Mullapudi2016", threads, *self.declared())
