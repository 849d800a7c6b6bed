"""`te.gradient`, against central differences and values worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te, tir
from tedsl.compute.tensor import ancestry
from tests.fuzz.gradients import check_program
from tests.support import build_default


@pytest.mark.parametrize(
    "seed",
    [*range(10), *(pytest.param(x, marks=pytest.mark.slow) for x in [*range(10, 120), 5753])],
)
def test_a_random_program(seed):
    check_program(seed)


def gradients_of(function, *arrays):
    inputs = [te.placeholder(each.shape, each.dtype) for each in arrays]
    return build_default(*inputs, *te.gradient(function(*inputs).sum(), inputs))(*arrays)


PICKS = np.array([[2, 0, 2], [1, 1, 3]])
OPERATORS = {
    "conv": (lambda x, w: ops.conv2d(x, w, stride=2, padding=1), (2, 2, 7, 6), (3, 2, 3, 3)),
    "grouped": (lambda x, w: ops.conv(x, w, dilation=2, groups=2), (1, 4, 9), (6, 2, 2)),
    "winograd": (
        lambda x, w: ops.conv2d(x, w, algorithm="winograd", tile=2),
        (1, 2, 4, 4),
        (2, 2, 3, 3),
    ),
    "winograd with a bias": (
        lambda x, w, b: ops.conv2d(x, w, b, padding=(1, 0, 2, 1), algorithm="winograd", tile=2),
        (2, 2, 3, 4),
        (3, 2, 3, 3),
        (3,),
    ),
    "winograd with a stride": (
        lambda x, w: ops.conv2d(x, w, stride=(2, 1), padding=(3, 1), algorithm="winograd", tile=2),
        (1, 2, 4, 4),
        (2, 2, 3, 4),
    ),
    "winograd with a long kernel": (
        lambda x, w: ops.conv2d(x, w, padding=(0, 1, 0, 2), algorithm="winograd", tile=2),
        (1, 2, 3, 5),
        (2, 2, 1, 5),
    ),
    "winograd's gradient": (
        lambda x, w: te.gradient((ops.conv2d(x, w, algorithm="winograd", tile=2) ** 2).sum(), x)[0],
        (1, 2, 4, 4),
        (2, 2, 3, 3),
    ),
    "conv_transpose": (lambda x, w: ops.conv_transpose(x, w, stride=2), (1, 2, 4), (2, 3, 3)),
    "max_pool": (lambda x: ops.max_pool2d(x, 3, 2, 1), (1, 2, 6, 7)),
    "avg_pool": (lambda x: ops.avg_pool2d(x, 3, 2, 1), (1, 2, 6, 7)),
    "layer_norm": (ops.layer_norm, (3, 5), (5,), (5,)),
    "group_norm": (lambda x, g, b: ops.group_norm(x, 2, g, b), (2, 4, 3), (4,), (4,)),
    "softmax": (lambda x: ops.softmax(x) + ops.log_softmax(x, 0) + ops.logsumexp(x), (3, 5)),
    "activations": (lambda x: ops.gelu(x) + ops.elu(x) + ops.silu(x) + ops.softplus(x), (9,)),
    "products": (lambda x: ops.prod(x, 0) + ops.cumprod(x, 1) + ops.cumsum(x, 0), (3, 4)),
    "sort": (lambda x: ops.sort(x)[:, :2] * ops.topk(x, 2)[0], (3, 6)),
    "take": (lambda x: ops.take(x, te.constant(PICKS), 0), (4, 2)),
    "scatter": (lambda x, u: ops.scatter(x, te.constant(PICKS), u, 1, "add"), (2, 4), (2, 3)),
    "resize": (lambda x: ops.resize(x, sizes=(1, 1, 5, 7), mode="linear"), (1, 1, 3, 4)),
    "grid_sample": (lambda x, g: ops.grid_sample(x, te.tanh(g)), (1, 2, 3, 4), (1, 2, 2, 2)),
    "det": (ops.det, (2, 3, 3)),
    "dft": (ops.dft, (1, 8, 2)),
    "lstm": (lambda x, w, r: ops.lstm(x, w, r)[0], (4, 2, 3), (8, 3), (8, 2)),
    "gru": (lambda x, w, r: ops.gru(x, w, r)[0], (4, 2, 3), (6, 3), (6, 2)),
    "reflect": (lambda x: ops.pad(x, 2, "reflect"), (3, 4)),
    "rearranged": (lambda x: ops.depth_to_space(ops.tile(x, (1, 2, 1, 1)), 2), (1, 2, 2, 3)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(rng, name):
    function, *shapes = OPERATORS[name]
    arrays = [rng.standard_normal(each) for each in shapes]
    inputs = [te.placeholder(each, "float64") for each in shapes]
    output = function(*inputs)
    head, weights = te.placeholder(output.shape, "float64"), rng.standard_normal(output.shape)
    forward = build_default(*inputs, output)
    found = build_default(*inputs, head, *te.gradient(output, inputs, head))(*arrays, weights)
    for at, derived in enumerate(found if arrays[1:] else [found]):
        step = 1e-6 * rng.standard_normal(derived.shape)
        ends = (forward(*arrays[:at], arrays[at] + x, *arrays[at + 1 :]) for x in (step, -step))
        assert_allclose(
            (derived * step).sum(), ((next(ends) - next(ends)) * weights).sum() / 2, 1e-5
        )


def in_one_stage(x):
    return te.compute(x.shape, lambda i: te.if_then_else(x[i] > 0, te.sqrt(x[i]), 0))


@pytest.mark.parametrize(
    "function",
    [
        in_one_stage,
        lambda x: te.if_then_else(x > 0, te.sqrt(x), 0),
        lambda x: te.if_then_else(x > 0, te.exp(te.log(x) / 2), 0),
        lambda x: te.sqrt(x)[2:],
    ],
)
def test_a_branch_that_is_not_taken_contributes_zero(function):
    assert_allclose(gradients_of(function, np.array([-1, 0, 4.0])), [0, 0, 0.25])


def test_ties_share_and_a_reached_constant_passes_nothing():
    x = np.array([0, 2, 2.0])
    assert_array_equal(gradients_of(lambda x: x.max(), x), [0, 0.5, 0.5])
    assert_array_equal(gradients_of(lambda x: te.max(x, x) + te.max(x, 0), x), [1, 2, 2])
    assert_array_equal(gradients_of(ops.prod, x), [4, 0, 0])


def test_without_a_head_the_result_is_a_jacobian(rng):
    x, unused = te.placeholder((3,), "float64"), te.placeholder((2,), "float64")
    y = ops.cumsum(x * x, 0)
    (first,), (second,) = te.gradient(y, x), te.gradient(te.gradient(y.sum(), [x])[0], [x])
    given = rng.standard_normal(3)
    results = build_default(x, first, second, *te.gradient(y, [unused]))(given)
    assert_allclose(results[0], np.tril(np.ones((3, 3))) * 2 * given)
    assert_array_equal(results[1], np.diag([6, 4, 2]))
    assert_array_equal(results[2], np.zeros((3, 2)))


def test_sixteen_bit_gradients_are_summed_in_float32():
    x, w = np.ones((5000, 1), "bfloat16"), np.ones(1, "bfloat16")
    assert gradients_of(lambda x, w: x * w, x, w)[1] == np.array(5000, "bfloat16")


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_convolutions_gradient_is_no_more_work_than_it(stride):
    x, w = te.placeholder((1, 16, 96, 96)), te.placeholder((16, 16, 3, 3))
    y = ops.conv2d(x, w, stride=stride, padding=1)
    head = te.placeholder(y.shape)
    for each in te.gradient(y, [x, w], head):
        report = tedsl.explain(ops.schedule(each), [x, w, head, each], measure=False)
        needed = sum(stage.needed_operations for stage in report.stages)
        assert needed <= 1.1 * 2 * 9 * 16 * np.prod(y.shape)


def test_what_has_no_gradient_is_named():
    x = te.placeholder((4,), name="x")
    copy = te.extern(
        (4,), [x], lambda ins, outs: outs[0].vstore(0, ins[0].vload(0, "float32x4")), "copy"
    )
    bits = te.compute((4,), lambda i: tir.reinterpret("int32", x[i]) >> 1)
    guess = te.compute((4,), lambda i: tir.reinterpret("float32", bits[i]), "guess")
    for each in (copy, guess):
        with pytest.raises(tedsl.DeclarationError, match=f"`{each.name}` has no gradient"):
            te.gradient(each.sum(), [x])
    for output, inputs, head in [(bits, [x], None), (x, [bits], None), (x, [x], x[:2])]:
        with pytest.raises(tedsl.DeclarationError):
            te.gradient(output, inputs, head)


def test_a_nan_in_the_head_of_winograd_reaches_only_its_window(rng):
    x, head = te.placeholder((1, 2, 8, 8)), te.placeholder((1, 2, 8, 8))
    weight = te.constant(rng.standard_normal((2, 2, 3, 3), "float32"))
    y = ops.conv2d(x, weight, padding=1, algorithm="winograd")
    given, wanted = np.ones(head.shape, "float32"), np.zeros(head.shape, bool)
    given[0, 0, 5, 5], wanted[..., 4:7, 4:7] = np.nan, True
    assert_array_equal(np.isnan(build_default(head, *te.gradient(y, x, head))(given)), wanted)


def test_a_stage_inside_winograd_has_a_gradient_too():
    x, w = te.placeholder((1, 1, 2, 2)), te.constant(np.ones((1, 1, 3, 3), "float32"))
    y = ops.conv2d(x, w, padding=1, algorithm="winograd", tile=2)
    (padded,) = (op.output(0) for op in ancestry([y.op]) if op.name == "data_pad")
    found = build_default(x, *te.gradient(y.sum(), padded))(np.ones(x.shape, "float32"))
    assert_allclose(found[0, 0], np.outer([1, 2, 2, 1], [1, 2, 2, 1]), atol=1e-5)


@pytest.mark.slow
def test_terms_that_are_the_same_throughout_a_tile_are_left_unsplit():
    x, w = te.placeholder((8, 64, 26, 26)), te.placeholder((64, 64, 3, 3))
    y = ops.conv2d(x, w, padding=(3, 3, 1, 1), algorithm="winograd", tile=4)
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"
    (padded,) = (op.output(0) for op in ancestry([y.op]) if op.name == "data_pad")
    stages = ops.schedule(te.gradient(y, padded, te.placeholder(y.shape)), target).stages
    assert any("phase" in each.op.name for each in stages)
