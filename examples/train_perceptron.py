"""Trains a 784-128-10 perceptron with Adam. One kernel is a whole step, gradients included."""

import numpy as np

import tedsl
from tedsl import ops, te

BATCH, SHAPES = 32, [(784, 128), (128,), (128, 10), (10,)]


def logits(x, w1, b1, w2, b2):
    return ops.relu(x @ w1 + b1) @ w2 + b2


x, labels = te.placeholder((BATCH, 784), name="x"), te.placeholder((BATCH,), "int64", "labels")
weights, means, squares = ([te.placeholder(each) for each in SHAPES] for _ in range(3))
loss = -ops.log_softmax(logits(x, *weights))[np.arange(BATCH), labels].mean()

slopes = te.gradient(loss, weights)
new_means = [0.9 * mean + 0.1 * g for mean, g in zip(means, slopes, strict=True)]
new_squares = [0.999 * square + 0.001 * g * g for square, g in zip(squares, slopes, strict=True)]
moves = zip(weights, new_means, new_squares, strict=True)
new_weights = [w - 1e-4 * mean / (te.sqrt(square) + 1e-8) for w, mean, square in moves]

# Each part of the state is donated to its successor, so it is updated where it lies.
old, new = [*weights, *means, *squares], [*new_weights, *new_means, *new_squares]
donate = dict(zip(new, old, strict=True))
step = tedsl.build(ops.schedule(new), [x, labels, *old, *new], donate=donate)

# The task: which of ten faint patterns is hidden in the noise?
rng = np.random.default_rng(0)
patterns = rng.normal(0, 0.2, (10, 784))


def samples(count):
    kinds = rng.integers(0, 10, count)
    return rng.normal(patterns[kinds]).astype("float32"), kinds


state = [rng.normal(0, 0.03, each).astype("float32") for each in SHAPES]
state += [np.zeros(each, "float32") for each in SHAPES * 2]
predict, (images, answers) = tedsl.jit(logits), samples(1000)
for count in range(501):
    if count % 100 == 0:
        accuracy = (predict(images, *state[:4]).argmax(1) == answers).mean()
        print(f"after {count} steps, {accuracy:.1%} of unseen samples are right")
    step(*samples(BATCH), *state)
assert accuracy > 0.95
