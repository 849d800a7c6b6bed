"""The operators that a random graph is made of. Each adds a node after `x`, or returns None."""

import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import np_dtype_to_tensor_dtype

sigmoid = lambda x: np.exp(-np.logaddexp(0, -x))
erf = np.vectorize(math.erf, otypes="d")
FLOAT_FUNCTIONS = {
    "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh,
    "Atan": np.arctan, "Atanh": np.arctanh, "Cos": np.cos, "Cosh": np.cosh, "Erf": erf,
    "Exp": np.exp, "Log": np.log, "Reciprocal": np.reciprocal, "Sigmoid": sigmoid, "Sin": np.sin,
    "Sinh": np.sinh, "Sqrt": np.sqrt, "Tan": np.tan, "Tanh": np.tanh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "LeakyRelu": lambda x: np.where(x < 0, float(np.float32(0.01)) * x, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
}  # fmt: skip
CANCELLING = {
    "Gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
ROUNDINGS = {
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.rint,
    "Relu": lambda x: np.maximum(x, 0),
}


def unary(p, x):
    if not x.is_float or p.rng.random() < 0.25:
        exact = {"Abs": np.abs, "Sign": np.sign} | (
            {"Neg": np.negative} if x.dtype.kind != "u" else {}
        )
        exact |= ROUNDINGS if x.is_float else {"BitwiseNot": np.invert}
        kind = p.pick(*exact)
        return p.add(kind, [x], exact[kind])
    kind = p.pick(*FLOAT_FUNCTIONS, *CANCELLING)
    return p.add(
        kind, [x], (FLOAT_FUNCTIONS | CANCELLING)[kind], np.abs if kind in CANCELLING else True
    )


def _partner(p, x):
    shape = [size if p.rng.random() < 0.7 else 1 for size in x.shape][p.pick(0, 0, 1, x.ndim) :]
    return p.operand(shape, x.dtype)


def binary(p, x):
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
    functions |= {"Max": np.maximum, "Min": np.minimum}
    functions |= (
        {"Div": np.divide, "Pow": np.power} if x.is_float else {"BitwiseXor": np.bitwise_xor}
    )
    kind = p.pick(*functions)
    return p.add(kind, [x, _partner(p, x)], functions[kind], kind not in ("Max", "Min") or None)


def integer_division(p, x):
    if x.is_float:
        return None
    divisor = p.constant(np.array(p.pick(2, 7, 100), x.dtype))
    kind, meaning, attributes = p.pick(
        ("Div", lambda a, b: (a - np.fmod(a, b)) // b, {}),
        ("Mod", np.mod, {}),
        ("Mod", np.fmod, {"fmod": 1}),
    )
    if x.dtype in ("int32", "int64") and p.pick(True, False):
        return p.add("Pow", [x, p.constant(np.array(p.pick(2, 3, 13), x.dtype))], np.power)
    return p.add(kind, [x, divisor], meaning, **attributes)


def where(p, x):
    tests = {"Less": np.less, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}
    kind, other = p.pick(*tests), _partner(p, x)
    test = p.add(kind, [x, other], tests[kind], dtype="bool")
    return p.add("Where", [test, x, _partner(p, x)], np.where, dtype=x.dtype)


def cast(p, x):
    names = ["float16", "float32", "float64"] + (
        [] if x.is_float else ["int8", "uint8", "int32", "int64"]
    )
    dtype = np.dtype(p.pick(*names))
    return p.add("Cast", [x], np.asarray, dtype=dtype, to=np_dtype_to_tensor_dtype(dtype))


def large_halves(p, x):
    """Values that float16 cannot hold, from which later nodes return to its range."""
    if x.dtype != "float16":
        return None
    large = p.add("Mul", [x, p.constant(np.float16(p.pick(300, 60_000)))], np.multiply, True)
    squares = p.add("Mul", [large, large], np.multiply, True)
    middle = p.pick(reduction, movement, running_sum, product)(p, squares) or squares
    return p.add("Sqrt", [middle], np.sqrt, True) if p.pick(True, False) else unary(p, middle)


def _axes(p, x):
    longest = int(np.argmax(x.shape))
    return tuple({p.pick(longest, *range(x.ndim)) for _ in range(p.pick(1, 1, 2))})


def _exact_mean(a, axis, keepdims):
    count = math.prod(a.shape[at] for at in axis)
    totals = np.asarray(a.astype(object).sum(axis, keepdims=keepdims), object)
    return np.vectorize(lambda total: math.trunc(Fraction(total, count)), otypes=[a.dtype])(totals)


def _sum(a, axis, keepdims=True):
    """NumPy's own sum is as accurate as is wanted only along the last axis."""
    wide = a.astype(np.longdouble) if a.dtype.kind == "f" else a
    return wide.sum(axis, keepdims=keepdims).astype(a.dtype)


def _mean(a, axis, keepdims=True):
    return a.astype(np.longdouble).mean(axis, keepdims=keepdims).astype(a.dtype)


def reduction(p, x):
    if not x.ndim or x.dtype.itemsize == 1:
        return None
    axes, keeps = _axes(p, x), p.pick(0, 1)
    over = lambda function, term=lambda a: a: (
        lambda a: function(term(a), axis=axes, keepdims=bool(keeps))
    )
    options = {
        "ReduceSum": (over(_sum), over(_sum, np.abs)),
        "ReduceL1": (over(_sum, np.abs), True),
        "ReduceSumSquare": (over(_sum, np.square), True),
        "ReduceMax": (over(np.max), None),
        "ReduceMin": (over(np.min), None),
        "ReduceMean": (over(_mean if x.is_float else _exact_mean), over(_mean, np.abs)),
    }
    kind = p.pick(*options)
    return p.add(kind, [x], *options[kind], settings=[list(axes)], keepdims=keeps)


def running_sum(p, x):
    if not x.ndim or x.dtype.itemsize == 1:
        return None
    axis = _axes(p, x)[0]
    meaning = lambda a: np.cumsum(a, axis, np.longdouble if x.is_float else a.dtype).astype(a.dtype)
    return p.add("CumSum", [x], meaning, lambda a: meaning(np.abs(a)), [np.int64(axis)])


def ordering(p, x):
    if not x.ndim:
        return None
    axis = _axes(p, x)[0]
    kind, meaning = p.pick(("ArgMax", np.argmax), ("ArgMin", np.argmin))
    return p.add(kind, [x], lambda a: meaning(a, axis, keepdims=True), dtype="int64", axis=axis)


def softmax(p, x):
    if not x.is_float or not x.ndim:
        return None
    axis = _axes(p, x)[0]
    shifted = lambda a: a - a.max(axis, keepdims=True)
    logarithm = lambda a: shifted(a) - np.log(_sum(np.exp(shifted(a)), axis))
    if p.pick(True, False):
        return p.add("LogSoftmax", [x], logarithm, lambda a: 1 + np.abs(logarithm(a)), axis=axis)
    terms = lambda a: np.exp(logarithm(a)) * (2 + np.minimum(np.abs(shifted(a)), 1000))
    return p.add("Softmax", [x], lambda a: np.exp(logarithm(a)), terms, axis=axis)


def norm(p, x):
    if not x.is_float or not x.ndim:
        return None
    first = 2 if x.ndim > 2 and p.pick(True, False) else p.pick(*range(x.ndim))
    axes, epsilon = tuple(range(first, x.ndim)), float(np.float32(p.pick(1e-5, 1e-12)))
    is_constant = lambda a: (
        (a.max(axes, keepdims=True) == a.min(axes, keepdims=True)) & np.isfinite(a)
    )
    centred = lambda a: np.where(is_constant(a), 0, a - _mean(a, axes))
    spread = lambda a: np.sqrt(_mean(centred(a) ** 2, axes) + epsilon)

    def terms(a):
        squares = _sum(centred(a) ** 2, axes)
        overflows = squares > np.finfo(np.promote_types(x.dtype, "float32")).max
        size = np.where(is_constant(a), 0, (np.abs(a) + _mean(np.abs(a), axes)) / spread(a))
        return np.where(overflows, np.inf, size)

    meaning = lambda a: centred(a) / spread(a)
    if first == 2 and p.pick(True, False):
        affine = [np.ones(x.shape[1], x.dtype), np.zeros(x.shape[1], x.dtype)]
        return p.add("InstanceNormalization", [x], meaning, terms, affine, epsilon=epsilon)
    ones = [np.ones(x.shape[first:], x.dtype)]
    return p.add("LayerNormalization", [x], meaning, terms, ones, axis=first, epsilon=epsilon)


def _absolute(meaning, slack=1):
    return lambda *arrays: slack * meaning(*map(np.abs, arrays))


def product(p, x):
    if not x.ndim or x.dtype.itemsize == 1:
        return None
    batch = x.shape[:-2] if p.pick(True, False) else ()
    other = p.operand((*batch, x.shape[-1], p.pick(1, 3, 17) if x.shape[-1] < 2000 else 2), x.dtype)
    wide = lambda a: a.astype(np.longdouble) if x.is_float else a
    meaning = lambda a, b: (wide(a) @ wide(b)).astype(a.dtype)
    return p.add("MatMul", [x, other], meaning, _absolute(meaning, 2))


def _windows(p, x):
    kernel = [min(p.pick(1, 2, 3, 3), size) for size in x.shape[2:]]
    strides = [p.pick(1, 1, 2) for _ in kernel]
    pads = [int(p.rng.integers(size)) for size in kernel * 2]

    def view(a, fill):
        widths = [(0, 0), (0, 0), *zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)]
        windows = sliding_window_view(
            np.pad(a, widths, constant_values=fill), kernel, range(2, a.ndim)
        )
        windows = windows[
            (slice(None), slice(None), *(slice(None, None, each) for each in strides))
        ]
        return windows.reshape(*windows.shape[: a.ndim], -1)

    return view, {"kernel_shape": kernel, "strides": strides, "pads": pads}


def convolution(p, x):
    if not x.is_float or x.ndim < 3 or x.shape[1] > 100:
        return None
    view, attributes = _windows(p, x)
    groups = p.pick(1, 1, x.shape[1])
    shape = (groups * p.pick(1, 4 if groups == 1 else 1, 9), x.shape[1] // groups)
    weight = p.constant(p.ordinary((*shape, *attributes["kernel_shape"]), x.dtype))

    def meaning(a, w):
        windows = view(a, 0)
        grouped = windows.reshape(len(a), groups, -1, *windows.shape[2:])
        filters = w.reshape(groups, -1, shape[1], windows.shape[-1])
        return np.einsum("ngc...k,gfck->ngf...", grouped, filters).reshape(
            len(a), -1, *windows.shape[2:-1]
        )

    return p.add("Conv", [x, weight], meaning, _absolute(meaning, 4), group=groups, **attributes)


def pool(p, x):
    if not x.is_float or x.ndim < 3:
        return None
    view, attributes = _windows(p, x)
    axes = tuple(range(2, x.ndim))
    match p.pick("max", "mean", "global", "global"):
        case "max":
            return p.add("MaxPool", [x], lambda a: view(a, -np.inf).max(-1), **attributes)
        case "mean":
            total = lambda a: view(a, 0).sum(-1)
            meaning = lambda a: total(a) / total(np.ones_like(a))
            return p.add("AveragePool", [x], meaning, _absolute(total), **attributes)
    limit = np.finfo(np.promote_types(x.dtype, "float32")).max
    terms = lambda a: np.where(_sum(np.abs(a), axes) > limit, np.inf, _mean(np.abs(a), axes))
    return p.add("GlobalAveragePool", [x], lambda a: _mean(a, axes), terms)


def movement(p, x):
    if not x.ndim:
        return p.add("Unsqueeze", [x], lambda a: a[None], settings=[[0]])
    axis = p.pick(*range(x.ndim))
    size, along = x.shape[axis], lambda index: (slice(None),) * axis + (index,)
    match p.pick("transpose", "flatten", "slice", "concat", "pad", "gather", "tile", "resize"):
        case "transpose":
            order = p.rng.permutation(x.ndim).tolist()
            return p.add("Transpose", [x], lambda a: a.transpose(order), perm=order)
        case "flatten":
            shape = [*x.shape[:axis], -1]
            return p.add("Reshape", [x], lambda a: a.reshape(shape), settings=[[0] * axis + [-1]])
        case "slice":
            run = p.pick((size // 2, 2**62, 1), (0, 2**62, 2), (-1, -(2**62), -1), (-size, 7, 3))
            settings = [[run[0]], [run[1]], [axis], [run[2]]]
            return p.add("Slice", [x], lambda a: a[along(slice(*run))], settings=settings)
        case "concat":
            other = p.operand(x.shape, x.dtype)
            return p.add("Concat", [x, other], lambda *a: np.concatenate(a, axis), axis=axis)
        case "pad":
            mode, sides = (
                p.pick("constant", "edge", "reflect", "wrap"),
                [min(2, size - 1), min(1, size - 1)],
            )
            widths = [sides if at == axis else (0, 0) for at in range(x.ndim)]
            return p.add(
                "Pad",
                [x],
                lambda a: np.pad(a, widths, mode),
                settings=[sides, "", [axis]],
                mode=mode,
            )
        case "gather":
            indices = p.rng.integers(-size, size, p.pick((), (3,)))
            return p.add(
                "Gather", [x], lambda a: a.take(indices, axis), settings=[indices], axis=axis
            )
        case "tile":
            repeats = [2 if at == axis else 1 for at in range(x.ndim)]
            return p.add("Tile", [x], lambda a: np.tile(a, repeats), settings=[repeats])
    scales = np.float32([2 if at == axis else 1 for at in range(x.ndim)])
    return p.add("Resize", [x], lambda a: a.repeat(2, axis), settings=["", scales])


def quantized_product(p, x):
    """A QDQ layer, whose bias may be at the limit of int32."""
    if x.dtype not in ("uint8", "int8") or x.ndim != 2:
        return None

    def dequantized(levels, scale, zero):
        meaning = lambda a: (a.astype("float64") - zero) * scale
        settings = [np.float32(scale), np.array(zero, levels.dtype)]
        return p.add("DequantizeLinear", [levels], meaning, True, settings, "float32")

    data = dequantized(x, 2.0**-4, p.pick(0, 3, 127))
    levels = p.rng.integers(0, 256, (x.shape[1], 5)).astype(p.pick("int8", "uint8"))
    weight = dequantized(p.constant(levels), 2.0**-6, p.pick(0, 100))
    bias = dequantized(p.constant(p.extreme((5,), np.dtype("int32"))), 2.0**-10, 0)
    meaning = lambda a, w, b: a @ w + b
    return p.add("Gemm", [data, weight, bias], meaning, _absolute(meaning, 2))


MOVES = (
    unary, unary, binary, binary, integer_division, where, cast, reduction, reduction, running_sum,
    ordering, softmax, norm, product, convolution, pool, movement, movement, movement,
    quantized_product, quantized_product, large_halves, large_halves, large_halves,
)  # fmt: skip
