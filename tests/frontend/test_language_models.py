"""The operators that onnxruntime's optimiser, quantiser and model builder write, against it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tedsl
from tests.frontend.graphs import Graph, check, reference

OWN = {"domain": "com.microsoft"}
# Earlier versions lack these forms, and make a window one position longer.
RECENT = pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.22."), reason="needs a later onnxruntime as its reference"
)


def normal(g, *shape):
    return g.rng.standard_normal(shape).astype("float32")


def octets(g, *shape):
    return g.rng.integers(0, 256, shape).astype("uint8")


@pytest.mark.parametrize(
    ("bits", "block", "depth", "width", "zero", "level"),
    [
        (4, 32, 96, 40, None, 0),
        (4, 32, 96, 64, None, 4),
        (4, 16, 70, 7, "packed", 0),
        (4, 64, 192, 35, "packed", 4),
        (4, 32, 64, 16, "float", 0),
        (8, 32, 96, 48, "packed", 4),
        pytest.param(2, 32, 128, 32, None, 0, marks=RECENT),
    ],
)
def test_mat_mul_n_bits(bits, block, depth, width, zero, level):
    g, count = Graph(), -(-depth // block)
    zeros = {
        None: "",
        "packed": octets(g, width, -(-count * bits // 8)),
        "float": normal(g, width, count) + 8,
    }
    operands = octets(g, width, count, block * bits // 8), normal(g, width * count) / 2**bits / 8
    settings = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": level}
    x = g.input("x", [1, "rows", depth])
    y = g.MatMulNBits(x, *operands, zeros[zero], "", normal(g, width), **settings, **OWN)
    samples = [{"x": normal(g, 1, rows, depth)} for rows in (1, 3, 21)]
    check(g, y, *samples, tolerance=2e-2 if level else 1e-4)


@pytest.mark.parametrize("kind", ["uint8", "int4", "uint4"])
@pytest.mark.parametrize("has_zero", [False, pytest.param(True, marks=RECENT)])
def test_gather_block_quantized(kind, has_zero):
    g = Graph(21)

    def levels(name, *shape):
        packed = octets(g, shape[0], shape[1] // 2)
        if kind == "uint8":
            return packed
        code = getattr(onnx.TensorProto, kind.upper())
        g.initialisers.append(helper.make_tensor(name, code, shape, packed.tobytes(), raw=True))
        return name

    zero = [levels("zero", 9, 4)] if has_zero else []
    operands = levels("data", 9, 64), g.input("ids", [2, "n"], "int64"), normal(g, 9, 4), *zero
    y = g.GatherBlockQuantized(*operands, block_size=16, **OWN)
    check(g, y, {"ids": g.rng.integers(-9, 9, (2, 5))})


def tables(half):
    angles = np.arange(64)[:, None] * 0.7 ** np.arange(half)
    return np.cos(angles).astype("float32"), np.sin(angles).astype("float32")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.4, "is_packed": True},
        pytest.param({"local_window_size": 3, "softcap": 2.0}, marks=RECENT),
        {"smooth_softmax": 1},
    ],
    ids=str,
)
@pytest.mark.slow
def test_group_query_attention(settings):
    g, settings = Graph(), dict(settings)
    widths = {"q": 128} if settings.pop("is_packed", False) else {"q": 64, "k": 32, "v": 32}
    new = [g.input(name, ["batch", "new", width]) for name, width in widths.items()]
    past = [g.input(name, ["batch", 2, "past", 16]) for name in ("keys", "values")]
    lengths = g.input("lasts", ["batch"], "int32"), g.input("total", [], "int32")
    operands = *[*new, "", ""][:3], *past, *lengths, *(tables(8) if "do_rotary" in settings else ())
    y = g.GroupQueryAttention(*operands, num_heads=4, kv_num_heads=2, outputs=3, **settings, **OWN)

    def sample(lasts, count, before):
        inputs = {name: normal(g, len(lasts), count, width) for name, width in widths.items()}
        inputs |= {name: normal(g, len(lasts), 2, before, 16) for name in past}
        return inputs | {"lasts": np.int32(lasts), "total": np.array(before + count, "int32")}

    check(g, y, sample([4, 4], 5, 0), sample([7, 3], 1, 7), sample([8], 3, 6))


@pytest.mark.parametrize("mask", [None, "lengths", "flags"])
@pytest.mark.parametrize("has_past", [False, True])
def test_multi_head_attention(mask, has_past):
    g, total = Graph(), 5 + 3 * has_past
    inputs = {name: normal(g, 2, 5, 24) for name in "qkv"} | {"bias": normal(g, 1, 3, 5, total)}
    if mask:
        lengths = np.int32([total, 4])
        inputs["mask"] = (
            lengths if mask == "lengths" else np.int32(np.arange(total) < lengths[:, None])
        )
    if has_past:
        inputs |= {name: normal(g, 2, 3, 3, 8) for name in ("keys", "values")}
    for name, array in inputs.items():
        g.input(name, array.shape, array.dtype)
    rest = (each if each in inputs else "" for each in ("mask", "bias", "keys", "values"))
    settings = {"num_heads": 3, "unidirectional": int(has_past), "outputs": 1 + 2 * has_past}
    check(g, g.MultiHeadAttention(*"qkv", normal(g, 72), *rest, **settings, **OWN), inputs)


@pytest.mark.slow
def test_attention_with_its_embedding():
    g = Graph()
    ids, kinds, mask = (g.input(name, [2, "n"], "int32") for name in ("ids", "kinds", "mask"))
    rows = (normal(g, count, 24) for count in (11, 9, 2))
    x, lengths = g.EmbedLayerNormalization(
        ids, kinds, *rows, *normal(g, 2, 24), mask, outputs=2, **OWN
    )
    y = g.Attention(x, g.weight(24, 72), normal(g, 72), lengths, num_heads=3, **OWN)
    numbers = g.rng.integers(0, 11, (2, 6)), g.rng.integers(0, 2, (2, 6)), np.arange(6) < [[6], [4]]
    check(g, [y, lengths], dict(zip((ids, kinds, mask), map(np.int32, numbers), strict=True)))


@pytest.mark.parametrize(
    ("shape", "settings", "ids"),
    [
        ((2, 3, 32), {}, [[0, 5, 2], [9, 1, 1]]),
        ((2, 4, 3, 8), {"interleaved": 1}, [7]),
        ((2, 3, 32), {"num_heads": 2, "rotary_embedding_dim": 8}, [4]),
    ],
)
def test_rotary_embedding(shape, settings, ids):
    g = Graph()
    operands = g.input("x", shape), g.input("ids", np.shape(ids), "int64"), *tables(4)
    y = g.RotaryEmbedding(*operands, **settings, **OWN)
    check(g, y, {"x": normal(g, *shape), "ids": np.int64(ids)})


def test_fused_norms_activations_and_products():
    g = Graph()
    x, skip = (g.input(name, [2, "n", 12]) for name in ("x", "skip"))
    gain, shift, bias = normal(g, 3, 12)
    plain = g.SkipLayerNormalization(x, skip, gain, shift, bias, outputs=4, **OWN)
    simple = g.SkipSimplifiedLayerNormalization(x, skip, gain, bias, outputs=4, **OWN)
    outputs = [
        *plain[::3],
        *simple[::3],
        g.SimplifiedLayerNormalization(x, gain, epsilon=1e-3),
        *(getattr(g, kind)(x, bias, **OWN) for kind in ("FastGelu", "BiasGelu")),
        *(getattr(g, kind)(x, **OWN) for kind in ("FastGelu", "Gelu", "QuickGelu")),
        g.FusedMatMul(x, skip, transB=1, alpha=0.5, **OWN),
        g.FusedMatMul(x, skip, transA=1, transBatchA=1, transBatchB=1, **OWN),
    ]
    check(g, outputs, {"x": normal(g, 2, 5, 12), "skip": normal(g, 2, 5, 12)})


def perceptron():
    g = Graph()
    x = g.Relu(g.MatMul(g.input("x", ["rows", 100]), g.weight(48, 100).T))
    return g, g.model(g.Gemm(x, g.weight(10, 48), g.weight(10), transB=1, output="y"))


def test_four_bit_model_runs_in_both_and_stays_near_the_floats():
    g, model = perceptron()
    small, inputs = tedsl.quantize_onnx(model, bits=4), {"x": normal(g, 9, 100)}
    assert [each.op_type for each in small.graph.node] == ["MatMulNBits", "Relu", "MatMulNBits"]
    ours, exact = tedsl.compile_onnx(small).run(inputs)["y"], reference(model, inputs)["y"]
    np.testing.assert_allclose(ours, reference(small, inputs)["y"], atol=0.02)
    assert np.linalg.norm(ours - exact) < 0.15 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("precision", "target", "instruction"),
    [
        ("bfloat16", "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4", "vdpbf16ps"),
        ("bfloat16", "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v2", "bf"),
        ("float16", "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v2", "fmlal"),
    ],
)
def test_precision_is_asked_for_and_uses_the_narrow_instruction(precision, target, instruction):
    g, model = perceptron()
    code = lambda **options: tedsl.compile_onnx(model, target, **options).kernel.get_source("asm")
    assert f"\t{instruction}" in code(precision=precision)
    assert f"\t{instruction}" not in code().replace("\tbfi", "").replace("\tbfx", "")
    inputs = {"x": normal(g, 9, 100)}
    result = tedsl.compile_onnx(model, precision=precision).run(inputs)["y"]
    np.testing.assert_allclose(result, reference(model, inputs)["y"], atol=0.03, strict=True)
