"""Random recurrences and scans, under random calls that may be illegal, against plain Python.

Each program is written twice from one seed: for `te`, and as recursive Python functions. A call may
be refused. If it is refused for a dependence, the witness must be a read that Python makes too.
"""

import contextlib
import functools
import math
import random
import sys

import numpy as np

import tedsl
from tedsl import te, tir
from tedsl.schedule.analysis.dependences import DependenceError
from tests.fuzz.reference import table
from tests.support import fenced, runnable
from tests.verifier import lower_verified

SIZES = [{"n": 6, "m": 9}, {"n": 1, "m": 2}, {"n": 11, "m": 5}, {"n": 3, "m": 0}]
_LAYOUTS = {
    1: ["[a // 4, a % 4]"],
    2: ["[b, a]", "[a + b, a]", "[a, b // 4, b % 4]"],
    3: ["[a, c, b]", "[b, a, c]"],
}


def _tuple(parts):
    return f"({', '.join(parts)},)"


class TeWords:
    def choice(self, tests, then, otherwise):
        return f"te.if_then_else(te.all({', '.join(tests)}), {then}, {otherwise})"

    def total(self, name, start, stop, term):
        axis = f'te.reduce_axis(({start}, {stop}), "{name}")'
        return f"(lambda {name}: te.sum({term}, axis={name}))({axis})"

    def least(self, a, b):
        return f"te.min({a}, {b})"

    def stage(self, name, axes, shape, value):
        return f'{name} = te.compute({_tuple(shape)}, lambda {", ".join(axes)}: {value}, "{name}")'

    def recurrence(self, name, axes, shape, value):
        function = f"lambda {name}, {', '.join(axes)}: {value}"
        return f'{name} = te.recurrence({_tuple(shape)}, {function}, "int32", "{name}")'

    def state(self, name, shape):
        return f'{name} = te.placeholder({_tuple(shape)}, "int32", "{name}")'

    input = state

    def extern(self, name, source, axes, shape):
        return f'{name} = te.extern({_tuple(shape)}, [{source}], plus_one, "{name}")'

    def scan(self, names, shapes, first):
        lists = (f"[{', '.join(kind + each for each in names)}]" for kind in ("I", "U", "S"))
        return f'{", ".join("d" + each for each in names)} = te.scan({", ".join(lists)}, name="d")'


class PythonWords:
    def choice(self, tests, then, otherwise):
        return f"({then} if {' and '.join(tests)} else {otherwise})"

    def total(self, name, start, stop, term):
        return f"sum({term} for {name} in range({start}, {stop}))"

    def least(self, a, b):
        return f"min({a}, {b})"

    def stage(self, name, axes, shape, value, is_state=False):
        return f"{name} = Lazy({_tuple(shape)}, lambda {', '.join(axes)}: {value}, {is_state})"

    recurrence = functools.partialmethod(stage, is_state=True)

    def state(self, name, shape):
        return ""

    def extern(self, name, source, axes, shape):
        return self.stage(name, axes, shape, f"{source}[{', '.join(axes)}] + 1")

    def input(self, name, shape):
        return f"{name} = given({_tuple(shape)})"

    def scan(self, names, shapes, first):
        return "\n".join(
            f"d{x} = S{x} = "
            + self.recurrence("_", "ti", shape, f"I{x}[t, i] if t < {first} else U{x}[t, i]")
            for x, shape in zip(names, shapes, strict=True)
        )


def _plus_one(ins, outs):
    body = tir.ir_builder.create()
    with body.for_range(0, math.prod(ins[0].shape)) as at:
        body.emit(outs[0].vstore(at, ins[0].vload(at) + 1))
    return body.get()


class Lazy:
    """A tensor whose elements are computed when read. It can list the states that one reads."""

    reading = None

    def __init__(self, shape, function, is_state=False):
        self.shape, self.function, self.is_state, self._known = shape, function, is_state, {}

    def __getitem__(self, at):
        at = at if isinstance(at, tuple) else (at,)
        assert all(0 <= each < extent for each, extent in zip(at, self.shape, strict=True))
        if Lazy.reading is not None:
            Lazy.reading.add((self, at))
            return 1 if self.is_state else self.function(*at)
        if at not in self._known:
            self._known[at] = self.function(*at)
        return self._known[at]

    def reads(self, at):
        Lazy.reading = found = set()
        try:
            self.function(*at)
        finally:
            Lazy.reading = None
        return found

    def array(self):
        values = [self[at] for at in np.ndindex(self.shape)]
        return np.array(values, "int32").reshape(self.shape)


