"""Products of matrices, and of matrices and vectors."""

import numpy as np

from benchmarks.polybench.notation import (
    ALPHA,
    BETA,
    kernel,
    over,
    product,
    random,
    reals,
    routine,
    when,
    zero,
)
from tedsl import te


@kernel(
    "gemm",
    {"n": 800, "m": 880, "p": 960},
    lambda n, m, p: ({"A": random(n, p), "B": random(p, m), "C": random(n, m)}, {"D": reals(n, m)}),
    lambda A, B, C, **_: routine("gemm")(ALPHA, B.T, A.T, BETA, C.T).T,
)
def _gemm(A, B, C, **_):
    P = product(A, B, "P")
    return te.compute(C.shape, lambda i, j: ALPHA * P[i, j] + BETA * C[i, j], "D")


@kernel(
    "2mm",
    {"n": 400, "m": 450, "p": 550, "q": 600},
    lambda n, m, p, q: (
        {"A": random(n, p), "B": random(p, m), "C": random(m, q), "D": random(n, q)},
        {"E": reals(n, q)},
    ),
    lambda A, B, C, D, **_: routine("gemm")(ALPHA, C.T, (A @ B).T, BETA, D.T).T,
)
def _2mm(A, B, C, D, **_):
    P = product(product(A, B, "T"), C, "P")
    return te.compute(D.shape, lambda i, j: ALPHA * P[i, j] + BETA * D[i, j], "E")


@kernel(
    "3mm",
    {"n": 400, "m": 450, "p": 500, "q": 550, "r": 600},
    lambda n, m, p, q, r: (
        {"A": random(n, p), "B": random(p, m), "C": random(m, r), "D": random(r, q)},
        {"G": reals(n, q)},
    ),
    lambda A, B, C, D, **_: A @ B @ (C @ D),
)
def _3mm(A, B, C, D, **_):
    return product(product(A, B, "S"), product(C, D, "T"), "G")


@kernel(
    "doitgen",
    {"n": 150, "m": 140, "p": 160},
    lambda n, m, p: ({"A": random(n, m, p), "C": random(p, p)}, {"B": reals(n, m, p)}),
    lambda A, C, p, **_: (A.reshape(-1, p) @ C).reshape(A.shape),
)
def _doitgen(A, C, p, **_):
    return te.compute(A.shape, lambda r, q, j: over(0, p, lambda k: A[r, q, k] * C[k, j]), "B")


@kernel(
    "symm",
    {"n": 500, "m": 600},
    lambda n, m: ({"A": random(n, n), "B": random(n, m), "C": random(n, m)}, {"D": reals(n, m)}),
    lambda A, B, C, **_: routine("symm")(ALPHA, A.T, B.T, BETA, C.T, side=1).T,
)
def _symm(A, B, C, n, m):
    P = product(te.compute((n, n), lambda i, k: when(k <= i, A[i, k], A[k, i]), "S"), B, "P")
    return te.compute((n, m), lambda i, j: ALPHA * P[i, j] + BETA * C[i, j], "D")


@kernel(
    "syrk",
    {"n": 720, "m": 600},
    lambda n, m: ({"A": random(n, m), "C": random(n, n)}, {"D": reals(n, n)}),
    lambda A, C, **_: routine("syrk")(ALPHA, A.T, BETA, C.T, trans=1).T,
)
def _syrk(A, C, n, m):
    P = te.compute((n, n), lambda i, j: over(0, m, lambda k: A[i, k] * A[j, k]), "P")
    return te.compute(
        (n, n), lambda i, j: when(j <= i, ALPHA * P[i, j] + BETA * C[i, j], C[i, j]), "D"
    )


@kernel(
    "syr2k",
    {"n": 600, "m": 500},
    lambda n, m: ({"A": random(n, m), "B": random(n, m), "C": random(n, n)}, {"D": reals(n, n)}),
    lambda A, B, C, **_: routine("syr2k")(ALPHA, A.T, B.T, BETA, C.T, trans=1).T,
)
def _syr2k(A, B, C, n, m):
    P = te.compute(
        (n, n), lambda i, j: over(0, m, lambda k: A[j, k] * B[i, k] + B[j, k] * A[i, k]), "P"
    )
    return te.compute(
        (n, n), lambda i, j: when(j <= i, ALPHA * P[i, j] + BETA * C[i, j], C[i, j]), "D"
    )


