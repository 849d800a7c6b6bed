"""`tedsl.jit` as an operator of PyTorch's, and tedsl as a backend of `torch.compile`."""

import os
import subprocess
import sys
import warnings

import pytest

import tedsl
from tedsl import ops, te

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


def layer(x, w, gain=2.0):
    y = te.tanh(x @ w) * gain
    return y, ops.argmax(y)


def expected(x, w, gain=2.0):
    y = (x @ w).tanh() * gain
    return y, y.argmax(-1)


def assert_alike(torch, ours, theirs, *inputs):
    results = [each(*inputs) for each in (ours, theirs)]
    torch.testing.assert_close(*results)
    moving = [each for each in inputs if each.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sin().sum(), moving) for x in results))


def operands(torch, rows):
    return torch.randn(rows, 6, requires_grad=True), torch.randn(6, 4, requires_grad=True)


def test_autograd_follows_a_function_to_the_second_order(torch):
    function = tedsl.jit(layer)
    for rows in (3, 5, 7):
        x, w = operands(torch, rows)
        assert_alike(torch, function, expected, x, w)
    assert_alike(torch, function, expected, torch.randn(5, 9)[:, :6], w)
    deep = tedsl.jit(lambda x, w: (te.sin(x @ w) @ w.T, (x * x).sum()))
    x, w = (each.detach().double().requires_grad_() for each in operands(torch, 2))
    assert torch.autograd.gradcheck(deep, (x, w))
    assert torch.autograd.gradgradcheck(deep, (x, w))


def test_bfloat16_tensors_go_in_and_come_out(torch):
    a, b = (torch.randint(-4, 5, shape).bfloat16() for shape in ((8, 32), (32, 16)))
    assert torch.equal(tedsl.jit(lambda a, b: a @ b)(a, b), a @ b)


def test_an_input_that_changes_before_the_backward_pass_is_an_error(torch):
    x = torch.randn(3, requires_grad=True) * 1
    y = tedsl.jit(te.sin)(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_takes_the_whole_graph(torch, backend):
    function = tedsl.jit(layer)
    compiled = torch.compile(
        lambda x, w: function(x + 1, w, gain=3.0), fullgraph=True, backend=backend
    )
    for rows in (3, 5, 8):
        assert_alike(torch, compiled, lambda x, w: expected(x + 1, w, 3.0), *operands(torch, rows))


_TRAINING = """
import torch, tedsl
function = tedsl.jit(lambda x: x * x)
x = torch.arange(4.0, requires_grad=True)
torch.compile(lambda x: function(x), fullgraph=True)(x).sum().backward()
print(x.grad.tolist(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_second_process_derives_the_gradient_that_a_cached_graph_names(torch, tmp_path):
    settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for hits in (0, 1):
        said = subprocess.check_output([sys.executable, "-c", _TRAINING], env=settings, text=True)
        assert said.strip() == f"[0.0, 2.0, 4.0, 6.0] {hits}"


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_a_batch_free(torch, strict):
    function = tedsl.jit(layer)

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return function(x, w)

    free = {0: torch.export.Dim("batch")}, None
    program = torch.export.export(Model(), operands(torch, 3), dynamic_shapes=free, strict=strict)
    assert "tedsl.call" in str(program.graph)
    assert_alike(torch, program.module(), expected, *operands(torch, 9))


def network(torch):
    nn = torch.nn
    parts = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(128, 5),
    )
    return nn.Sequential(*parts).eval()


def test_the_backend_sees_new_weights_and_new_batches(torch):
    module = network(torch)
    compiled = torch.compile(module, backend="tedsl")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "tedsl")
        for batch in (2, 2, 3, 5):
            x = torch.randn(batch, 3, 6, 6)
            torch.testing.assert_close(compiled(x), module(x))
            module[0].weight.data.mul_(1.5)
            module[1].running_mean += 0.1
    grads = (torch.autograd.grad(each(x).sum(), module[0].weight) for each in (compiled, module))
    torch.testing.assert_close(*grads)


def test_what_the_backend_cannot_take_is_left_with_one_warning(torch):
    def changing(x):
        return x.add_(1) * 2

    for function in (
        changing,
        lambda x: torch.lgamma(x) + 1,
        lambda x: x.T,
        torch.nn.Dropout(1e-9),
    ):
        compiled = torch.compile(lambda x: function(x), backend="tedsl")
        with pytest.warns(UserWarning, match="tedsl leaves") as caught:
            for _ in range(2):
                x, y = torch.ones(2, 3), torch.ones(2, 3)
                torch.testing.assert_close((compiled(x), x), (function(y), y))
        assert sum("tedsl" in str(each.message) for each in caught) == 1
        torch.compiler.reset()


def test_compile_onnx_takes_what_the_exporter_returns(torch):
    module, x = network(torch), torch.randn(2, 3, 6, 6)
    model = tedsl.compile_onnx(torch.onnx.export(module, (x,), input_names=["x"], verbose=False))
    (result,) = model.run({"x": x}).values()
    torch.testing.assert_close(torch.from_numpy(result), module(x))


def test_a_tracer_sees_the_operator_in_both_passes(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    cubed = tedsl.jit(lambda x: x * x * x)
    slope = lambda x: torch.autograd.grad(cubed(x).sum(), x)[0]
    traced = make_fx(slope)(torch.ones(4, requires_grad=True))
    torch.testing.assert_close(traced(torch.arange(4.0)), 3 * torch.arange(4.0) ** 2)
