"""Random graphs with fan-out, mixed dtypes and awkward reads, evaluated by NumPy as they grow.

Every value is a whole number below 97, which each dtype holds exactly.
"""

import random
from collections import Counter

import numpy as np

from tedsl import te

DTYPES = ["float32"] * 5 + ["int8", "int16", "int32", "float64"]


class Graph:
    """With `symbolic`, the inputs' rows are a variable, which is `side` when they are passed."""

    def __init__(self, seed, stages, side=None, symbolic=False):
        self.random = random.Random(seed)
        self.side = side or self.random.choice([4, 6, 9, 16, 20])
        self.values, self.unordered = {}, set()
        rows = te.var("n") if symbolic else self.side
        for at in range(self.random.randint(1, 3)):
            tensor = te.placeholder((rows, self.side), self.random.choice(DTYPES), name=f"in{at}")
            array = np.random.default_rng([seed, at]).integers(0, 97, (self.side, self.side))
            self.values[tensor] = array
        self.inputs = list(self.values)
        kinds = [self.combine] * 7 + [self.reduce, self.pair, self.copy, self.slice, self.pad]
        kinds += [self.concatenate] * 2 + [self.reshape]
        while len(self.values) < len(self.inputs) + stages:
            self.random.choice(kinds)(self.pick())
        self.computed = [each for each in self.values if each not in set(self.inputs)]
        read = {source for each in self.computed for source in each.op.input_tensors}
        self.outputs = [
            each
            for each in self.computed
            if each is self.computed[-1] or self.random.random() < (0.05 if each in read else 0.6)
        ]

    def pick(self):
        return self.random.choice(list(self.values)[-self.random.choice([1, 1, 2, 4, 12]) :])

    def add(self, shape, function, array):
        tensor = te.compute(shape, function, name=f"t{len(self.values)}")
        self.values[tensor] = array

    def reader(self, source, like):
        """A function of (i, j) that reads the source as an int32, and what NumPy gets from it."""
        array, (i, j) = self.values[source], np.indices(self.values[like].shape)
        distance = self.random.choice([-5, -1, -1, 1, 1, 2])
        moves = [lambda i, j, rows, columns: (i, j)] * 6 + [
            lambda i, j, rows, columns: (i, columns - 1 - j),
            lambda i, j, rows, columns: (rows - 1 - i, j),
            lambda i, j, rows, columns: (j, i),
            lambda i, j, rows, columns: (i, j + distance),
            lambda i, j, rows, columns: (i, j + 1),
            lambda i, j, rows, columns: (i + distance, j),
            lambda i, j, rows, columns: (i + 1, j - 1),
            lambda i, j, rows, columns: (i, 2 * j),
            lambda i, j, rows, columns: (i // 2, j // 2),
            lambda i, j, rows, columns: (i, 0 * j),
        ]
        move = self.random.choice(moves)
        a, b = move(i, j, *array.shape)
        inside = (a >= 0) & (a < array.shape[0]) & (b >= 0) & (b < array.shape[1])
        expected = np.where(inside, array[a % array.shape[0], b % array.shape[1]], 0)

        def read(i, j):
            (a, b), (rows, columns) = move(i, j, *source.shape), source.shape
            inside = te.all(a >= 0, a < rows, b >= 0, b < columns)
            return te.if_then_else(inside, source[a, b].astype("int32"), 0)

        return read, expected

    def mixture(self, first):
        sources = [first, *(self.pick() for _ in range(self.random.choice([0, 1, 1, 2])))]
        reads, arrays = zip(*(self.reader(each, first) for each in sources), strict=True)
        total = lambda terms: 1 + sum((2 + at) * term for at, term in enumerate(terms))
        return lambda i, j: total(read(i, j) for read in reads) % 97, total(arrays) % 97

    def combine(self, x):
        (function, array), dtype = self.mixture(x), self.random.choice(DTYPES)
        self.add(x.shape, lambda i, j: function(i, j).astype(dtype), array)

    def pair(self, x):
        (f, first), (g, second) = self.mixture(x), self.mixture(x)
        dtype = self.random.choice(DTYPES)
        both = lambda i, j: (f(i, j).astype("float32"), g(i, j).astype(dtype))
        tensors = te.compute(x.shape, both, name=f"t{len(self.values)}")
        self.values.update(zip(tensors, (first, second), strict=True))

    def reduce(self, x):
        array, width = self.values[x], self.random.choice([1, 2, 3])
        k, count = te.reduce_axis((0, width), name="k"), array.shape[1] - width + 1
        if count > 0:
            skip = self.random.choice([0, 1]) if count > 1 else 0
            windows = [array[:, skip + at : at + count] for at in range(width)]
            shape = (x.shape[0], count - skip)
            self.add(shape, lambda i, j: te.max(x[i, j + k + skip], axis=k), np.max(windows, 0))

    def copy(self, x):
        self.add(x.shape, lambda i, j: x[i, j], self.values[x])

    def slice(self, x):
        array = self.values[x]
        top, left = self.random.choice([(1, 0), (2, 0), (0, 1)])
        if array.shape[0] > top and array.shape[1] > left:
            shape = (x.shape[0] - top, x.shape[1] - left)
            self.add(shape, lambda i, j: x[i + top, j + left], array[top:, left:])

    def pad(self, x):
        (rows, columns), seven = x.shape, te.const(7, x.dtype)
        inside = lambda i, j: te.all(i >= 1, i <= rows, j >= 1, j <= columns)
        self.add(
            (rows + 2, columns + 2),
            lambda i, j: te.if_then_else(inside(i, j), x[i - 1, j - 1], seven),
            np.pad(self.values[x], 1, constant_values=7),
        )

    def concatenate(self, x):
        axis = self.random.choice([0, 1])
        alike = lambda y: y.dtype == x.dtype and str(y.shape[1 - axis]) == str(x.shape[1 - axis])
        y = self.random.choice(list(filter(alike, self.values))[-3:])
        array = np.concatenate([self.values[x], self.values[y]], axis)
        (rows, columns), (more_rows, more_columns) = x.shape, y.shape
        if array.size > 4 * self.side**2:
            return
        if axis == 0:
            function = lambda i, j: te.if_then_else(i < rows, x[i, j], y[i - rows, j])
            self.add((rows + more_rows, columns), function, array)
        else:
            function = lambda i, j: te.if_then_else(j < columns, x[i, j], y[i, j - columns])
            self.add((rows, columns + more_columns), function, array)

    def reshape(self, x):
        rows, columns = self.values[x].shape
        if columns % 2 == 0:
            half = columns // 2
            function = lambda i, j: x[i // 2, i % 2 * half + j]
            self.add((x.shape[0] * 2, half), function, self.values[x].reshape(2 * rows, half))

    def donations(self):
        pairs, spare = {}, list(self.inputs)
        for output in self.outputs:
            alike = [
                x for x in spare if (str(x.shape), x.dtype) == (str(output.shape), output.dtype)
            ]
            if alike and self.random.random() < 0.7:
                pairs[output] = alike[0]
                spare = [x for x in spare if x is not alike[0]]
        return pairs

    def schedule(self, scramble=True):
        s = te.create_schedule([each.op for each in self.outputs])
        ops = [stage.op for stage in s.stages if isinstance(stage.op, te.ComputeOp)]
        readers = Counter(source for op in ops for source in {t.op for t in op.input_tensors})
        kept = {each.op for each in self.outputs}
        for op in ops if scramble else ():
            self.rewrite_loops(s[op], op in kept)
        for op in ops if scramble else ():
            for source in dict.fromkeys(each.op for each in op.input_tensors):
                sole = isinstance(source, te.ComputeOp) and readers[source] == 1
                if sole and source not in kept and self.random.random() < 0.3:
                    self.attach(s[source], s[op])
        return s

    def attach(self, stage, reader):
        loop = self.random.choice(list(reader.leaf_iter_vars))
        stage.compute_at(reader, loop)
        is_plain = loop.name in ("i", "j") and loop not in self.unordered
        if is_plain and self.random.random() < 0.4:
            stage.rolling_buffer()

    def rewrite_loops(self, stage, is_argument):
        chance, choice = lambda p: self.random.random() < p, self.random.choice
        if not is_argument and chance(0.08):
            stage.storage_align(stage.op.axis[0], 8, 3)
        elif not is_argument and chance(0.08):
            stage.transform_layout(lambda i, j: [j, i])
        if chance(0.2):
            stage.fuse(*list(stage.leaf_iter_vars)[:2])
        if chance(0.4):
            stage.split(choice(list(stage.leaf_iter_vars)), choice([2, 3, 4, 8]))
        loops = list(stage.leaf_iter_vars)
        if chance(0.25):
            self.random.shuffle(loops)
            stage.reorder(*loops)
        spatial = [each for each in loops if not each.name.startswith("k")]
        if chance(0.3):
            stage.parallel(loop := choice([spatial[0], choice(spatial)]))
            self.unordered.add(loop)
        if chance(0.45):
            stage.vectorize(loop := choice([loops[-1], loops[-1], choice(loops)]))
            self.unordered.add(loop)
        if chance(0.3) and (inner := [each for each in loops if each.name.endswith(".inner")]):
            stage.unroll(inner[0])