def _given(shape):
    contents = table(shape, "uint8", len(shape))
    return Lazy(shape, lambda *at: int(contents[at]))


class ProgramWriter:
    def __init__(self, seed, words):
        self.random, self.words, self.lines = random.Random(seed), words, []
        self.symbols = ["n", "m"] if self.chance(0.35) else []

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self):
        is_symbolic = self.symbols and self.chance(0.6)
        return self.random.choice(
            self.symbols if is_symbolic else ["3", "5", "8", "9", "12", "17", "35"]
        )

    def source(self, axes, shape):
        """The input, at times through a stage of its own."""
        self.lines.append(self.words.input("X", shape))
        if self.chance(0.6):
            return "X"
        if self.chance(0.2):
            self.lines.append(self.words.extern("P", "X", axes, shape))
            return "P"
        self.lines.append(self.words.stage("P", axes, shape, f"X[{', '.join(axes)}] * 3 + 1"))
        return "P"

    def write(self):
        results, shape = self.scan() if self.chance(0.35) else self.recurrence()
        axes, outputs = "ijl"[: len(shape)], list(results)
        if self.chance(0.65):
            outputs[0] = self.consumer(results[0], axes, shape)
            outputs = outputs[: self.random.randint(1, 2)]
        elif self.chance(0.15):
            self.lines.append(self.words.extern("out", results[0], axes, shape))
            outputs[0] = "out"
        self.lines.append(f"outputs = [{', '.join(outputs)}]")
        return "\n".join(self.lines)

    def consumer(self, name, axes, shape):
        """Reads one end of some axes, and all or every other element of the rest."""
        kept, indices, tests = {}, [], []
        for axis, extent in zip(axes, shape, strict=True):
            form = self.random.choice(["all", "all", "last", "last", "first", "even"])
            if form in ("all", "even"):
                kept[axis] = extent if form == "all" else f"({extent}) // 2"
            tests += [f"{extent} > 0"] * (not extent.isdigit() and form in ("last", "first"))
            indices.append(
                {"last": f"{extent} - 1", "first": "0", "even": f"2 * {axis}"}.get(form, axis)
            )
        value = f"{name}[{', '.join(indices)}]" + self.random.choice(["", " + 7"])
        value = self.words.choice(tests, value, "0") if tests else value
        kept = kept or {"z": "2"}
        self.lines.append(self.words.stage("out", kept, kept.values(), value))
        return "out"

    def recurrence(self):
        axes = "ijl"[: self.random.choice([1, 2, 2, 2, 3])]
        shape = [self.extent() if at < 2 else "6" for at in range(len(axes))]
        signs = [self.random.choice([1, 1, 1, -1]) for _ in axes]
        free = self.random.choice([None, None, *range(len(axes))]) if len(axes) > 1 else None
        carried = [at for at in range(len(axes)) if at != free]
        terms = [f"{self.source(axes, shape)}[{', '.join(axes)}]"]
        for count in range(self.random.randint(1, 3)):
            lead = self.random.choice(carried)
            back = [0] * len(axes)
            back[lead] = self.random.choice([1, 1, 1, 2, 4])
            for at in carried[carried.index(lead) + 1 :]:
                back[at] = self.random.choice([0, 0, 1, -1, -2])
            indices = [f"{x} - {b * sign}" for x, b, sign in zip(axes, back, signs, strict=True)]
            moved = [at for at in range(len(axes)) if back[at]]
            tests = [f"{indices[at]} {x}" for at in moved for x in (">= 0", f"< {shape[at]}")]
            form, axis = self.random.randrange(10), axes[lead]
            if form == 0:
                indices[lead] = "k"
                tests = tests[2:] or ["1 > 0"]
                ends = ("0", axis) if signs[lead] > 0 else (f"{axis} + 1", shape[lead])
            elif form == 1 and lead != carried[-1]:
                indices[carried[-1]], ends = "k", ("0", shape[carried[-1]])
            elif form == 2 and signs[lead] > 0:
                self.lines.append("is_exact = False")
                indices[lead] = self.words.least(f"X[{', '.join(axes)}]", indices[lead])
            read = f"d[{', '.join(indices)}]"
            read = self.words.total("k", *ends, read) if "k" in indices else read
            terms.append(f"{self.words.choice(tests, read, count)} * {count + 2}")
        self.lines.append(self.words.recurrence("d", axes, shape, f"({' + '.join(terms)}) % 251"))
        return ["d"], shape

    def scan(self):
        first, words = self.random.choice([1, 1, 2]), self.words
        steps, width = self.extent(), self.extent()
        names = ["0", "1"][: self.random.choice([1, 2])]
        shapes = [[steps, width], [steps, self.random.choice([width, "4"])]][: len(names)]
        source = self.source("ti", shapes[0])
        for name, shape in zip(names, shapes, strict=True):
            self.lines.append(words.state(f"S{name}", shape))
            self.lines.append(words.stage(f"I{name}", "ti", [str(first), shape[1]], "t + i % 5"))
        for name, shape in zip(names, shapes, strict=True):
            back = self.random.randint(1, first)
            terms = [f"S{name}[t - {back}, i] * 3"] + [f"{source}[t, i]"] * (name == "0")
            if self.chance(0.4):
                terms.append(words.choice(["i > 0"], f"S{name}[t - 1, i - 1]", "2"))
            if self.chance(0.5):
                other = self.random.randrange(len(names))
                total = words.total("k", "0", shapes[other][1], f"S{other}[t - 1, k] * (i + k)")
                self.lines.append(words.stage(f"R{name}", "ti", shape, total))
                terms.append(f"R{name}[t, i]")
            if shapes[0] == shapes[-1] and self.chance(0.3):
                terms.append(f"S{self.random.choice(names)}[t - 1, i]")
            if name == "1" and shape[1] == width and self.chance(0.6):
                terms.append("U0[t, i]")
            value = f"({' + '.join(terms)}) % 251"
            if self.chance(0.25):
                value = words.choice(
                    [self.random.choice(["i >= t", "i < t"])], value, terms[0][:-4]
                )
            self.lines.append(words.stage(f"U{name}", "ti", shape, value))
        self.lines.append(words.scan(names, shapes, first))
        return [f"d{each}" for each in names], shapes[0]


