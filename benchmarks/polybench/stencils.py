"""Stencils in time. Borders keep their first values."""

from functools import partial

import numpy as np

from benchmarks.polybench.notation import (
    inner,
    kernel,
    last,
    random,
    reals,
    recur,
    routine,
    state,
    when,
)
from tedsl import te


def sweeps(update):
    def run(A, T, n):
        u, v = A.copy(), A.copy()
        for _ in range(T):
            at = lambda *d: u[tuple(slice(1 + e, n - 1 + e) for e in d)]
            v[(slice(1, -1),) * A.ndim] = update(at)
            u, v = v, u
        return u

    return run


def in_time(update, A, T, n):
    def cell(u, t, *i):
        at = lambda *d: u[t - 1, *[a + e for a, e in zip(i, d, strict=True)]]
        return when(te.all(t > 0, inner(n, *i)), update(at), A[i])

    return last(recur((T + 1, *A.shape), cell, "u"), "B")


def stencil(name, rank, sizes, update):
    kernel(
        name,
        sizes,
        lambda T, n: ({"A": random(*[n] * rank)}, {"B": reals(*[n] * rank)}),
        sweeps(update),
    )(partial(in_time, update))


stencil("jacobi-1d", 1, {"T": 20000, "n": 10000}, lambda u: 0.33333 * (u(-1) + u(0) + u(1)))
stencil(
    "jacobi-2d",
    2,
    {"T": 100, "n": 1300},
    lambda u: 0.2 * (u(0, 0) + u(0, -1) + u(0, 1) + u(1, 0) + u(-1, 0)),
)
stencil(
    "heat-3d",
    3,
    {"T": 60, "n": 120},
    lambda u: (
        0.125 * (u(1, 0, 0) - 2 * (c := u(0, 0, 0)) + u(-1, 0, 0))
        + 0.125 * (u(0, 1, 0) - 2 * c + u(0, -1, 0))
        + 0.125 * (u(0, 0, 1) - 2 * c + u(0, 0, -1))
        + c
    ),
)


@kernel("seidel-2d", {"T": 20, "n": 1000}, lambda T, n: ({"A": random(n, n)}, {"B": reals(n, n)}))
def _seidel_2d(A, T, n):
    def cell(u, t, i, j):
        near = [
            u[t if (a, b) < (0, 0) else t - 1, i + a, j + b] for a in (-1, 0, 1) for b in (-1, 0, 1)
        ]
        return when(te.all(t > 0, inner(n, i, j)), sum(near[1:], near[0]) / 9, A[i, j])

    return last(recur((T + 1, n, n), cell, "u"), "B")


def fdtd(X, Y, H, f, T, **_):
    X, Y, H = X.copy(), Y.copy(), H.copy()
    for t in range(T):
        Y[0] = f[t]
        Y[1:] -= 0.5 * (H[1:] - H[:-1])
        X[:, 1:] -= 0.5 * (H[:, 1:] - H[:, :-1])
        H[:-1, :-1] -= 0.7 * (X[:-1, 1:] - X[:-1, :-1] + Y[1:, :-1] - Y[:-1, :-1])
    return X, Y, H


@kernel(
    "fdtd-2d",
    {"T": 50, "n": 1000, "m": 1200},
    lambda T, n, m: (
        {"X": random(n, m), "Y": random(n, m), "H": random(n, m), "f": random(T)},
        {"x": reals(n, m), "y": reals(n, m), "h": reals(n, m)},
    ),
    fdtd,
)
def _fdtd_2d(X, Y, H, f, T, n, m):
    x, y, h = (state(T + 1, n, m) for _ in "xyh")
    first = [te.compute((1, n, m), lambda t, i, j: S[i, j], S.name + "0") for S in (X, Y, H)]
    y1 = te.compute(
        y.shape,
        lambda t, i, j: when(
            i > 0, y[t - 1, i, j] - 0.5 * (h[t - 1, i, j] - h[t - 1, i - 1, j]), f[t - 1]
        ),
        "y1",
    )
    x1 = te.compute(
        x.shape,
        lambda t, i, j: when(
            j > 0, x[t - 1, i, j] - 0.5 * (h[t - 1, i, j] - h[t - 1, i, j - 1]), x[t - 1, i, j]
        ),
        "x1",
    )
    curl = lambda t, i, j: x1[t, i, j + 1] - x1[t, i, j] + y1[t, i + 1, j] - y1[t, i, j]
    h1 = te.compute(
        h.shape,
        lambda t, i, j: when(
            te.all(i < n - 1, j < m - 1), h[t - 1, i, j] - 0.7 * curl(t, i, j), h[t - 1, i, j]
        ),
        "h1",
    )
    return [*map(last, te.scan(first, [x1, y1, h1], [x, y, h]), "xyh")]


def adi(A, T, n):
    """Solves down the columns, and transposes."""
    u = A.copy()
    for _ in range(2 * T):
        rhs = 0.25 * (u[1:-1, :-2] + u[1:-1, 2:]) + 0.5 * u[1:-1, 1:-1]
        rhs[[0, -1]] += 0.25
        u = np.ones_like(A)
        u[1:-1, 1:-1] = routine("pttrs")(
            *routine("pttrf")(np.full(n - 2, 1.5), np.full(n - 3, -0.25))[:2], rhs
        )[0].T
    return u


@kernel("adi", {"T": 10, "n": 1000}, lambda T, n: ({"A": random(n, n)}, {"u": reals(n, n)}), adi)
def _adi(A, T, n):
    """Peaceman-Rachford steps with a border of ones. The constant matrix is eliminated once."""
    p = recur((n,), lambda p, j: when(j > 0, 0.25 / (1.5 - 0.25 * p[j - 1]), 0), "p")
    u = state(T + 1, n, n)
    sweep = lambda f, name: recur(
        u.shape, lambda r, t, i, j: when(inner(n, i, j), f(r, t, i, j), 1), name
    )
    forward = lambda a, b, c, q, k: (0.25 * (a + c) + 0.5 * b + 0.25 * q) / (1.5 - 0.25 * p[k - 1])
    q = sweep(
        lambda q, t, i, j: forward(
            u[t - 1, i, j - 1], u[t - 1, i, j], u[t - 1, i, j + 1], q[t, i - 1, j], i
        ),
        "q",
    )
    v = sweep(lambda v, t, i, j: p[i] * v[t, i + 1, j] + q[t, i, j], "v")
    r = sweep(
        lambda r, t, i, j: forward(v[t, i - 1, j], v[t, i, j], v[t, i + 1, j], r[t, i, j - 1], j),
        "r",
    )
    w = sweep(lambda w, t, i, j: p[j] * w[t, i, j + 1] + r[t, i, j], "w")
    return last(
        te.scan(
            te.compute((1, n, n), lambda t, i, j: A[i, j], "u0"),
            te.compute(u.shape, lambda *i: w[i], "u1"),
            u,
        ),
        "u",
    )
