"""ResNet's first layer with a 2x2x8 tile has the sizes and indices that TVM gives it."""

import re

import numpy as np
import pytest

import tedsl
from examples import spatial_pack_conv as example
from tedsl import te
from tests.support import AARCH64, ARMV7

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def as_tvm_declares_it():
    """The weights are an argument, and each patch is declared one wider than it is read."""
    kernel = te.placeholder(example.weights.shape, name="kernel")
    data_vec = te.compute(
        (1, 56, 56, 3, 10, 10),
        lambda n, h, w, ci, vh, vw: example.data_pad[n, ci, h * 4 + vh, w * 4 + vw],
        name="data_vec",
    )
    kernel_vec = te.compute(
        (8, 3, 7, 7, 8), lambda co, ci, kh, kw, vc: kernel[co * 8 + vc, ci, kh, kw], "kernel_vec"
    )
    ci, kh, kw = example.ci, example.kh, example.kw
    conv = te.compute(
        (1, 8, 56, 56, 2, 2, 8),
        lambda n, co, h, w, vh, vw, vc: te.sum(
            data_vec[n, h, w, ci, vh * 2 + kh, vw * 2 + kw] * kernel_vec[co, ci, kh, kw, vc],
            axis=[ci, kh, kw],
        ),
        name="conv",
    )
    output = te.compute(
        (1, 64, 112, 112),
        lambda n, co, h, w: conv[n, co // 8, h // 2, w // 2, h % 2, w % 2, co % 8],
        name="output_unpack",
    )
    s = te.create_schedule(output.op)
    s[example.data_pad].compute_inline()
    s[data_vec].parallel(data_vec.op.axis[1])
    n, co, h, w = output.op.axis
    co, vc = s[output].split(co, factor=8)
    h, w, vh, vw = s[output].tile(h, w, 2, 2)
    s[output].reorder(n, co, h, w, vh, vw, vc)
    s[output].parallel(co)
    s[conv].compute_at(s[output], w)
    *_, vh, vw, vc = conv.op.axis
    s[conv].reorder(ci, kh, kw, vh, vw, vc)
    for axis in (kw, vh, vw):
        s[conv].unroll(axis)
    s[conv].vectorize(vc)
    return s, [example.data, kernel, output]


@pytest.fixture(
    scope="module",
    params=[lambda: example.spatial_pack(2, 2, 8), as_tvm_declares_it],
    ids=["exact", "as_tvm"],
)
def program(request):
    return request.param()


@pytest.fixture(scope="module")
def trace(program):
    return tedsl.visualize_ir(*program, target=HASWELL)


def test_only_what_is_read_is_allocated(trace):
    allocated = re.findall(r"(\w+) = allocate\(float32\[(\d+)\]\)", trace["plan_memory"].text)
    assert dict(allocated) == {"data_vec": "762048", "kernel_vec": "9408", "conv": "32"}


def test_data_is_packed_in_parallel_under_the_padding_test(trace):
    text = trace["plan_memory"].text
    assert "for h in parallel(56):" in text
    assert "data_vec[h*13608 + w*243 + ci*81 + vh*9 + vw] = if_then_else(" in text
    assert "data_pad" not in text


def test_each_update_is_eight_lanes_of_weights_times_one_datum(trace):
    assert "kernel_vec[co.outer*1176 + ci*392 + kh*56 + kw*8 + vc]" in trace["flatten"].text
    text = trace["plan_memory"].text
    assert "for co.outer in parallel(8):" in text
    updates = re.findall(
        r"conv\[ramp\((\d+), 1, 8\)\] \+= x8\(data_vec\[.*\]\) \* "
        r"kernel_vec\[ramp\(co.outer\*1176 \+ ci\*392 \+ kh\*56(?: \+ (\d+))?, 1, 8\)\]",
        text,
    )
    found = [(int(accumulator), int(weights or 0)) for accumulator, weights in updates]
    assert found == [(8 * position, 8 * kw) for kw in range(7) for position in range(4)]


def test_the_loops_touch_a_tile_then_a_row_then_everything(trace):
    loops = trace.loops()
    assert [each.trips for each in loops] == [7, 3, 56, 56, 8]
    assert loops[1].bytes == {"conv": 32 * 4, "data_vec": 243 * 4, "kernel_vec": 1176 * 4}
    assert loops[-1].bytes["data_vec"] == 762_048 * 4
    assert loops[-1].bytes["output_unpack"] == 802_816 * 4


def test_the_result_is_the_convolution(program):
    inputs = [example.image, example.weights][: len(program[1]) - 1]
    result = tedsl.build(*program)(*inputs)
    np.testing.assert_allclose(result, example.convolve_with_numpy(), atol=1e-3)


def test_constant_weights_are_packed_at_build():
    memory = tedsl.lower(*example.spatial_pack(2, 2, 8), target=HASWELL).memory
    assert (memory.constant_bytes, memory.workspace_bytes) == (9408 * 4, 762_048 * 4)


@pytest.mark.parametrize(("target", "mnemonic"), [(ARMV7, "vmla"), (AARCH64, "fmla")])
def test_the_inner_loop_is_neon_multiply_adds(target, mnemonic):
    loop = tedsl.visualize_ir(*example.spatial_pack(2, 2, 8), target).inner_loops()[0]
    assert loop.counts[mnemonic] == 7 * 32 // 4


@pytest.mark.parametrize("tile", [(3, 3, 8), (1, 6, 16)])
def test_tiles_need_not_divide_the_output(tile):
    result = tedsl.build(*example.spatial_pack(*tile))(example.image)
    np.testing.assert_allclose(result, example.convolve_with_numpy(), atol=1e-3)
