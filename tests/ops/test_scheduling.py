import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.ops.reference import assert_close, convolve

SAME = (1, 1, 1, 1)


def add(a, b):
    return te.compute(a.shape, lambda *at: a[at] + b[at], "add")


@pytest.mark.slow
@pytest.mark.parametrize("channels", [16, 20])
@pytest.mark.parametrize("algorithm", ["direct", "spatial_pack", "winograd"])
def test_a_residual_block_runs_with_its_elementwise_stages_fused(algorithm, channels, rng):
    data = rng.standard_normal((1, channels, 8, 8), "float32")
    weights = [rng.standard_normal((channels, channels, 3, 3), "float32") / 10 for _ in range(3)]
    bias = rng.standard_normal(channels, "float32")

    def layer(x, at):
        return ops.conv2d(
            x, te.constant(weights[at]), te.constant(bias), padding=1, algorithm=algorithm
        )

    def expected_layer(x, at):
        return convolve(x, weights[at], padding=SAME) + bias[:, None, None]

    x = te.placeholder(data.shape)
    first = ops.relu(layer(x, 0))
    y = layer(ops.relu(add(layer(first, 1), first)), 2)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    hidden = np.maximum(expected_layer(data, 0), 0)
    assert_close(
        kernel(data), expected_layer(np.maximum(expected_layer(hidden, 1) + hidden, 0), 2), 5e-5
    )
    assert "add" not in {each.name for each in kernel.memory.buffers}


def test_a_layer_writes_straight_into_the_next_layers_padded_blocks():
    x, w = te.placeholder((1, 32, 8, 8)), te.constant(np.ones((32, 32, 3, 3), "float32"))
    hidden = ops.relu(ops.conv2d(x, w, padding=1, algorithm="direct"))
    y = ops.conv2d(hidden, w, padding=1, algorithm="direct")
    stored = [each.name for each in tedsl.lower(ops.schedule(y), [x, y]).memory.buffers]
    assert stored.count("data_pad") == 2
    assert "relu" not in stored


def test_an_intermediate_that_is_also_an_output_keeps_its_layout(rng):
    data, weight = rng.random((1, 8, 6, 6), "float32"), rng.random((8, 8, 1, 1), "float32")
    x = te.placeholder(data.shape)
    hidden = ops.conv2d(x, te.constant(weight))
    y = ops.conv2d(ops.relu(hidden), te.constant(weight))
    first, second = tedsl.build(ops.schedule([hidden, y]), [x, hidden, y])(data)
    assert_close(first, convolve(data, weight))
    assert_close(second, convolve(convolve(data, weight), weight))


def test_users_own_stages_are_scheduled_and_the_schedule_stays_editable(rng):
    data = rng.random((300, 130), "float32")
    x = te.placeholder(data.shape)
    i, j = te.reduce_axis((0, 300)), te.reduce_axis((0, 130))
    doubled = te.compute(x.shape, lambda a, b: x[a, b] * 2)
    rows = te.compute((300,), lambda a: te.sum(doubled[a, j], axis=j))
    columns = te.compute((130,), lambda b: te.max(x[i, b], axis=i))
    y = te.compute((130, 300), lambda b, a: rows[a] + columns[b])
    s = ops.schedule(y)
    s[doubled].compute_root()
    assert_close(tedsl.build(s, [x, y])(data), 2 * data.sum(1) + data.max(0)[:, None])


def test_operators_declared_for_another_architecture_are_refused():
    with tedsl.Target("llvm -mtriple=aarch64-linux-gnu"):
        y = ops.matmul(te.placeholder((4, 4)), te.placeholder((4, 4)))
    with pytest.raises(tedsl.ScheduleError, match="another architecture"):
        ops.schedule(y, "llvm -mtriple=x86_64-linux-gnu")
