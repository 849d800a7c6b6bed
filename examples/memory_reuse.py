"""Where intermediates live: a small convolutional network, then a training step with Adam.

Every operator is a plain `te.compute` and nothing is scheduled. The planner finds the views, the
in-place updates, the order of stages and the offsets by itself.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tedsl
from tedsl import te

rng = np.random.default_rng(0)


def placeholders(**shapes):
    return [te.placeholder(shape, name=name) for name, shape in shapes.items()]


def samples(tensors):
    return [rng.normal(0, 0.2, each.shape).astype("float32") for each in tensors]


def elementwise(name, function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)), name=name)


def relu(name, x):
    return elementwise(name, lambda value: te.max(value, 0.0), x)


def summed(name, shape, length, term):
    k = te.reduce_axis((0, length), name="k")
    return te.compute(shape, lambda *i: te.sum(term(*i, k), axis=k), name=name)


def linear(name, x, w, b):
    shape = (x.shape[0], w.shape[1])
    product = summed(f"{name}.product", shape, x.shape[1], lambda i, j, k: x[i, k] * w[k, j])
    return te.compute(shape, lambda i, j: product[i, j] + b[j], name=name)


def softmax(x):
    k = te.reduce_axis((0, x.shape[1]), name="k")
    top = te.compute(x.shape[:1], lambda i: te.max(x[i, k], axis=k), name="top")
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]), name="powers")
    total = summed("total", x.shape[:1], x.shape[1], lambda i, k: powers[i, k])
    return te.compute(x.shape, lambda i, j: powers[i, j] / total[i], name="softmax")


def numpy_softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


# The network: two rounds of convolution, pooling and ReLU, then two dense layers.
inputs = placeholders(image=(1, 1, 28, 28), w1=(10, 1, 5, 5), w2=(20, 10, 5, 5))
inputs += placeholders(w3=(320, 50), b3=(50,), w4=(50, 10), b4=(10,))
x, w1, w2, w3, b3, w4, b4 = inputs
pool_of = {}
for layer, w in enumerate((w1, w2), 1):
    c, r, s, p, q = (te.reduce_axis((0, n)) for n in (w.shape[1], 5, 5, 2, 2))
    size = x.shape[2] - 4
    conv = te.compute(
        (1, w.shape[0], size, size),
        lambda n, o, i, j: te.sum(x[n, c, i + r, j + s] * w[o, c, r, s], axis=[c, r, s]),
        name=f"conv{layer}",
    )
    pool_of[conv] = te.compute(
        (1, w.shape[0], size // 2, size // 2),
        lambda n, o, i, j: te.max(conv[n, o, 2 * i + p, 2 * j + q], axis=[p, q]),
        name=f"pool{layer}",
    )
    x = relu(f"relu{layer}", pool_of[conv])
flat = te.compute((1, 320), lambda n, i: x[n, i // 16, i // 4 % 4, i % 4], name="flat")
scores = softmax(linear("dense4", relu("relu3", linear("dense3", flat, w3, b3)), w4, b4))

arrays = samples(inputs)
x, w1, w2, w3, b3, w4, b4 = arrays
for w in (w1, w2):
    x = np.einsum("ncijrs,ocrs->noij", sliding_window_view(x, (5, 5), (2, 3)), w)
    x = np.maximum(sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2].max((4, 5)), 0)
expected = numpy_softmax(np.maximum(x.reshape(1, 320) @ w3 + b3, 0) @ w4 + b4)

schedule = te.create_schedule(scores.op)
network = tedsl.build(schedule, [*inputs, scores])
np.testing.assert_allclose(network(*arrays), expected, atol=1e-5)
print(f"== The network ==\n{network.memory}\n")

# The peak is the first convolution's result. Computed inside its pool, it is never whole.
for conv, pool in pool_of.items():
    schedule[conv].compute_at(schedule[pool], pool.op.axis[3])
network = tedsl.build(schedule, [*inputs, scores])
np.testing.assert_allclose(network(*arrays), expected, atol=1e-5)
print(f"With each convolution inside its pool, the arena is {network.memory.workspace_bytes:,}.\n")

# The training step of a two-layer perceptron with dropout: forward, backward, then Adam.
x, mask = placeholders(x=(32, 784), mask=(32, 128))
labels = te.placeholder((32,), "uint8", name="labels")
w1, b1, w2, b2 = parameters = placeholders(w1=(784, 128), b1=(128,), w2=(128, 10), b2=(10,))
z1 = linear("z1", x, w1, b1)
hidden = elementwise("dropped", lambda h, keep: h * keep, relu("hidden", z1), mask)
p = softmax(linear("z2", hidden, w2, b2))
dz2 = te.compute(
    (32, 10), lambda i, j: (p[i, j] - labels[i].equal(j).astype("float32")) / 32.0, name="dz2"
)
dh = summed("dh", (32, 128), 10, lambda i, j, k: dz2[i, k] * w2[j, k])
dz1 = elementwise("dz1", lambda d, keep, z: te.if_then_else(z > 0.0, d * keep, 0.0), dh, mask, z1)
gradients = [
    summed("dw1", w1.shape, 32, lambda i, j, k: x[k, i] * dz1[k, j]),
    summed("db1", b1.shape, 32, lambda j, k: dz1[k, j]),
    summed("dw2", w2.shape, 32, lambda i, j, k: hidden[k, i] * dz2[k, j]),
    summed("db2", b2.shape, 32, lambda j, k: dz2[k, j]),
]
replaces = {}
for w, g in zip(parameters, gradients, strict=True):
    m, v = (te.placeholder(w.shape, name=f"{w.name}.{moment}") for moment in "mv")
    new_m = elementwise(f"new.{m.name}", lambda m, g: 0.9 * m + 0.1 * g, m, g)
    new_v = elementwise(f"new.{v.name}", lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
    descend = lambda w, m, v: w - 0.001 * m / (te.sqrt(v) + 1e-8)
    replaces |= {elementwise(f"new.{w.name}", descend, w, new_m, new_v): w, new_m: m, new_v: v}
schedule = te.create_schedule([each.op for each in replaces])
arguments = [x, labels, mask, *replaces.values(), *replaces]

x, labels = rng.random((32, 784), "float32"), rng.integers(0, 10, 32, "uint8")
mask = (rng.random((32, 128)) < 0.8).astype("float32")
state = samples(replaces.values())
state[2::3] = [np.abs(v) + 0.01 for v in state[2::3]]
w1, b1, w2, b2 = state[::3]
z1 = x @ w1 + b1
hidden = np.maximum(z1, 0) * mask
dz2 = (numpy_softmax(hidden @ w2 + b2) - np.eye(10)[labels]) / 32
dz1 = (dz2 @ w2.T) * mask * (z1 > 0)
expected = []
for at, g in enumerate([x.T @ dz1, dz1.sum(0), hidden.T @ dz2, dz2.sum(0)]):
    w, m, v = state[3 * at : 3 * at + 3]
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    expected += [w - 0.001 * m / (np.sqrt(v) + 1e-8), m, v]

# With separate outputs, every temporary fits in an output that is not yet written.
step = tedsl.build(schedule, arguments)
for actual, wanted in zip(step(x, labels, mask, *state), expected, strict=True):
    np.testing.assert_allclose(actual, wanted, atol=1e-5)
print(f"== The training step ==\n{step.memory}\n")

# Donated, the state is updated where it lies, which takes less in all.
step = tedsl.build(schedule, arguments, donate=replaces)
step(x, labels, mask, *state)
for actual, wanted in zip(state, expected, strict=True):
    np.testing.assert_allclose(actual, wanted, atol=1e-5)
print(f"== The training step, with its state donated ==\n{step.memory}")
