import numpy as np
import pytest
import sympy

import tedsl
from tedsl import ops, te
from tests.lower.memory import programs
from tests.lower.memory.programs import mapped, placeholders
from tests.support import build_default


def samples(rng, tensors):
    def sample(tensor):
        if tensor.dtype == "uint8":
            return rng.integers(0, 10, tensor.shape, np.uint8)
        values = rng.normal(0, 0.1, tensor.shape).astype("float32")
        return np.abs(values) + 0.01 if tensor.name.endswith((".v", "mask")) else values

    return [sample(each) for each in tensors]


def test_a_chain_of_elementwise_stages_runs_in_its_output(rng):
    a, b = placeholders(a=(100, 100), b=(100, 100))
    total = mapped("total", lambda x, y: x + y, mapped("inner", te.tanh, a), b)
    f = build_default(a, b, mapped("outer", te.tanh, total))
    x, y = samples(rng, [a, b])
    np.testing.assert_allclose(f(x, y), np.tanh(np.tanh(x) + y), atol=1e-6)
    assert (f.memory.workspace_bytes, f.memory.unplanned_bytes) == (0, 80_000)


def test_sums_that_share_inputs_need_no_arena(rng):
    x1, x2 = placeholders(x1=(64, 64), x2=(64, 64))
    add = lambda name, *terms: mapped(name, lambda a, b: a + b, *terms)
    f = build_default(x1, x2, add("x5", add("x4", x2, add("x3", x1, x2)), x1))
    a, b = samples(rng, [x1, x2])
    np.testing.assert_array_equal(f(a, b), b + (a + b) + a)
    assert f.memory.workspace_bytes == 0


def test_a_normalised_linear_layer_needs_no_arena_for_any_batch(rng):
    x, w = placeholders(x=(te.var("n"), 224), w=(224, 100))
    b, mean, scale = vectors = placeholders(b=(100,), mean=(100,), scale=(100,))
    z = programs.biased("z", programs.dense("p", x, w), b)
    normal = te.compute(z.shape, lambda i, j: (z[i, j] - mean[j]) * scale[j], name="normal")
    f = build_default(x, w, *vectors, programs.relu("y", normal))
    assert f.memory.workspace_bytes == 0
    assert f.memory.unplanned_bytes == 1200 * sympy.Symbol("n")
    w, b, mean, scale = samples(rng, [w, *vectors])
    for batch in (0, 1, 37):
        x = rng.random((batch, 224), "float32")
        expected = np.maximum((x @ w + b - mean) * scale, 0)
        np.testing.assert_allclose(f(x, w, b, mean, scale), expected, atol=1e-5)


@pytest.mark.parametrize(("fused", "limit"), [(False, 28_800), (True, 7_040)])
def test_mnist_network(rng, fused, limit):
    s, args = programs.mnist(fused)
    f, arrays = tedsl.build(s, args), [3 * each for each in samples(rng, args[:-1])]
    np.testing.assert_allclose(f(*arrays), programs.numpy_mnist(*arrays), atol=1e-5)
    assert f.memory.workspace_bytes <= limit


def test_perceptron_evaluation(rng):
    s, args = programs.evaluation()
    f, arrays = tedsl.build(s, args), samples(rng, args[:-2])
    np.testing.assert_allclose(f(*arrays), programs.numpy_evaluation(*arrays), rtol=1e-5)
    assert f.memory.workspace_bytes <= 17_808


@pytest.mark.parametrize("donated", [False, True])
def test_training_step(rng, donated):
    s, args, updates = programs.training_step()
    f = tedsl.build(s, args, donate=updates if donated else None)
    arrays = samples(rng, args[:-12])
    expected, before = programs.numpy_training_step(*arrays), [each.copy() for each in arrays]
    results = f(*arrays)
    for actual, wanted in zip(arrays[3:] if donated else results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)
    for array, original in zip(arrays[: 3 if donated else None], before, strict=False):
        np.testing.assert_array_equal(array, original)
    if donated:
        assert f.memory.argument_bytes + f.memory.workspace_bytes <= 1_800_000
    else:
        assert f.memory.workspace_bytes <= 5_272


def blur(size):
    image = te.placeholder((size, size), name="image")
    across = te.compute(
        (size, size - 2),
        lambda y, x: image[y, x] + image[y, x + 1] + image[y, x + 2],
        name="across",
    )
    down = te.compute(
        (size - 2, size - 2),
        lambda y, x: (across[y, x] + across[y + 1, x] + across[y + 2, x]) / 9.0,
        name="down",
    )
    s = te.create_schedule(down.op)
    s[across].compute_at(s[down], down.op.axis[0])
    s[across].rolling_buffer()
    return s, image, across, down


def numpy_blur(image):
    across = image[:, :-2] + image[:, 1:-1] + image[:, 2:]
    return (across[:-2] + across[1:-1] + across[2:]) / 9


def test_a_rolling_blur_keeps_three_rows_and_computes_each_once(rng):
    s, image, _, down = blur(2048)
    f, array = tedsl.build(s, [image, down]), rng.random((2048, 2048), "float32")
    np.testing.assert_allclose(f(array), numpy_blur(array), rtol=1e-6)
    assert f.memory.workspace_bytes + f.memory.thread_bytes == 3 * 2046 * 4
    domain = tedsl.visualize_ir(s, [image, down])["infer_regions"].domains["across"]
    assert domain.count_val().to_python() == 2048 * 2046


def test_rolling_is_refused_across_a_parallel_loop_but_not_inside_one(rng, threads):
    s, image, _, down = blur(1000)
    s[down].parallel(down.op.axis[0])
    with pytest.raises(tedsl.ScheduleError, match="`y` of `down` is parallel"):
        tedsl.lower(s, [image, down])
    s, image, _, down = blur(1000)
    s[down].parallel(s[down].split(down.op.axis[0], 64)[0])
    threads(4)
    f, array = tedsl.build(s, [image, down]), rng.random((1000, 1000), "float32")
    np.testing.assert_allclose(f(array), numpy_blur(array), rtol=1e-6)
    assert f.memory.workspace_bytes == 0
    assert 3 * 998 * 4 <= f.memory.thread_bytes < 4 * 998 * 4


def test_a_training_step_with_derived_gradients_needs_no_more_than_one_by_hand():
    shapes = [(32, 784), (32, 10), *[(784, 128), (128,), (128, 10), (10,)] * 3]
    x, labels, *old = map(te.placeholder, shapes)
    w1, b1, w2, b2 = old[:4]
    hidden = x @ w1 + b1
    z = te.if_then_else(hidden > 0, hidden, 0) @ w2 + b2
    z = z - z.max(1, keepdims=True)
    slopes = te.gradient((te.log(te.exp(z).sum(1)) - (z * labels).sum(1)).mean(), old[:4])
    means = [0.9 * a + 0.1 * g for a, g in zip(old[4:8], slopes, strict=True)]
    squares = [0.999 * a + 0.001 * g * g for a, g in zip(old[8:], slopes, strict=True)]
    steps = zip(old[:4], means, squares, strict=True)
    new = [*(w - 1e-3 * a / (te.sqrt(b) + 1e-8) for w, a, b in steps), *means, *squares]
    target, donate = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4", dict(zip(new, old, strict=True))
    program = tedsl.lower(
        ops.schedule(new, target), [x, labels, *old, *new], target=target, donate=donate
    )
    assert program.memory.workspace_bytes <= 417_792
