"""What the scheduler chooses, as files. `make golden` rewrites them, for review."""

from pathlib import Path

import numpy as np
import pytest

import tedsl
from benchmarks import declarations, recurrences
from tedsl import ops, te
from tedsl.target.cpus import typical_caches

TARGETS = {
    "x86": "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=4",
    "arm": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1 -num-cores=4",
}


def plain(title):
    program = (declarations.SAMPLE | declarations.OTHERS)[title]
    return lambda: program.declare(*map(te.placeholder, program.shapes))


def convolution(size, channels, filters, kernel, dtype="float32", **options):
    depth = channels // options.get("groups", 1)
    weight = np.ones((filters, depth, kernel, kernel), "int8" if dtype == "uint8" else dtype)
    data = te.placeholder((1, channels, size, size), dtype, "data")
    return ops.conv2d(data, te.constant(weight, "weight"), padding=kernel // 2, **options)


def feed_forward():
    x = te.placeholder((te.var("rows"), 256), name="x")
    up, down = (te.constant(np.ones(shape, "float32")) for shape in [(1024, 256), (256, 1024)])
    return ops.dense(ops.gelu(ops.dense(x, up)), down)


def bit_serial():
    data, weight = (te.placeholder(x, "uint8") for x in [(1, 28, 28, 64), (3, 3, 64, 64)])
    return ops.bitserial_conv2d(data, weight, 1, 1, 2, 1)


DECLARATIONS = {
    "product": plain("matrix product, 512 cubed"),
    "two_products": plain("two products, odd sizes"),
    "matrix_and_vector": plain("A.T @ (A @ x)"),
    "nhwc_convolution": plain("NHWC convolution and ReLU"),
    "distances": plain("squared distances"),
    "blur": plain("separable blur"),
    "harris": plain("Harris corners"),
    "filter": plain("7x7 filter"),
    "softmax": plain("softmax in four stages"),
    "layer_norm": plain("layer norm in four stages"),
    "attention": plain("attention in three steps"),
    "transposition": plain("transposition"),
    "long_sum": lambda: ops.sum(te.placeholder((10**7,))),
    "free_rows": feed_forward,
    "winograd": lambda: convolution(28, 64, 64, 3, algorithm="winograd", tile=4),
    "strided_convolution": lambda: ops.relu(convolution(56, 64, 128, 3, stride=2)),
    "depthwise": lambda: convolution(56, 96, 96, 3, groups=96),
    "int8_convolution": lambda: convolution(28, 64, 128, 3, "uint8", stride=2),
    "bit_serial": bit_serial,
    "histogram": lambda: recurrences.histogram(te.placeholder((1080, 1920), "uint8")),
    "edit_distance": lambda: recurrences.edit_distance(
        *(te.placeholder((4000,), "uint8") for _ in "ab")
    ),
    "jacobi": lambda: recurrences.jacobi(te.placeholder((2000, 2000))),
}


@pytest.mark.parametrize("machine", TARGETS)
@pytest.mark.parametrize("name", DECLARATIONS)
def test_the_schedule_is_as_it_was(name, machine, request, monkeypatch):
    # A machine that has the target's processor would otherwise use its own caches.
    monkeypatch.setattr(tedsl.Target, "cache_bytes", lambda x, at: typical_caches(x.mcpu)[at])
    with tedsl.Target(TARGETS[machine]):
        script = ops.schedule(DECLARATIONS[name]()).script()
    golden = Path(__file__).parent / "golden" / machine / f"{name}.txt"
    if request.config.getoption("--refresh-golden"):
        golden.parent.mkdir(parents=True, exist_ok=True)
        golden.write_text(script)
    assert script == golden.read_text()
