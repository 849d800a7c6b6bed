"""Random small networks against onnxruntime, for the ways in which fusion and layouts combine."""

import numpy as np
import pytest

import tedsl
from tests.frontend.graphs import Graph, assert_same, reference


def random_network(seed):
    g, rng = Graph(19), np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    batch, first = pick(1, 1, 2), (pick(3, 8, 16), pick(5, 8, 11), pick(6, 9, 17))
    shapes = {g.input("x", [batch, *first]): first}

    def window(h, w):
        k, stride = pick(1, 2, 3, 3) if min(h, w) > 2 else 1, pick(1, 1, 2)
        pads = [int(each) for each in rng.integers(0, k, 4)]
        size = [(n + pads[at] + pads[at + 2] - k) // stride + 1 for at, n in enumerate((h, w))]
        return k, size, {"kernel_shape": [k, k], "strides": [stride] * 2, "pads": pads}

    def layer(x, c, h, w):
        k, size, sliding = window(h, w)
        twin = pick(*(name for name, shape in shapes.items() if shape[1:] == (h, w)))
        match pick("conv", "conv", "conv", "pool", "join", "gate", "unary", "slice", "pad"):
            case "conv":
                filters, groups = pick((8, 1), (12, 1), (24, 1), (c, 1), (c, c))
                weight = g.weight(filters, c // groups, k, k)
                return g.Conv(x, weight, g.weight(filters), group=groups, **sliding), filters, *size
            case "pool":
                return pick(g.MaxPool, g.AveragePool)(x, **sliding), c, *size
            case "join" if shapes[twin][0] == c:
                return g.Add(x, twin), c, h, w
            case "join":
                return g.Concat(x, twin, axis=1), c + shapes[twin][0], h, w
            case "gate":
                return g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))), c, h, w
            case "slice":
                return g.Slice(x, [c // 3], [c], [1]), c - c // 3, h, w
            case "pad":
                return (
                    g.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], mode=pick("constant", "edge")),
                    c,
                    h + 1,
                    w + 2,
                )
        softmax = lambda x: g.Softmax(x, axis=pick(1, 3))
        return pick(g.Relu, g.HardSwish, softmax, lambda x: g.norm(x, c))(x), c, h, w

    x = "x"
    for _ in range(6):
        x, *shape = layer(x, *shapes[x])
        shapes[x] = tuple(shape)
    outputs = dict.fromkeys([x, pick(x, x, *list(shapes)[1:])])
    return g.model(*outputs), {"x": rng.standard_normal((batch, *first), "float32")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_network_matches_onnxruntime(seed):
    model, inputs = random_network(seed)
    assert_same(tedsl.compile_onnx(model).run(inputs), reference(model, inputs))
