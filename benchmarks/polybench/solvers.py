"""Factorisations, solvers, dynamic programmes and a recursive filter."""

import numpy as np
from scipy import linalg
from scipy.signal import lfilter

from benchmarks.polybench.notation import (
    FILTER,
    PRECISION,
    dominant,
    integers,
    kernel,
    last,
    over,
    random,
    reals,
    recur,
    routine,
    state,
    when,
    zero,
)
from tedsl import te


@kernel(
    "trisolv",
    {"n": 4000},
    lambda n: ({"L": dominant(n), "b": random(n)}, {"x": reals(n)}),
    lambda L, b, n: routine("trsv")(L.T, b, trans=1),
)
def _trisolv(L, b, n):
    return recur((n,), lambda x, i: (b[i] - over(0, i, lambda k: L[i, k] * x[k])) / L[i, i], "x")


@kernel(
    "cholesky",
    {"n": 1000},
    lambda n: ({"A": (A := dominant(n)) + A.T}, {"L": reals(n, n)}),
    lambda A, n: routine("potrf")(A.T)[0].T,
)
def _cholesky(A, n):
    def cell(L, i, j):
        rest = A[i, j] - over(0, j, lambda k: L[i, k] * L[j, k])
        return when(j < i, rest / L[j, j], when(j.equal(i), te.sqrt(rest), 0))

    return recur((n, n), cell, "L")


@kernel(
    "lu",
    {"n": 700},
    lambda n: ({"A": dominant(n)}, {"U": reals(n, n)}),
    lambda A, n: routine("getrf")(A)[0],
)
def factor(A, n):
    def cell(U, i, j):
        rest = A[i, j] - over(0, te.min(i, j), lambda k: U[i, k] * U[k, j])
        return when(j < i, rest / U[j, j], rest)

    return recur((n, n), cell, "U")


@kernel(
    "ludcmp",
    {"n": 700},
    lambda n: ({"A": dominant(n), "b": random(n)}, {"x": reals(n)}),
    lambda A, b, n: routine("gesv")(A, b)[2],
)
def _ludcmp(A, b, n):
    U = factor(A, n)
    y = recur((n,), lambda y, i: b[i] - over(0, i, lambda k: U[i, k] * y[k]), "y")
    return recur(
        (n,), lambda x, i: (y[i] - over(i + 1, n, lambda k: U[i, k] * x[k])) / U[i, i], "x"
    )


@kernel(
    "durbin",
    {"n": 10000},
    lambda n: ({"r": random(n) / np.arange(4, 4 * n + 1, 4, PRECISION.get())}, {"y": reals(n)}),
    lambda r, n: linalg.solve_toeplitz(np.r_[1, r[:-1]], -r, check_finite=False),
)
def _durbin(r, n):
    y, b = state(n, n), state(n)
    first = [
        te.compute((1, n), lambda t, i: when(i < 1, -r[0], 0), "y0"),
        te.compute((1,), lambda t: zero() + 1, "b0"),
    ]
    b1 = te.compute((n,), lambda t: (1 - y[t - 1, t - 1] * y[t - 1, t - 1]) * b[t - 1], "b1")
    s = te.compute((n,), lambda t: over(0, t, lambda k: r[t - k - 1] * y[t - 1, k]), "s")
    a = te.compute((n,), lambda t: -(r[t] + s[t]) / b1[t], "a")
    y1 = te.compute(
        (n, n),
        lambda t, i: when(
            i < t, y[t - 1, i] + a[t] * y[t - 1, t - i - 1], when(i.equal(t), a[t], 0)
        ),
        "y1",
    )
    return last(te.scan(first, [y1, b1], [y, b])[0], "y")


def householder(A, n, m):
    Q, T = linalg.qr(A, mode="economic", check_finite=False)
    return Q * (sign := np.sign(np.diag(T))), T * sign[:, None]


