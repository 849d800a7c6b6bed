"""ResNet's first convolution, from its definition to a register-tiled kernel.

Spatial pack copies the input into small tiles and the weights into blocks of output channels, so
that the inner loop reads both in order and keeps a whole tile of results in vector registers.
"""

import numpy as np

import tedsl
from tedsl import te

N, CI, SIZE, CO, K, STRIDE, PAD = 1, 3, 224, 64, 7, 2, 3
OUT = (SIZE + 2 * PAD - K) // STRIDE + 1
NEON = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"

rng = np.random.default_rng(0)
image = rng.standard_normal((N, CI, SIZE, SIZE), dtype="float32")
weights = rng.standard_normal((CO, CI, K, K), dtype="float32")

data = te.placeholder(image.shape, name="data")
kernel = te.constant(weights, name="kernel")
data_pad = te.compute(
    (N, CI, SIZE + 2 * PAD, SIZE + 2 * PAD),
    lambda n, c, h, w: te.if_then_else(
        te.all(h >= PAD, h < SIZE + PAD, w >= PAD, w < SIZE + PAD),
        data[n, c, h - PAD, w - PAD],
        0.0,
    ),
    name="data_pad",
)
ci = te.reduce_axis((0, CI), name="ci")
kh = te.reduce_axis((0, K), name="kh")
kw = te.reduce_axis((0, K), name="kw")


def unscheduled():
    """The definition, with its loops as they come."""
    output = te.compute(
        (N, CO, OUT, OUT),
        lambda n, co, h, w: te.sum(
            data_pad[n, ci, h * STRIDE + kh, w * STRIDE + kw] * kernel[co, ci, kh, kw],
            axis=[ci, kh, kw],
        ),
        name="output",
    )
    return te.create_schedule(output.op), [data, output]


def spatial_pack(VH, VW, VC):
    """The same sum, a tile of VH rows, VW columns and VC channels at a time."""
    rows, columns, blocks = -(-OUT // VH), -(-OUT // VW), CO // VC
    data_vec = te.compute(
        (N, rows, columns, CI, (VH - 1) * STRIDE + K, (VW - 1) * STRIDE + K),
        lambda n, h, w, ci, vh, vw: data_pad[n, ci, h * VH * STRIDE + vh, w * VW * STRIDE + vw],
        name="data_vec",
    )
    kernel_vec = te.compute(
        (blocks, CI, K, K, VC),
        lambda co, ci, kh, kw, vc: kernel[co * VC + vc, ci, kh, kw],
        name="kernel_vec",
    )
    conv = te.compute(
        (N, blocks, rows, columns, VH, VW, VC),
        lambda n, co, h, w, vh, vw, vc: te.sum(
            data_vec[n, h, w, ci, vh * STRIDE + kh, vw * STRIDE + kw]
            * kernel_vec[co, ci, kh, kw, vc],
            axis=[ci, kh, kw],
        ),
        name="conv",
    )
    output = te.compute(
        (N, CO, OUT, OUT),
        lambda n, co, h, w: conv[n, co // VC, h // VH, w // VW, h % VH, w % VW, co % VC],
        name="output_unpack",
    )

    s = te.create_schedule(output.op)
    s[data_pad].compute_inline()
    s[data_vec].parallel(data_vec.op.axis[1])

    # Write the output a tile at a time.
    n, co, h, w = output.op.axis
    co, vc = s[output].split(co, factor=VC)
    h, w, vh, vw = s[output].tile(h, w, VH, VW)
    s[output].reorder(n, co, h, w, vh, vc, vw)
    s[output].parallel(co)

    # Compute each tile just before it is written, with the sum outside and the tile in registers.
    s[conv].compute_at(s[output], w)
    *_, row, column, channel = conv.op.axis
    s[conv].reorder(ci, kh, kw, row, column, channel)
    s[conv].unroll(row)
    s[conv].unroll(column)
    s[conv].vectorize(channel)

    if VW < 4:
        # A small tile leaves registers in which neighbouring taps can share their loads.
        s[conv].unroll(kw)
    else:
        # A wide one has rows worth copying as vectors, on the way in and on the way out.
        s[data_vec].vectorize(data_vec.op.axis[5])
        s[output].unroll(vc)
        s[output].vectorize(vw)
    return s, [data, output]


def tile_for(target):
    """Two vectors of channels, and as many columns as leave four registers for the operands."""
    return 1, (target.vector_registers - 4) // 2, 2 * target.vector_bytes // 4


def convolve_with_numpy():
    padded = np.pad(image, [(0, 0), (0, 0), (PAD, PAD), (PAD, PAD)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (K, K), axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows[:, :, ::STRIDE, ::STRIDE], weights, optimize=True)


def main():
    host = tedsl.Target("llvm")
    tile = tile_for(host)
    s, args = spatial_pack(*tile)
    np.testing.assert_allclose(tedsl.build(s, args)(image), convolve_with_numpy(), atol=1e-3)
    trace = tedsl.visualize_ir(s, args).measure()
    print("A {}x{}x{} tile, which matches NumPy. What each call gained:\n".format(*tile))
    print(trace.staircase())
    print(f"\nWhere the time goes without a schedule\n\n{tedsl.explain(*unscheduled())}")
    print(f"\nAnd with it\n\n{trace.explain()}")

    trace = tedsl.visualize_ir(*spatial_pack(2, 2, 8), target=NEON)
    print(f"\nA 2x2x8 tile on a Raspberry Pi 4\n\n{trace.explain()}")
    print(f"\nIts final nest\n\n{trace['plan_memory'].text}")
    print(f"\nThe bytes that its loops touch\n\n{trace.loops()}")
    inner = trace.inner_loops()[0]
    print(f"\nIts inner loop\n\n{inner.text}\n\n{inner}")


if __name__ == "__main__":
    main()