@kernel(
    "trmm",
    {"n": 600, "m": 720},
    lambda n, m: ({"A": random(n, n), "B": random(n, m)}, {"D": reals(n, m)}),
    lambda A, B, **_: routine("trmm")(ALPHA, A.T, B.T, side=1, trans_a=1, diag=1).T,
)
def _trmm(A, B, n, m):
    P = te.compute((n, m), lambda i, j: over(i + 1, n, lambda k: A[k, i] * B[k, j]), "P")
    return te.compute((n, m), lambda i, j: ALPHA * (B[i, j] + P[i, j]), "D")


def centred(X, n, m):
    total = te.compute((m,), lambda j: over(0, n, lambda k: X[k, j]), "total")
    return te.compute((n, m), lambda i, j: X[i, j] - total[j] / n, "Y")


@kernel(
    "covariance",
    {"n": 700, "m": 600},
    lambda n, m: ({"X": random(n, m)}, {"C": reals(m, m)}),
    lambda X, **_: np.cov(X, rowvar=False),
)
def _covariance(X, n, m):
    Y = centred(X, n, m)
    P = te.compute((m, m), lambda i, j: over(0, n, lambda k: Y[k, i] * Y[k, j]), "P")
    return te.compute((m, m), lambda i, j: P[i, j] / (n - 1), "C")


@kernel(
    "correlation",
    {"n": 700, "m": 600},
    lambda n, m: ({"X": random(n, m)}, {"C": reals(m, m)}),
    lambda X, **_: np.corrcoef(X, rowvar=False),
)
def _correlation(X, n, m):
    Y = centred(X, n, m)
    squares = te.compute((m,), lambda j: over(0, n, lambda k: Y[k, j] * Y[k, j]), "squares")
    sd = te.compute((m,), lambda j: when((s := te.sqrt(squares[j] / n)) <= 0.1, 1.0, s), "sd")
    W = te.compute((n, m), lambda i, j: Y[i, j] / (te.sqrt(zero() + n) * sd[j]), "W")
    P = te.compute((m, m), lambda i, j: over(0, n, lambda k: W[k, i] * W[k, j]), "P")
    return te.compute((m, m), lambda i, j: when(i.equal(j), 1.0, P[i, j]), "C")


mv = lambda A, x, name: te.compute(
    A.shape[:1], lambda i: over(0, A.shape[1], lambda k: A[i, k] * x[k]), name
)
vm = lambda x, A, name: te.compute(
    A.shape[1:], lambda j: over(0, A.shape[0], lambda k: x[k] * A[k, j]), name
)


@kernel(
    "atax",
    {"n": 2700, "m": 3000},
    lambda n, m: ({"A": random(n, m), "x": random(m)}, {"y": reals(m)}),
    lambda A, x, **_: A @ x @ A,
)
def _atax(A, x, **_):
    return vm(mv(A, x, "t"), A, "y")


@kernel(
    "bicg",
    {"n": 3000, "m": 2700},
    lambda n, m: (
        {"A": random(n, m), "p": random(m), "r": random(n)},
        {"q": reals(n), "s": reals(m)},
    ),
    lambda A, p, r, **_: (A @ p, r @ A),
)
def _bicg(A, p, r, **_):
    return mv(A, p, "q"), vm(r, A, "s")


@kernel(
    "mvt",
    {"n": 2800},
    lambda n: (
        {"A": random(n, n), "a": random(n), "b": random(n), "p": random(n), "r": random(n)},
        {"x": reals(n), "y": reals(n)},
    ),
    lambda A, a, b, p, r, n: (a + A @ p, b + r @ A),
)
def _mvt(A, a, b, p, r, n):
    return a + mv(A, p, "Ap"), b + vm(r, A, "rA")


@kernel(
    "gesummv",
    {"n": 2000},
    lambda n: ({"A": random(n, n), "B": random(n, n), "x": random(n)}, {"y": reals(n)}),
    lambda A, B, x, n: ALPHA * (A @ x) + BETA * (B @ x),
)
def _gesummv(A, B, x, n):
    return ALPHA * mv(A, x, "s") + BETA * mv(B, x, "t")


def gemver(A, a, b, c, d, y, z, n):
    B = routine("gemm")(1.0, np.stack([b, d], 1), np.stack([a, c]), 1.0, A.T).T
    return B, (x := (BETA * (y @ B) + z)), ALPHA * (B @ x)


@kernel(
    "gemver",
    {"n": 2000},
    lambda n: (
        dict(A=random(n, n), **{v: random(n) for v in "abcdyz"}),
        {"B": reals(n, n), "x": reals(n), "w": reals(n)},
    ),
    gemver,
)
def _gemver(A, a, b, c, d, y, z, n):
    B = te.compute((n, n), lambda i, j: A[i, j] + a[i] * b[j] + c[i] * d[j], "B")
    x = BETA * vm(y, B, "yB") + z
    return B, x, ALPHA * mv(B, x, "Bx")
