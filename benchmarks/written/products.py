"""Products that are thin, tiny, sparse or of free sizes."""

import numba
import numpy as np
import scipy.fft
import scipy.sparse
import torch
from torch.nn import functional

from benchmarks.written.cases import RANDOM, Case, case, njit, normal, over, shared
from tedsl import te


def product(a, b):
    k = over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")


def plain_product(a, b, shapes=None, declare=product):
    ta, tb, c = shared(a), shared(b), a @ b
    tc = shared(c.copy())
    peers = {
        "numpy": lambda: np.matmul(a, b, out=c),
        "pytorch": lambda: torch.matmul(ta, tb, out=tc),
    }
    return Case(declare, [a, b], a @ b, peers, shapes)


@case()
def matmul_f64():
    return plain_product(normal(512, 512, dtype="float64"), normal(512, 512, dtype="float64"))


@case((50000, 16, 16), (16, 50000, 16), (8, 2048, 2048))
def skinny(m, k, n):
    return plain_product(normal(m, k), normal(k, n))


@case(3, 17, 300)
def symbolic(size):
    m, k, n = te.var("m"), te.var("k"), te.var("n")
    return plain_product(normal(size, size), normal(size, size), [(m, k), (k, n)])


@case((65, 65, 65), (1, 1024, 1024), (1024, 1024, 1))
def symbolic_shaped(m, k, n):
    sizes = te.var("m"), te.var("k"), te.var("n")
    return plain_product(normal(m, k), normal(k, n), [sizes[:2], sizes[1:]])


@case(3, 4, 8, 16)
def tiny(n):
    a, b = normal(2048, n, n), normal(2048, n, n)

    def declare(a, b):
        k = over(n)
        return te.compute(a.shape, lambda e, i, j: te.sum(a[e, i, k] * b[e, k, j], k), "C")

    @njit
    def loops(a, b, c):
        for e in numba.prange(len(a)):
            for i in range(n):
                for j in range(n):
                    total = np.float32(0)
                    for k in range(n):
                        total += a[e, i, k] * b[e, k, j]
                    c[e, i, j] = total
        return c

    found, c = plain_product(a, b, declare=declare), np.empty_like(a)
    found.peers["numba"] = lambda: loops(a, b, c)
    return found


@case(8, 64)
def spmv(per_row):
    n = 400_000 // per_row
    starts = np.concatenate([[0], RANDOM.poisson(per_row, n).cumsum()]).astype("int32")
    columns, values, x = RANDOM.integers(0, n, starts[-1], "int32"), normal(starts[-1]), normal(n)
    matrix = scipy.sparse.csr_array((values, columns, starts), (n, n))

    def declare(values, columns, starts, x):
        def row(i):
            k = te.reduce_axis((starts[i], starts[i + 1]), "k")
            return te.sum(values[k] * x[columns[k]], k)

        return te.compute((n,), row, "y")

    args = values, columns, starts, x
    sparse, tx = (
        torch.sparse_csr_tensor(shared(starts), shared(columns), shared(values), (n, n)),
        shared(x),
    )
    return Case(
        declare,
        list(args),
        matrix @ x,
        {"scipy": lambda: matrix @ x, "pytorch": lambda: sparse @ tx},
    )


@case()
def embedding_bag():
    table, starts = normal(20000, 64), np.concatenate([[0], RANDOM.poisson(30, 1024).cumsum()])
    rows = RANDOM.integers(0, 20000, starts[-1])

    def declare(table, rows, starts):
        def bag(b, d):
            k = te.reduce_axis((starts[b], starts[b + 1]), "k")
            return te.sum(table[rows[k], d], k)

        return te.compute((1024, 64), bag, "bags")

    args = shared(rows), shared(table), shared(starts)
    peer = lambda: functional.embedding_bag(*args, mode="sum", include_last_offset=True)
    return Case(declare, [table, rows, starts], peer().numpy(), {"pytorch": peer})
