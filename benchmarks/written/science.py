"""Transforms, particles and images."""

import numba
import numpy as np
import scipy.fft
import scipy.sparse
import torch
from torch.nn import functional

from benchmarks.written.cases import (
    RANDOM,
    Case,
    case,
    compiled,
    f32,
    i32,
    njit,
    normal,
    over,
    shared,
)
from tedsl import te


@case()
def fft():
    """Radix-2 Stockham, split real and imaginary parts: there is no complex type."""
    B, n = 64, 1024
    re, im = normal(B, n), normal(B, n)

    def butterflies(re, im, span):
        w = np.exp(-1j * np.pi * np.arange(2 * span) / span)
        wr, wi = te.constant(f32(w.real)), te.constant(f32(w.imag))

        def point(b, o):
            j, t = o // (2 * span) * span + o % span, o % (2 * span)
            r, i = re[b, j + n // 2], im[b, j + n // 2]
            return re[b, j] + (wr[t] * r - wi[t] * i), im[b, j] + (wr[t] * i + wi[t] * r)

        return te.compute((B, n), point, f"pass{span}")

    def declare(re, im):
        for level in range(10):
            re, im = butterflies(re, im, 2**level)
        return re, im

    z = (re + 1j * im).astype("complex64")
    tz, spectrum = shared(z), np.fft.fft(z)
    return Case(
        declare,
        [re, im],
        [spectrum.real, spectrum.imag],
        {
            "scipy": lambda: scipy.fft.fft(z, workers=torch.get_num_threads()).real,
            "pytorch": lambda: torch.fft.fft(tz).real,
        },
    )


@case("xyz", "tuple")
def nbody(form):
    n = 1024
    p, m = normal(n, 3), np.abs(normal(n))

    def weight(p, m, i, j):
        r2 = sum((p[j, c] - p[i, c]) ** 2 for c in range(3)) + 1e-2
        return m[j] * te.rsqrt(r2) ** 3

    def xyz(p, m):
        j = over(n, "j")
        return te.compute(
            (n, 3), lambda i, c: te.sum((p[j, c] - p[i, c]) * weight(p, m, i, j), j), "a"
        )

    def as_tuple(p, m):
        j = over(n, "j")
        sum3 = te.comm_reducer(
            lambda a, b: tuple(u + v for u, v in zip(a, b, strict=True)),
            lambda *t: tuple(te.const(0, e) for e in t),
        )
        return te.compute(
            (n,),
            lambda i: sum3(tuple((p[j, c] - p[i, c]) * weight(p, m, i, j) for c in range(3)), j),
            "a",
        )

    @njit
    def loops(p, m, a):
        x, y, z = p[:, 0].copy(), p[:, 1].copy(), p[:, 2].copy()
        for i in numba.prange(n):
            ax = ay = az = np.float32(0)
            for j in range(n):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                r = np.float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + np.float32(1e-2))
                w = m[j] * r * r * r
                ax, ay, az = ax + dx * w, ay + dy * w, az + dz * w
            a[i, 0], a[i, 1], a[i, 2] = ax, ay, az
        return a

    a = loops(p, m, np.empty_like(p))
    return Case(
        xyz if form == "xyz" else as_tuple,
        [p, m],
        a.copy() if form == "xyz" else list(a.T.copy()),
        {"numba": lambda: loops(p, m, a)[:, slice(None) if form == "xyz" else 0]},
    )


