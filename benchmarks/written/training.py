"""Gradients and optimisers."""

import numpy as np
import torch

from benchmarks.written.cases import Case, case, normal, over, shared
from tedsl import ops, te


@case("weight", "input", "strided")
def conv_grad(which):
    B, C, S, stride = 4, 64, 28, 2 if which == "strided" else 1
    x, w, g = normal(B, C, S, S), normal(C, C, 3, 3), normal(B, C, S // stride, S // stride)

    def of_weight(x, g):
        padded, n, y, v = (
            ops.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]),
            over(B, "n"),
            over(S, "y"),
            over(S, "v"),
        )
        return te.compute(
            w.shape,
            lambda o, c, r, s: te.sum(g[n, o, y, v] * padded[n, c, y + r, v + s], [n, y, v]),
            "dw",
        )

    def of_input(w, g):
        o, r, s = over(C, "o"), over(3, "r"), over(3, "s")
        hit = lambda i: te.all(i >= 1, i <= S, (i - 1) % stride == 0)
        spread = te.compute(
            (B, C, S + 2, S + 2),
            lambda n, c, y, v: te.if_then_else(
                te.all(hit(y), hit(v)), g[n, c, (y - 1) // stride, (v - 1) // stride], 0.0
            ),
            "spread",
        )
        return te.compute(
            x.shape,
            lambda n, c, y, v: te.sum(
                spread[n, o, y + 2 - r, v + 2 - s] * w[o, c, r, s], [o, r, s]
            ),
            "dx",
        )

    args, weight = (shared(g), shared(x), shared(w)), which == "weight"
    peer = lambda: torch.ops.aten.convolution_backward(
        *args, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1, [not weight, weight, False]
    )[weight]
    return Case(
        of_weight if weight else of_input,
        [x if weight else w, g],
        peer().numpy(),
        {"pytorch": peer},
    )


@case()
def layer_norm_grad():
    R, C = 512, 768
    x, g, gamma = normal(R, C), normal(R, C), normal(C)
    _, mean, rstd = torch.native_layer_norm(shared(x), [C], shared(gamma), shared(gamma), 1e-5)

    def declare(x, g, gamma, mean, rstd):
        k, r = over(C), over(R, "r")
        unit = te.compute(x.shape, lambda i, j: (x[i, j] - mean[i, 0]) * rstd[i, 0], "unit")
        a = te.compute((R,), lambda i: te.sum(g[i, k] * gamma[k], k), "a")
        b = te.compute((R,), lambda i: te.sum(g[i, k] * gamma[k] * unit[i, k], k), "b")
        dx = te.compute(
            x.shape,
            lambda i, j: (g[i, j] * gamma[j] - (a[i] + b[i] * unit[i, j]) * (1 / C)) * rstd[i, 0],
            "dx",
        )
        return (
            dx,
            te.compute((C,), lambda j: te.sum(g[r, j] * unit[r, j], r), "dgamma"),
            te.compute((C,), lambda j: te.sum(g[r, j], r), "dbeta"),
        )

    args = shared(g), shared(x), [C], mean, rstd, shared(gamma), shared(gamma), [True] * 3
    peer = lambda: torch.ops.aten.native_layer_norm_backward(*args)
    return Case(
        declare,
        [x, g, gamma, mean.numpy(), rstd.numpy()],
        [a.numpy() for a in peer()],
        {"pytorch": lambda: peer()[0]},
    )


@case("stages", "tuple")
def adam(form):
    n = 1_000_000
    p, m, v, g = normal(n), normal(n), normal(n) ** 2, normal(n)

    def stages(p, m, v, g):
        m1, v1 = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return (
            te.compute(p.shape, lambda i: p[i] - 1e-3 * m1[i] / (te.sqrt(v1[i]) + 1e-8), "p1"),
            m1,
            v1,
        )

    def as_tuple(p, m, v, g):
        def step(i):
            m1, v1 = 0.9 * m[i] + 0.1 * g[i], 0.999 * v[i] + 0.001 * g[i] * g[i]
            return p[i] - 1e-3 * m1 / (te.sqrt(v1) + 1e-8), m1, v1

        return te.compute(p.shape, step, "step")

    m1, v1 = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    state, count = [[shared(a.copy())] for a in (p, g, m, v)], [torch.tensor(1e6)]
    peer = lambda: torch._fused_adam_(
        *state,
        [],
        count,
        lr=1e-3,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
    reference = [p - 1e-3 * m1 / (np.sqrt(v1) + 1e-8), m1, v1]
    return Case(
        stages if form == "stages" else as_tuple,
        [p, m, v, g],
        reference,
        {"pytorch": lambda: (peer(), state[0][0])[1]},
        [(te.var("n"),)] * 4,
        {0: 0, 1: 1, 2: 2},
    )
