"""Derived gradients on one thread: layers against PyTorch, and a step of Adam against JAX."""

import os
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import tedsl
from benchmarks.harness import in_turns
from benchmarks.report import table
from tedsl import ops, te

Layer = tuple[Callable[..., Any], Callable[..., Any], list[tuple[int, ...]]]


def _attention(q: Any, k: Any, v: Any) -> Any:
    return ops.softmax(q @ k.transpose(0, 1, 3, 2) * q.shape[-1] ** -0.5) @ v


def _batch_norm(x: Any, gain: Any) -> Any:
    centred = x - x.mean((0, 2, 3), keepdims=True)
    spread = (centred * centred).mean((0, 2, 3), keepdims=True)
    return centred * te.rsqrt(spread + 1e-5) * gain[:, None, None]


LAYERS: dict[str, Layer] = {
    "layer norm": (
        ops.layer_norm,
        lambda x, g, b: F.layer_norm(x, g.shape, g, b),
        [(512, 768), (768,), (768,)],
    ),
    "RMS norm": (ops.rms_norm, lambda x, g: F.rms_norm(x, g.shape, g, 1e-5), [(512, 768), (768,)]),
    "batch norm": (
        _batch_norm,
        lambda x, g: F.batch_norm(x, None, None, g, training=True),
        [(16, 64, 28, 28), (64,)],
    ),
    "attention": (_attention, F.scaled_dot_product_attention, [(2, 8, 128, 64)] * 3),
    "dense and GELU": (
        lambda x, w: ops.gelu(x @ w.T),
        lambda x, w: F.gelu(x @ w.T),
        [(256, 512), (1024, 512)],
    ),
    "3x3 convolution": (
        lambda x, w: ops.conv2d(x, w, padding=1),
        lambda x, w: F.conv2d(x, w, padding=1),
        [(8, 64, 28, 28), (64, 64, 3, 3)],
    ),
    "the same, stride 2": (
        lambda x, w: ops.conv2d(x, w, stride=2, padding=1),
        lambda x, w: F.conv2d(x, w, stride=2, padding=1),
        [(8, 64, 28, 28), (128, 64, 3, 3)],
    ),
    "depthwise convolution": (
        lambda x, w: ops.conv2d(x, w, padding=1, groups=96),
        lambda x, w: F.conv2d(x, w, padding=1, groups=96),
        [(8, 96, 28, 28), (96, 1, 3, 3)],
    ),
    "cross-entropy": (
        lambda x, p: -(ops.log_softmax(x) * p).sum(1).mean(),
        F.cross_entropy,
        [(256, 4096), (256, 4096)],
    ),
    "Huber loss": (
        lambda x, y: te.if_then_else(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5).mean(),
        F.huber_loss,
        [(256, 4096), (256, 4096)],
    ),
}


def layer_seconds(name: str) -> list[float]:
    """Forward and backward through autograd: tedsl's, eager PyTorch's and torch.compile's."""
    ours, theirs, shapes = LAYERS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(each, requires_grad=True) for each in shapes]
    head = torch.randn(theirs(*inputs).shape)
    sides = tedsl.jit(lambda *given: ours(*given)), theirs, torch.compile(theirs, dynamic=False)
    runs = [lambda f=f: torch.autograd.grad(f(*inputs), inputs, head) for f in sides]
    for got, wanted in zip(runs[0](), runs[1](), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
    return in_turns(*runs)


def _adam(m: Any, gradient: Callable[..., Any], x: Any, labels: Any, state: Any) -> list[Any]:
    """The same text serves both sides: `m` is `te` or `jax.numpy`."""

    def loss(w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        hidden, where = x @ w1 + b1, te.if_then_else if m is te else m.where
        z = where(hidden > 0, hidden, 0) @ w2 + b2
        z = z - z.max(1, keepdims=True)
        return (m.log(m.exp(z).sum(1)) - (z * labels).sum(1)).mean()

    weights, slopes = state[:4], gradient(loss, state[:4])
    means = [0.9 * a + 0.1 * g for a, g in zip(state[4:8], slopes, strict=True)]
    squares = [0.999 * a + 0.001 * g * g for a, g in zip(state[8:], slopes, strict=True)]
    steps = zip(weights, means, squares, strict=True)
    return [*(w - 1e-3 * a / (m.sqrt(b) + 1e-8) for w, a, b in steps), *means, *squares]


def adam_seconds() -> tuple[list[float], int]:
    """tedsl's and JAX's, each with its state donated, and the bytes of tedsl's workspace."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    import jax

    rng, shapes = np.random.default_rng(0), [(784, 128), (128,), (128, 10), (10,)] * 3
    data = rng.random((32, 784), "float32"), rng.dirichlet(np.ones(10), 32).astype("float32")
    state = [rng.random(each, "float32") / 100 for each in shapes]
    x, labels, *old = (te.placeholder(each.shape) for each in (*data, *state))
    new = _adam(te, lambda loss, at: te.gradient(loss(*at), at), x, labels, old)
    donate = dict(zip(new, old, strict=True))
    program = tedsl.lower(ops.schedule(new), [x, labels, *old, *new], donate=donate)
    kernel, derived = tedsl.build(program), lambda loss, at: jax.grad(loss, range(4))(*at)
    step = jax.jit(lambda *given: _adam(jax.numpy, derived, *given), donate_argnums=2)
    batch, theirs = jax.device_put(data), [jax.numpy.array(each) for each in state]

    def peer() -> None:
        theirs[:] = jax.block_until_ready(step(*batch, theirs))

    peer()
    for got, wanted in zip(kernel(*data, *state), theirs, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    return in_turns(lambda: kernel(*data, *state), peer, rounds=50), program.memory.workspace_bytes


def measure() -> str:
    tedsl.set_num_threads(1)
    torch.set_num_threads(1)
    rows, ratios = [], []
    for name in LAYERS:
        seconds = layer_seconds(name)
        ratios.append(min(seconds[1:]) / seconds[0])
        rows.append([name, *(f"{each * 1e3:.2f}" for each in seconds), f"{ratios[-1]:.2f}x"])
    rows.append(["**geometric mean**", "", "", "", f"**{statistics.geometric_mean(ratios):.2f}x**"])
    (ours, theirs), arena = adam_seconds()
    return (
        table(["forward and backward, ms", "tedsl", "PyTorch", "torch.compile", "speed-up"], rows)
        + f"\n\nThe step of Adam takes {ours * 1e6:.0f} us and {arena:,} bytes of workspace."
        + f" JAX takes {theirs * 1e6:.0f} us, which is {theirs / ours:.2f} times as long."
    )
