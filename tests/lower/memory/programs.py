"""Programs whose memory other compilers have reported on, each with a NumPy reference."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tedsl import te


def mapped(name, function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)), name=name)


def relu(name, x):
    return mapped(name, lambda v: te.max(v, 0.0), x)


def product(name, a, b, shape, length):
    """`a(i, k)` and `b(k, j)` are functions, so that either can be transposed."""
    k = te.reduce_axis((0, length), name="k")
    return te.compute(shape, lambda i, j: te.sum(a(i, k) * b(k, j), axis=k), name=name)


def dense(name, x, w):
    return product(name, x, w, (x.shape[0], w.shape[1]), x.shape[1])


def biased(name, x, b):
    return te.compute(x.shape, lambda i, j: x[i, j] + b[j], name=name)


def along_rows(name, reducer, x):
    k = te.reduce_axis((0, x.shape[1]), name="k")
    return te.compute(x.shape[:1], lambda i: reducer(x[i, k], axis=k), name=name)


def softmax(x):
    top = along_rows("top", te.max, x)
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]), name="powers")
    total = along_rows("total", te.sum, powers)
    return te.compute(x.shape, lambda i, j: powers[i, j] / total[i], name="softmax")


def numpy_softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def placeholders(**shapes):
    return [te.placeholder(shape, name=name) for name, shape in shapes.items()]


def mnist(fused):
    inputs = placeholders(
        image=(1, 1, 28, 28),
        w1=(10, 1, 5, 5),
        w2=(20, 10, 5, 5),
        w3=(320, 50),
        b3=(50,),
        w4=(50, 10),
        b4=(10,),
    )
    x, w1, w2, w3, b3, w4, b4 = inputs
    pairs = []
    for at, w in enumerate((w1, w2), 1):
        c, r, s, p, q = (te.reduce_axis((0, n)) for n in (w.shape[1], 5, 5, 2, 2))
        size = x.shape[2] - 4
        conv = te.compute(
            (1, w.shape[0], size, size),
            lambda n, o, i, j: te.sum(x[n, c, i + r, j + s] * w[o, c, r, s], axis=[c, r, s]),
            name=f"conv{at}",
        )
        pool = te.compute(
            (1, w.shape[0], size // 2, size // 2),
            lambda n, o, i, j: te.max(conv[n, o, 2 * i + p, 2 * j + q], axis=[p, q]),
            name=f"pool{at}",
        )
        pairs.append((conv, pool))
        x = relu(f"relu{at}", pool)
    flat = te.compute((1, 320), lambda n, i: x[n, i // 16, i // 4 % 4, i % 4], name="flat")
    hidden = relu("relu3", biased("bias3", dense("dense3", flat, w3), b3))
    out = softmax(biased("bias4", dense("dense4", hidden, w4), b4))
    s = te.create_schedule(out.op)
    for conv, pool in pairs if fused else ():
        s[conv].compute_at(s[pool], pool.op.axis[3])
    return s, [*inputs, out]


def numpy_mnist(x, w1, w2, w3, b3, w4, b4):
    for w in (w1, w2):
        x = np.einsum("ncijrs,ocrs->noij", sliding_window_view(x, (5, 5), (2, 3)), w)
        _, channels, size, _ = x.shape
        x = np.maximum(x.reshape(1, channels, size // 2, 2, size // 2, 2).max((3, 5)), 0)
    return numpy_softmax(np.maximum(x.reshape(1, 320) @ w3 + b3, 0) @ w4 + b4)


MLP = {"w1": (784, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}


def evaluation():
    x, w1, b1, w2, b2 = placeholders(x=(32, 784), **MLP)
    labels = te.placeholder((32,), "uint8", name="labels")
    hidden = relu("hidden", biased("z1", dense("p1", x, w1), b1))
    logits = biased("logits", dense("p2", hidden, w2), b2)
    p = softmax(logits)
    losses = te.compute((32,), lambda i: -te.log(p[i, labels[i]]), name="losses")
    argmax = te.comm_reducer(
        lambda a, b: (te.if_then_else(b[1] > a[1], b[0], a[0]), te.max(a[1], b[1])),
        lambda i, v: (te.const(-1, i), te.min_value(v)),
    )
    k = te.reduce_axis((0, 10), name="k")
    best, _ = te.compute((32,), lambda i: argmax((k, logits[i, k]), axis=k), name="best")
    hits = te.compute((32,), lambda i: best[i].equal(labels[i]).astype("float32"), name="hits")

    def mean(name, values):
        i = te.reduce_axis((0, 32), name="i")
        total = te.compute((), lambda: te.sum(values[i], axis=i), name=f"{name}.total")
        return te.compute((), lambda: total() / 32.0, name=name)

    outputs = [mean("loss", losses), mean("accuracy", hits)]
    return te.create_schedule([t.op for t in outputs]), [x, labels, w1, b1, w2, b2, *outputs]


def numpy_evaluation(x, labels, w1, b1, w2, b2):
    p = numpy_softmax(np.maximum(x @ w1 + b1, 0) @ w2 + b2)
    return -np.log(p[np.arange(32), labels]).mean(), (p.argmax(1) == labels).mean()


def training_step():
    """The schedule, the arguments, and the input that each output updates."""
    x, mask = placeholders(x=(32, 784), mask=(32, 128))
    labels = te.placeholder((32,), "uint8", name="labels")
    parameters = w1, b1, w2, b2 = placeholders(**MLP)
    z1 = biased("z1", dense("p1", x, w1), b1)
    hidden = mapped("dropped", lambda h, m: h * m, relu("hidden", z1), mask)
    p = softmax(biased("logits", dense("p2", hidden, w2), b2))
    dz2 = te.compute(
        (32, 10), lambda i, j: (p[i, j] - labels[i].equal(j).astype("float32")) / 32.0, name="dz2"
    )
    dh = product("dh", dz2, lambda k, j: w2[j, k], (32, 128), 10)
    dz1 = mapped("dz1", lambda d, m, z: te.if_then_else(z > 0.0, d * m, 0.0), dh, mask, z1)
    gradients = []
    for at, (a, dz) in enumerate([(x, dz1), (hidden, dz2)], 1):
        i = te.reduce_axis((0, 32), name="i")
        gradients += [
            product(f"dw{at}", lambda i, k: a[k, i], dz, (a.shape[1], dz.shape[1]), 32),
            te.compute(dz.shape[1:], lambda j: te.sum(dz[i, j], axis=i), name=f"db{at}"),
        ]
    updates = {}
    for w, g in zip(parameters, gradients, strict=True):
        m, v = (te.placeholder(w.shape, name=f"{w.name}.{each}") for each in "mv")
        new_m = mapped(f"{m.name}.new", lambda m, g: 0.9 * m + 0.1 * g, m, g)
        new_v = mapped(f"{v.name}.new", lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        step = lambda w, m, v: w - 0.001 * m / (te.sqrt(v) + 1e-8)
        updates |= {mapped(f"{w.name}.new", step, w, new_m, new_v): w, new_m: m, new_v: v}
    s = te.create_schedule([each.op for each in updates])
    return s, [x, labels, mask, *updates.values(), *updates], updates


def numpy_training_step(x, labels, mask, *state):
    w1, b1, w2, b2 = state[::3]
    z1 = x @ w1 + b1
    hidden = np.maximum(z1, 0) * mask
    dz2 = (numpy_softmax(hidden @ w2 + b2) - np.eye(10)[labels]) / 32
    dz1 = (dz2 @ w2.T) * mask * (z1 > 0)
    results = []
    for at, g in enumerate([x.T @ dz1, dz1.sum(0), hidden.T @ dz2, dz2.sum(0)]):
        w, m, v = state[3 * at : 3 * at + 3]
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        results += [w - 0.001 * m / (np.sqrt(v) + 1e-8), m, v]
    return results