class CallWriter:
    def __init__(self, seed, s):
        self.random, self.s = random.Random(seed), s

    def calls(self):
        """Each is written once the last has run. Half are on recurrences."""
        for _ in range(self.random.randint(1, 7)):
            stages = [at for at, each in enumerate(self.s.stages) if each.leaf_iter_vars]
            carried = [at for at in stages if self.s.stages[at].op.carry]
            at = self.random.choice(carried if carried and self.random.random() < 0.55 else stages)
            yield from self.moves(at, self.random.choice(stages))

    def moves(self, at, other):
        choose, stage = self.random.choice, self.s.stages[at]
        count = len(stage.leaf_iter_vars)
        loop = lambda position, of=at: f"s.stages[{of}].leaf_iter_vars[{position}]"
        a, b = sorted(self.random.sample(range(count), 2)) if count > 1 else (0, 0)
        its = loop(self.random.randrange(len(self.s.stages[other].leaf_iter_vars)), other)
        order = ", ".join(map(loop, self.random.sample(range(count), count)))
        factor, mark = lambda: choose([2, 3, 4, 8]), choose(["parallel", "vectorize"])
        skew = f"skew({loop(a)}, {loop(b)}, {choose([1, 1, 2, 3, -1])})"
        rank, tensor = len(stage.op.axis), f"s.stages[{at}].origin_op.output(0)"
        layout = f"lambda {', '.join('abc'[:rank])}: {choose(_LAYOUTS.get(rank, ['']))}"
        reads, tile = len(stage.op.input_tensors), [choose([1, 2, 3, 4]) for _ in range(rank)]
        grows = [
            [f"split({loop(choose([a, b]))}, {choose(['factor', 'factor', 'nparts'])}={factor()})"],
            [f"split({loop(b)}, {factor()})", f"{choose([mark, 'unroll'])}({loop(b + 1)})"],
            [f"tile({loop(a)}, {loop(b)}, {factor()}, {factor()})"],
            [skew, f"tile({loop(a)}, {loop(b)}, {factor()}, {factor()})"],
        ]
        options = [
            *grows * (count < 6),
            [skew],
            [skew, f"reorder({loop(b)}, {loop(a)})", f"{mark}({loop(b)})"],
            [skew, f"reorder({loop(b)}, {loop(a)})", f"{mark}({loop(b)})"],
            [f"reorder({order})"],
            [f"fuse({loop(a)}, {loop(min(a + 1, count - 1))})"],
            [f"{mark}({loop(choose([a, b]))})"],
            [f"vectorize({loop(-1)})"],
            *[[f"compute_at(s.stages[{other}], {its})"]] * 3,
            [f"compute_at(s.stages[{other}], {its})", "rolling_buffer()"],
            [f"compute_with(s.stages[{other}], {its})"],
            [choose(["compute_inline()", "compute_root()"])],
            *[[f"transform_layout({layout})"]] * (rank in _LAYOUTS),
            [f'!s.cache_write({tensor}, "local")'],
            [f"!s.rfactor({tensor}, {loop(-1)})"],
            *[[f"!s.split_terms({tensor}, {tile})"]] * 12 * bool(stage.op.reduce_axis),
            *self.blocked(at, tile),
            *(
                [f'!s.cache_read(s.stages[{at}].op.input_tensors[{x}], "local", [{tensor}])']
                for x in range(min(reads, 2))
            ),
        ]
        for call in choose(options):
            yield call[1:] if call.startswith("!") else f"s.stages[{at}].{call}"

    def blocked(self, at, tile):
        """Tiles a recurrence, and puts the block of one of its sums at the tile."""
        stage, own = self.s.stages[at], f"s.stages[{at}]"
        sums = [x for x, each in enumerate(stage.op.input_tensors) if each.op.reduce_axis]
        if not (stage.op.carry and sums and len(stage.leaf_iter_vars) == len(tile)):
            return []
        splits = [f"split({own}.leaf_iter_vars[{x}], {tile[x]})" for x in range(len(tile))[::-1]]
        order = [*range(0, 2 * len(tile), 2), *range(1, 2 * len(tile), 2)]
        calls = [
            f"!stage = {own}",
            *splits,
            f"reorder(*[stage.leaf_iter_vars[x] for x in {order}])",
            f"!s[s.split_terms(stage.op.input_tensors[{self.random.choice(sums)}], {tile})]"
            f".compute_at(stage, stage.leaf_iter_vars[{len(tile) - 1}])",
        ]
        return [calls] * 8


