"""Random chains of the stages that people write, at any sizes and in any spelling.

A layer takes the `spelling`, a matrix, and the size of any new dimension, and gives a matrix.
"""

from tedsl import te


def over(extent):
    return te.reduce_axis((0, extent), "k")


def product(spelling, x, size):
    w, k = spelling.operand(x.shape[1], size), over(x.shape[1])
    return te.compute((x.shape[0], size), lambda i, j: te.sum(x[i, k] * w[k, j], k), "product")


def dense(spelling, x, size):
    w, k = spelling.operand(size, x.shape[1]), over(x.shape[1])
    sums = te.compute((x.shape[0], size), lambda i, j: te.sum(x[i, k] * w[j, k], k), "dense")
    bias = spelling.operand(size)
    return spelling.stage(sums.shape, lambda i, j: te.max(sums[i, j] + bias[j], 0), "relu")


def distances(spelling, x, size):
    w, k = spelling.operand(size, x.shape[1]), over(x.shape[1])
    square = lambda i, j: te.sum((x[i, k] - w[j, k]) * (x[i, k] - w[j, k]), k)
    return te.compute((x.shape[0], size), square, "distances")


def softmax(spelling, x, _):
    a, b = over(x.shape[1]), over(x.shape[1])
    peak = te.compute(x.shape[:1], lambda i: te.max(x[i, a], a), "peak")
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]), "powers")
    total = te.compute(x.shape[:1], lambda i: te.sum(powers[i, b], b), "total")
    return spelling.stage(x.shape, lambda i, j: powers[i, j] / total[i], "softmax")


def norm(spelling, x, _):
    k, gain = over(x.shape[1]), spelling.operand(x.shape[1])
    squares = te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    return spelling.stage(
        x.shape, lambda i, j: x[i, j] * te.rsqrt(squares[i] + 1) * gain[j], "norm"
    )


def centred(spelling, x, _):
    k = over(x.shape[0])
    total = te.compute(x.shape[1:], lambda j: te.sum(x[k, j], k), "columns")
    return spelling.stage(x.shape, lambda i, j: x[i, j] - total[j] / 64, "centred")


def gated(spelling, x, _):
    gate = spelling.operand(*x.shape)
    return spelling.stage(x.shape, lambda i, j: x[i, j] * te.tanh(gate[i, j]), "gated")


def residual(spelling, x, _):
    other = spelling.operand(*x.shape)
    return spelling.stage(x.shape, lambda i, j: x[i, j] * 0.5 + other[i, j], "residual")


def padded(x):
    rows, columns = x.shape
    is_inside = lambda i, j: te.all(i >= 1, i <= rows, j >= 1, j <= columns)
    element = lambda i, j: te.if_then_else(is_inside(i, j), x[i - 1, j - 1], 0.0)
    return te.compute((rows + 2, columns + 2), element, "padded")


def blur(spelling, x, _):
    wide = padded(x)
    across = lambda i, j: wide[i, j] + wide[i, j + 1] + wide[i, j + 2]
    rows = te.compute((wide.shape[0], x.shape[1]), across, "across")
    return spelling.stage(
        x.shape, lambda i, j: rows[i, j] + rows[i + 1, j] + rows[i + 2, j], "blur"
    )


def filtered(spelling, x, _):
    wide, taps, r, c = padded(x), spelling.operand(3, 3), over(3), over(3)
    return te.compute(
        x.shape, lambda i, j: te.sum(wide[i + r, j + c] * taps[r, c], [r, c]), "filter"
    )


def causal_convolution(spelling, x, size):
    """Along the columns, with a row for each channel."""
    channels, length = x.shape
    late = lambda c, t: te.if_then_else(t >= 2, x[c, t - 2], 0.0)
    wide, w = te.compute((channels, length + 2), late, "late"), spelling.operand(size, channels, 3)
    c, r = over(channels), over(3)
    return te.compute(
        (size, length), lambda o, t: te.sum(wide[c, t + r] * w[o, c, r], [c, r]), "conv"
    )


def attention(spelling, x, size):
    scores = product(spelling, x, size)
    return product(spelling, softmax(spelling, scores, size), x.shape[1])


LAYERS = [product, dense, distances, causal_convolution, attention] * 2
LAYERS += [softmax, norm, centred, gated, residual, blur, filtered]


def random_layers(random):
    return random.choices(LAYERS, k=random.choice([1, 1, 2, 2, 3]))


def declare(layers, spelling):
    """The outputs. The input is `m` by `k`, and each new dimension is `n`."""
    x = spelling.operand(spelling.size("m"), spelling.size("k"))
    for layer in layers:
        x = spelling.between(layer(spelling, x, spelling.size("n")))
    return spelling.results(x)
