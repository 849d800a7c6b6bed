"""Integer image kernels, each declared and scheduled alike in tedsl and in Halide.

The schedule is one `split` and one `vectorize`. Halide is told the sizes and strides that tedsl
reads off its shapes, and its checks of arguments are off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tedsl
from tedsl import te

HEIGHT, WIDTH = 1080, 1920
PLANE = (HEIGHT, WIDTH)


@dataclass(frozen=True)
class ImageKernel:
    """`element(m, images, y, x, ...)` gives a value, with `m` for what the languages spell apart.

    A kernel with `sums` adds its values along each row.
    """

    name: str
    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    element: Callable[..., Any]
    sums: bool = False

    @property
    def dtype(self) -> str:
        return "uint32" if self.sums else "uint8"

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.integers(0, 256, shape, "uint8") for shape in self.inputs]

    def expected(self) -> np.ndarray:
        places = np.indices(PLANE if self.sums else self.output, sparse=True)
        images = [lambda *at, array=each: array[at] for each in self.arrays()]
        values = self.element(_NumPy, images, *places)
        return np.asarray(values.sum(1) if self.sums else values).astype(self.dtype)

    def scheduled(self, lanes: int) -> tuple[Any, list[Any]]:
        images = [
            te.placeholder(shape, "uint8", f"image{at}") for at, shape in enumerate(self.inputs)
        ]
        if self.sums:
            x = te.reduce_axis((0, WIDTH), "x")
            out = te.compute(self.output, lambda y: te.sum(self.element(_Te, images, y, x), axis=x))
        else:
            out = te.compute(self.output, lambda *at: self.element(_Te, images, *at))
            x = out.op.axis[1]
        s = te.create_schedule(out.op)
        s[out].vectorize(s[out].split(x, lanes)[1])
        return s, [*images, out]

    def in_tedsl(self, target: str, lanes: int) -> Any:
        return tedsl.build(*self.scheduled(lanes), target)

    def in_halide(self, lanes: int) -> tuple[Any, list[Any]]:
        """The function and its inputs. Halide lists dimensions from the innermost."""
        import halide as hl

        params = [hl.ImageParam(hl.UInt(8), len(shape)) for shape in self.inputs]
        images = [lambda *at, image=each: image[list(at[::-1])] for each in params]
        out, axes = hl.Func("out"), [hl.Var(name) for name in "yxc"[: len(self.output)]]
        if self.sums:
            r = hl.RDom([hl.Range(0, WIDTH)])
            out[axes[0]] = hl.u32(0)
            out[axes[0]] += self.element(_halide_words(hl), images, axes[0], r.x)
            _sum_in_lanes(hl, out, r.x, lanes)
        else:
            out[axes[::-1]] = self.element(_halide_words(hl), images, *axes)
            out.vectorize(axes[1], lanes)
            if len(axes) == 3:
                # tedsl writes out a loop over channels by itself.
                out.bound(axes[2], 0, self.output[2]).unroll(axes[2])
        buffers = zip([*params, out.output_buffer()], [*self.inputs, self.output], strict=True)
        for buffer, shape in buffers:
            for at, extent in enumerate(shape[::-1]):
                stride = int(np.prod(shape[len(shape) - at :]))
                buffer.dim(at).set_bounds(0, extent).set_stride(stride)
        return out, params


def _sum_in_lanes(hl: Any, out: Any, x: Any, lanes: int) -> None:
    """What `vectorize` of a reduce loop means in tedsl: a vector of partial sums, added up last."""
    outer, inner, lane, run = (hl.RVar(name) for name in ("outer", "inner", "lane", "run"))
    part = hl.Var("part")
    out.update().split(x, outer, inner, lanes).split(inner, lane, run, 4)
    partial = out.update().rfactor(lane, part)
    partial.compute_at(out, out.args()[0]).vectorize(part)
    partial.update().reorder(run, part, outer).atomic().vectorize(run).vectorize(part)
    out.update().atomic().vectorize(lane)


class _Te:
    cast = staticmethod(lambda dtype, value: value.astype(dtype))
    clamp = staticmethod(lambda value, low, high: te.min(te.max(value, low), high))
    distance = staticmethod(lambda a, b: te.abs(a.astype("int32") - b))


class _NumPy:
    cast = staticmethod(lambda dtype, value: value.astype(dtype))
    clamp = staticmethod(np.clip)
    distance = staticmethod(lambda a, b: abs(a.astype("int32") - b))


def _halide_words(hl: Any) -> Any:
    class Words:
        cast = staticmethod(lambda dtype, value: hl.cast(hl.UInt(int(dtype[4:])), value))
        clamp = staticmethod(hl.clamp)
        distance = staticmethod(hl.absd)

    return Words


def _blur(m: Any, images: Any, y: Any, x: Any) -> Any:
    rows = [m.clamp(y + each, 0, HEIGHT - 1) for each in (-1, 0, 1)]
    columns = [m.clamp(x + each, 0, WIDTH - 1) for each in (-1, 0, 1)]
    first, *rest = (m.cast("uint16", images[0](row, column)) for row in rows for column in columns)
    return m.cast("uint8", sum(rest, first) // 9)


def _unclamped_blur(m: Any, images: Any, y: Any, x: Any) -> Any:
    first, *rest = (m.cast("uint16", images[0](y + i, x + j)) for i in range(3) for j in range(3))
    return m.cast("uint8", sum(rest, first) // 9)


def _grey(m: Any, images: Any, y: Any, x: Any) -> Any:
    red, green, blue = (m.cast("uint16", images[0](y, x, each)) for each in range(3))
    return m.cast("uint8", (red * 77 + green * 150 + blue * 29 + 128) >> 8)


def _blend(m: Any, images: Any, y: Any, x: Any) -> Any:
    front, back, alpha = (m.cast("uint16", each(y, x)) for each in images)
    return m.cast("uint8", (front * alpha + back * (255 - alpha) + 127) // 255)


def _interleave(m: Any, images: Any, y: Any, x: Any, c: Any) -> Any:
    return images[0](c, y, x)


def _difference(m: Any, images: Any, y: Any, x: Any) -> Any:
    return m.cast("uint32", m.distance(images[0](y, x), images[1](y, x)))


KERNELS = (
    ImageKernel("3x3 blur, clamped", (PLANE,), PLANE, _blur),
    ImageKernel("RGB to grey", ((*PLANE, 3),), PLANE, _grey),
    ImageKernel("planar to interleaved", ((3, *PLANE),), (*PLANE, 3), _interleave),
    ImageKernel("alpha blending", (PLANE,) * 3, PLANE, _blend),
    ImageKernel("sum of absolute differences", (PLANE,) * 2, (HEIGHT,), _difference, sums=True),
)
UNCLAMPED_BLUR = ImageKernel(
    "3x3 blur, unclamped", ((HEIGHT + 2, WIDTH + 2),), PLANE, _unclamped_blur
)
