"""Kernels of language models."""

import math

import numpy as np
import torch
from torch.nn import functional

from benchmarks.written.cases import (
    Case,
    case,
    compiled,
    f32,
    normal,
    over,
    shared,
)
from tedsl import te

N, K = 2048, 2048


def gemv(w, x):
    k = over(w.shape[1])
    return te.compute(w.shape[:1], lambda i: te.sum(w[i, k] * x[k], k), "y")


@case()
def gemv_f32():
    w, x = normal(N, K), normal(K)
    tw, tx = shared(w), shared(x)
    return Case(gemv, [w, x], w @ x, {"numpy": lambda: w @ x, "pytorch": lambda: tw @ tx})


@case("half", "interleaved")
def rmsnorm_rope(style):
    S, H, D = 64, 32, 128
    x, g, cos, sin = normal(S, H, D), normal(D), normal(S, D // 2), normal(S, D // 2)

    def declare(x, g, cos, sin):
        k = over(D)
        squares = te.compute((S, H), lambda s, h: te.sum(x[s, h, k] * x[s, h, k], k), "squares")
        y = te.compute(
            x.shape, lambda s, h, d: x[s, h, d] * te.rsqrt(squares[s, h] / D + 1e-6) * g[d], "y"
        )
        if style == "half":
            turn = lambda s, h, d: (
                y[s, h, d] * cos[s, d % 64]
                + te.if_then_else(d < 64, -y[s, h, d + 64], y[s, h, d - 64]) * sin[s, d % 64]
            )
        else:
            turn = lambda s, h, d: (
                y[s, h, d] * cos[s, d // 2]
                + te.if_then_else(d % 2 == 0, -y[s, h, d + 1], y[s, h, d - 1]) * sin[s, d // 2]
            )
        return te.compute(x.shape, turn, "rope")

    def eager(x, g, cos, sin):
        y, c, s = functional.rms_norm(x, [D], g, 1e-6), cos[:, None], sin[:, None]
        if style == "half":
            a, b = y.chunk(2, -1)
            return torch.cat([a * c - b * s, b * c + a * s], -1)
        return torch.view_as_real(
            torch.view_as_complex(y.view(S, H, -1, 2)) * torch.complex(c, s)
        ).flatten(2)

    args = [shared(a) for a in (x, g, cos, sin)]
    peers = {"pytorch": lambda: eager(*args)}
    if style == "half":
        peers["torch_compile"] = compiled(eager, *args)
    return Case(declare, [x, g, cos, sin], eager(*args).numpy(), peers)


def attention(q, keys, values, length=None, causal=False):
    """q is (heads, queries, depth); keys and values are (groups, capacity, depth)."""
    (H, S, D), G, L = q.shape, keys.shape[0], keys.shape[1] if length is None else length
    d, a, b, c = over(D, "d"), over(L, "a"), over(L, "b"), over(L, "c")
    raw = te.compute(
        (H, S, L), lambda h, i, j: te.sum(q[h, i, d] * f32(keys[h // (H // G), j, d]), d), "raw"
    )
    scaled = lambda h, i, j: raw[h, i, j] * (1 / math.sqrt(int(D)))
    masked = lambda h, i, j: te.if_then_else(j <= i + L - S, scaled(h, i, j), -np.inf)
    scores = te.compute(raw.shape, masked if causal else scaled, "scores")
    peak = te.compute((H, S), lambda h, i: te.max(scores[h, i, a], a), "peak")
    p = te.compute(raw.shape, lambda h, i, j: te.exp(scores[h, i, j] - peak[h, i]), "p")
    total = te.compute((H, S), lambda h, i: te.sum(p[h, i, b], b), "total")
    mix = te.compute(
        q.shape, lambda h, i, v: te.sum(p[h, i, c] * f32(values[h // (H // G), c, v]), c), "mix"
    )
    return te.compute(q.shape, lambda h, i, v: mix[h, i, v] / total[h, i], "out")


@case(("decode", 1000), ("prefill", 512))
def gqa(mode, L):
    S, causal = (1, False) if mode == "decode" else (L, True)
    H, G = (32, 8) if mode == "decode" else (8, 2)
    q, k, v, n = normal(H, S, 128), normal(G, L, 128), normal(G, L, 128), te.var("L")
    tq, tk, tv = (shared(a)[None] for a in (q, k, v))
    peers = {
        "pytorch": lambda: functional.scaled_dot_product_attention(
            tq, tk, tv, is_causal=causal, enable_gqa=True
        )
    }
    if not causal:
        peers["pytorch_folded"] = lambda: functional.scaled_dot_product_attention(
            tq.view(1, G, -1, 128), tk, tv
        )
    shapes = [(H, n if causal else 1, 128), (G, n, 128), (G, n, 128)]
    return Case(
        lambda *a: attention(*a, causal=causal),
        [q, k, v],
        peers["pytorch"]()[0].numpy(),
        peers,
        shapes,
    )


@case()
def gqa_folded():
    """Decode again, with the group's heads declared as the query axis."""
    q, k, v, n = normal(8, 4, 128), normal(8, 1000, 128), normal(8, 1000, 128), te.var("L")
    tq, tk, tv = (shared(a)[None] for a in (q, k, v))
    peer = lambda: functional.scaled_dot_product_attention(tq, tk, tv)
    return Case(
        attention,
        [q, k, v],
        peer()[0].numpy(),
        {"pytorch": peer},
        [q.shape, (8, n, 128), (8, n, 128)],
    )


def argmax_reducer():
    def better(x, y):
        wins = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
        return te.if_then_else(wins, x[0], y[0]), te.if_then_else(wins, x[1], y[1])

    return te.comm_reducer(better, lambda p, v: (te.max_value(p), te.const(-np.inf, v)))


@case((1, 128256), (512, 1000))
def argmax(rows, columns):
    x = normal(rows, columns)

    def declare(x):
        k, best = over(columns), argmax_reducer()
        return te.compute((rows,), lambda i: best((k, x[i, k]), k), "best")

    return Case(declare, [x], [x.argmax(1), x.max(1)], {"numpy": lambda: x.argmax(1)}, tol=0)


@case()
def top8():
    """A recurrence that takes the largest value below the last. The data have no ties."""
    x = normal(16, 32000)

    def declare(x):
        def step(top, i, t):
            k = over(32000)
            return te.max(x[i, k], k, where=x[i, k] < te.if_then_else(t > 0, top[i, t - 1], np.inf))

        return te.recurrence((16, 8), step, name="top")

    top = lambda: shared(x).topk(8).values
    return Case(declare, [x], top().numpy(), {"pytorch": top}, tol=0)