def _evaluated(seed, sizes):
    namespace = {"Lazy": Lazy, "given": _given, "is_exact": True, **sizes}
    exec(ProgramWriter(seed, PythonWords()).write(), namespace)
    return namespace


def _check_witness(seed, witness):
    """Whether the witness could be checked: a cache's elements have no meaning in Python."""
    names = _evaluated(seed, {"n": 7, "m": 7, **witness.sizes})

    def tensor(stage):
        name = stage.name.replace(".v", "").removesuffix(".sum")
        name = name.replace(".local", "") if stage.carry else name
        return names.get(name, names.get(name + "0"))

    reader, source = tensor(witness.reader.stage), tensor(witness.source.stage)
    is_copy = witness.source.stage.name.startswith(witness.reader.stage.name + ".local")
    if reader is None or source is None or is_copy or not names["is_exact"]:
        return False
    assert (source, witness.source.indices) in reader.reads(witness.reader.indices), witness
    return True


def check_recurrence(seed, target="llvm", tally=None, automatic=False):
    """Raises unless the case of this seed is right. The Counter `tally` notes its calls' fates."""
    count = lambda name: tally is None or tally.update([name])
    sizes = {"n": te.var("n"), "m": te.var("m")}
    lines, names = (
        [ProgramWriter(seed, TeWords()).write()],
        {"te": te, "plus_one": _plus_one, **sizes},
    )
    try:
        exec(lines[0], names)
        outputs = names["outputs"]
        s = names["s"] = (
            tedsl.ops.schedule(outputs, target) if automatic else te.create_schedule(outputs)
        )
        for call in () if automatic else CallWriter(seed, s).calls():
            lines.append(call)
            try:
                exec(call, names)
                count(call.partition("(")[0].rpartition(".")[2])
            except tedsl.ScheduleError as error:
                if isinstance(error, DependenceError) and _check_witness(seed, error.witness):
                    count("witnesses")
                lines.pop()
        try:
            program, _ = lower_verified(s, [names["X"], *sizes.values(), *outputs], target)
        except (tedsl.ScheduleError, tedsl.LimitError):
            assert len(lines) > 1, "refused with no calls"
            return count("refused")
        _compare(seed, runnable(program))
        return count("right")
    except BaseException as error:
        error.add_note("\n".join(lines))
        raise


@contextlib.contextmanager
def _deep_recursion():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(50_000)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def _compare(seed, kernel):
    for turn, sizes in enumerate(SIZES[: 4 if ProgramWriter(seed, None).symbols else 2]):
        names = _evaluated(seed, sizes)
        with _deep_recursion():
            expected = [each.array() for each in names["outputs"]]
        inputs = [fenced(names["X"].array()), *sizes.values()]
        actual = [fenced(np.full_like(each, 77), turn % 2) for each in expected]
        tedsl.set_num_threads(1 + turn % 3)
        size = -(-kernel.workspace_size(*inputs) // 64) * 64
        kernel(*inputs, *actual, workspace=fenced(np.full(size, 0x55, "uint8"), turn % 2))
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(*pair, f"wrong values for {sizes}")