@kernel(
    "gramschmidt",
    {"n": 600, "m": 500},
    lambda n, m: ({"A": random(n, m) - 0.5}, {"Q": reals(n, m), "T": reals(m, m)}),
    householder,
)
def _gramschmidt(A, n, m):
    """Step t takes column t - 1 out of the later ones. LAPACK uses reflections instead."""
    W, T = state(m + 1, n, m), state(m + 1, m)
    first = [
        te.compute((1, n, m), lambda t, i, j: A[i, j], "W0"),
        te.compute((1, m), lambda t, j: zero(), "T0"),
    ]
    s = te.compute(
        (m + 1,), lambda t: over(0, n, lambda k: W[t - 1, k, t - 1] * W[t - 1, k, t - 1]), "s"
    )
    q = te.compute((m + 1, n), lambda t, i: W[t - 1, i, t - 1] / te.sqrt(s[t]), "q")
    dot = te.compute((m + 1, m), lambda t, j: over(0, n, lambda k: q[t, k] * W[t - 1, k, j]), "dot")
    T1 = te.compute(T.shape, lambda t, j: when(j >= t - 1, dot[t, j], 0), "T1")
    W1 = te.compute(
        W.shape,
        lambda t, i, j: when(j >= t, W[t - 1, i, j] - q[t, i] * T1[t, j], W[t - 1, i, j]),
        "W1",
    )
    W, T = te.scan(first, [W1, T1], [W, T])
    return (
        te.compute((n, m), lambda i, j: W[m, i, j] / T[j + 1, j], "Q"),
        te.compute((m, m), lambda k, j: T[k + 1, j], "T"),
    )


def shortest(P, n):
    D, through = (P.copy(), np.empty_like(P))
    for k in range(n):
        np.minimum(D, np.add(D[:, k, None], D[k], out=through), out=D)
    return D


@kernel(
    "floyd-warshall",
    {"n": 600},
    lambda n: ({"P": (1 + 999 * random(n, n)).astype("int32")}, {"D": integers(n, n)}),
    shortest,
)
def _floyd_warshall(P, n):
    cell = lambda d, k, i, j: when(
        k > 0, te.min(d[k - 1, i, j], d[k - 1, i, k - 1] + d[k - 1, k - 1, j]), P[i, j]
    )
    return last(recur((n + 1, n, n), cell, "d", "int32"), "D")


@kernel(
    "nussinov",
    {"n": 1000},
    lambda n: ({"b": (4 * random(n)).astype("int32")}, {"T": integers(n, n)}),
)
def _nussinov(b, n):
    def cell(T, i, j):
        paired = T[i + 1, j - 1] + when(te.all(i < j - 1, (b[i] + b[j]).equal(3)), 1, 0)
        split = over(i + 1, j, lambda k: T[i, k] + T[k + 1, j], te.max)
        return when(j > i, te.max(te.max(T[i, j - 1], T[i + 1, j]), te.max(paired, split)), 0)

    return recur((n, n), cell, "T", "int32")


A1, A2, A3, A4, B1, B2 = FILTER.values()


def deriche(X, **_):
    for axis in (1, 0):
        back = lfilter([0, A3, A4], [1, -B1, -B2], np.flip(X, axis), axis)
        X = lfilter([A1, A2], [1, -B1, -B2], X, axis) + np.flip(back, axis)
    return X


@kernel(
    "deriche",
    {"n": 1920, "m": 1080},
    lambda n, m: ({"X": random(n, m)}, {"Y": reals(n, m)}),
    deriche,
)
def _deriche(X, n, m):
    for a, b in ((0, 1), (1, 0)):
        at = lambda T, i, j, d: when(
            te.all(i + a * d >= 0, i + a * d < n, j + b * d >= 0, j + b * d < m),
            T[i + a * d, j + b * d],
            0,
        )
        ahead = lambda y, i, j: (
            A1 * X[i, j] + A2 * at(X, i, j, -1) + B1 * at(y, i, j, -1) + B2 * at(y, i, j, -2)
        )
        back = lambda y, i, j: (
            A3 * at(X, i, j, 1) + A4 * at(X, i, j, 2) + B1 * at(y, i, j, 1) + B2 * at(y, i, j, 2)
        )
        X = recur((n, m), ahead, f"ahead{a}") + recur((n, m), back, f"back{a}")
    return X
