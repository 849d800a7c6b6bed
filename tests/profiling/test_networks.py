import pickle

import numpy as np
import onnx.parser
import pytest

import tedsl
from tedsl.cli import main

LAYERS = """(float[batch, 64] x, float[64, 512] a, float[512, 16] b) => (float[batch, 16] y) {
    ["wide"] h = MatMul(x, a)
    ["relu"] r = Relu(h)
    ["narrow"] y = MatMul(r, b)
}"""
LOOP = """(float[4096] x, int64 n) => (float[4096] y) {
    y = Loop(n, "", x) <body = body (int64 i, bool c, float[4096] a) => (bool d, float[4096] b) {
        d = Identity(c)
        ["square"] b = Mul(a, a)
    }>
}"""


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> test {graph}')


def feed(batch):
    shapes = {"x": (batch, 64), "a": (64, 512), "b": (512, 16)}
    return {name: np.ones(shape, "float32") for name, shape in shapes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon"])
def test_a_model_is_explained_by_layer(target):
    for _ in ("built", "from the cache"):
        model = tedsl.compile_onnx(parsed(LAYERS), target)
        report = model.explain(feed(96))
        work = {each.name: each.needed_operations for each in report.stages}
        assert (work["wide"], work["narrow"]) == pytest.approx(
            (2 * 96 * 64 * 512, 2 * 96 * 512 * 16), rel=0.04
        )
        assert report.measured == (target == "llvm") and report.sizes == {"batch": 96}
    assert pickle.loads(pickle.dumps(report)).stages == report.stages
    with pytest.raises(tedsl.CallError, match="`a`"):
        model.explain(feed(96) | {"a": np.ones(3, "float32")})


def test_a_loop_has_the_work_of_all_its_steps():
    model = tedsl.compile_onnx(parsed(LOOP))
    inputs = {"x": np.ones(4096, "float32"), "n": np.array(50)}
    assert max(each.operations for each in model.explain(inputs).stages) == 50 * 4096
    assert "counted once" in str(model.explain(inputs, measure=False))


def test_the_command_prints_the_layers(tmp_path, capsys):
    onnx.save(parsed(LAYERS), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **feed(5))
    command = ["explain", str(tmp_path / "m.onnx")]
    for options, words in [
        ([], "measured"),
        (["--inputs", str(tmp_path / "in.npz")], "batch = 5"),
        (["--target", "llvm -mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a53"], "modelled"),
    ]:
        assert main([*command, *options]) == 0
        printed = capsys.readouterr().out
        assert words in printed and "wide" in printed and "narrow" in printed