@case()
def bilateral():
    H, W, R = 256, 512, 2
    x = RANDOM.random((H, W), "float32")

    def declare(x):
        a, b = te.reduce_axis((-R, R + 1), "a"), te.reduce_axis((-R, R + 1), "b")
        near = lambda y, v: x[te.min(te.max(y + a, 0), H - 1), te.min(te.max(v + b, 0), W - 1)]
        weight = lambda y, v: te.exp(-f32(a * a + b * b) / 8 - (near(y, v) - x[y, v]) ** 2 * 50)
        top = te.compute(x.shape, lambda y, v: te.sum(weight(y, v) * near(y, v), [a, b]), "top")
        bottom = te.compute(x.shape, lambda y, v: te.sum(weight(y, v), [a, b]), "bottom")
        return top / bottom

    def eager(x):
        padded, top, bottom = functional.pad(x[None], [R] * 4, "replicate")[0], 0, 0
        for a in range(2 * R + 1):
            for b in range(2 * R + 1):
                near = padded[a : a + H, b : b + W]
                w = torch.exp(-((a - R) ** 2 + (b - R) ** 2) / 8 - (near - x) ** 2 * 50)
                top, bottom = top + w * near, bottom + w
        return top / bottom

    tx = shared(x)
    return Case(
        declare,
        [x],
        eager(tx).numpy(),
        {"pytorch": lambda: eager(tx), "torch_compile": compiled(eager, tx)},
    )


def bilinear(read, y, x, height, width):
    y0, x0 = te.floor(y), te.floor(x)
    at = lambda a, b: f32(
        read(te.min(te.max(i32(y0) + a, 0), height - 1), te.min(te.max(i32(x0) + b, 0), width - 1))
    )
    row = lambda a: at(a, 0) + (at(a, 1) - at(a, 0)) * (x - x0)
    return row(0) + (row(1) - row(0)) * (y - y0)


@case()
def resize_u8():
    """HWC uint8, 480x640 to 720x960."""
    x = RANDOM.integers(0, 256, (480, 640, 3), "uint8")

    def declare(x):
        source = lambda i: (f32(i) + 0.5) * (2 / 3) - 0.5
        pixel = lambda y, v, c: bilinear(lambda a, b: x[a, b, c], source(y), source(v), 480, 640)
        return te.compute(
            (720, 960, 3), lambda y, v, c: (pixel(y, v, c) + 0.5).astype("uint8"), "resized"
        )

    tx = shared(x)[None].permute(0, 3, 1, 2)
    peer = lambda: functional.interpolate(tx, (720, 960), mode="bilinear").permute(0, 2, 3, 1)
    return Case(declare, [x], peer()[0].numpy(), {"pytorch": peer}, tol=0.008)


@case()
def warp():
    x = normal(3, 256, 256)
    grid = functional.affine_grid(
        torch.tensor([[[0.9, 0.3, 0], [-0.3, 0.9, 0]]]), (1, 3, 256, 256), align_corners=True
    )

    def declare(x, grid):
        where = lambda y, v, axis: (grid[y, v, axis] + 1) * 127.5
        return te.compute(
            x.shape,
            lambda c, y, v: bilinear(
                lambda a, b: x[c, a, b], where(y, v, 1), where(y, v, 0), 256, 256
            ),
            "warped",
        )

    tx = shared(x)[None]
    peer = lambda: functional.grid_sample(tx, grid, padding_mode="border", align_corners=True)
    return Case(declare, [x, grid[0].numpy()], peer()[0].numpy(), {"pytorch": peer})


@case()
def stencil_f64():
    """A periodic five-point step."""
    n = 512
    u = normal(n, n, dtype="float64")

    def declare(u):
        return te.compute(
            u.shape,
            lambda i, j: (
                0.2
                * (
                    u[i, j]
                    + u[(i + 1) % n, j]
                    + u[(i - 1) % n, j]
                    + u[i, (j + 1) % n]
                    + u[i, (j - 1) % n]
                )
            ),
            "next",
        )

    @njit
    def loops(u, v):
        for i in numba.prange(n):
            row, up, down = u[i], u[(np.int64(i) + 1) % n], u[np.int64(i) - 1]
            for j in range(1, n - 1):
                v[i, j] = 0.2 * (row[j] + up[j] + down[j] + row[j + 1] + row[j - 1])
            for j in range(0, n, n - 1):
                v[i, j] = 0.2 * (row[j] + up[j] + down[j] + row[(j + 1) % n] + row[j - 1])
        return v

    v = np.empty_like(u)
    return Case(declare, [u], loops(u, v).copy(), {"numba": lambda: loops(u, v)}, tol=1e-12)
