"""Writes the declarations of a random program, from its last stage back to its inputs.

Extents and expressions are source text. Each value carries a bound on its magnitude, and a stage
is given a float type only if that type holds every partial result exactly.
"""

import math
from dataclasses import dataclass, field

# The sizes `n` and `m`, and the scalar argument `p`, take each of these in turn.
SIZES = [
    dict(zip("nmp", values, strict=True))
    for values in [(7, 9, 2), (0, 3, 0), (1, 1, -1), (5, 0, 1), (18, 4, 5)]
]
_LARGEST = {"n": 18, "m": 9}
_EXTENTS = [4, 1, 2, 3, 5, 7, 8, 8, 9, 12, 13, 16, 17]
_DTYPES = ["float32", "float32", "int32"] * 3
_DTYPES += ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int64"]
_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**30}
_WRAPPED = {"int8": 2**7, "uint8": 2**8, "int16": 2**15}
_MAX_ELEMENTS = 6000

ARGMAX = """\
def better(x, y):
    wins = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
    return te.if_then_else(wins, x[0], y[0]), te.if_then_else(wins, x[1], y[1])
argmax = te.comm_reducer(better, lambda a, b: (te.const(99, a), te.min_value(b)))"""


@dataclass
class Tensor:
    name: str
    shape: list
    dtype: str
    bound: float


@dataclass
class Program:
    """The script, and what a legal schedule of it has to respect."""

    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    arguments: list = field(default_factory=list)
    # Inputs read outside the reduce loops, by an initial value or a range.
    read_early: set = field(default_factory=set)
    # Stages whose reduce range depends on data.
    ragged: set = field(default_factory=set)
    # Stages that an intrinsic can compute: "add" or "dot", and the dtype.
    tileable: dict = field(default_factory=dict)


def largest(extent):
    return eval(extent, dict(_LARGEST))


def _folded(extent):
    return extent if any(name in extent for name in _LARGEST) else str(largest(extent))


def _tuple(parts):
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _read(tensor, indices):
    return f"{tensor.name}[{', '.join(indices) or '()'}]"


def _converted(text, source, dtype):
    if "float" in source and dtype in _WRAPPED:
        text = f'{text}.astype("int32")'
    return text if source == dtype else f'{text}.astype("{dtype}")'


class Writer:
    def __init__(self, random):
        self.random, self.program = random, Program()
        self.tensors, self.inputs, self.stages = [], [], []
        self.symbols = list(_LARGEST) if self.chance(0.35) else []
        self.usual_dtype = random.choice(_DTYPES)
        self.remaining = random.choice([1, 2, 2, 3, 3, 4])

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def extent(self):
        if self.symbols and self.chance(0.55):
            forms = ["{}"] * 8 + ["{} + 2", "{} // 2", "2 * {}"]
            return self.random.choice(forms).format(self.random.choice(self.symbols))
        return str(self.random.choice([33, 70, 0] if self.chance(0.05) else _EXTENTS))

    def dtype(self):
        return self.random.choice(_DTYPES) if self.chance(0.2) else self.usual_dtype

    def write(self):
        program = self.program
        for _ in range(2 if self.chance(0.12) else 1):
            shape = [self.extent() for _ in range(self.random.choice([1, 1, 2, 2, 2, 2, 3, 3, 0]))]
            program.outputs += self.stage(shape, self.dtype())
            if "reduce_axis" in "".join(program.lines[-5:-1]) and self.chance(0.2):
                program.outputs += self.twin(program.outputs[-1])
        extra = [each for each in self.stages if each not in program.outputs and self.chance(0.06)]
        tensors = [*self.inputs, *program.outputs, *extra]
        shown = {extent for each in self.inputs for extent in each.shape}
        scalars = [name for name in self.symbols if name not in shown]
        scalars += ["p"] * bool(self.symbols)
        alike = [
            f"{output.name}: {source.name}"
            for output in program.outputs
            for source in self.inputs
            if (output.shape, output.dtype) == (source.shape, source.dtype)
            and all(each.isalnum() for each in source.shape)
        ]
        if alike and self.chance(0.5):
            program.lines.append(f"donate = {{{self.random.choice(alike)}}}")
        program.arguments = [each.name for each in tensors]
        program.outputs = [each.name for each in (*program.outputs, *extra)]
        program.lines[:0] = [f'{name} = te.var("{name}")' for name in "nmp" if self.symbols]
        program.lines.append(f"args = [{', '.join(program.arguments + scalars)}]")
        return program

    def twin(self, tensor):
        """A second stage from the last one's function, if that has one value."""
        if not self.program.lines[-1].startswith(f"{tensor.name} = "):
            return []
        other = self.declare(tensor.shape, tensor.dtype, tensor.bound)
        self.program.lines.append(self.program.lines[-1].replace(tensor.name, other.name))
        self.program.ragged |= {other.name} if tensor.name in self.program.ragged else set()
        return [other]

    def declare(self, shape, dtype, bound, prefix="T"):
        tensor = Tensor(f"{prefix}{len(self.tensors)}", shape, dtype, bound)
        self.tensors.append(tensor)
        return tensor

    def input(self, shape, dtype):
        tensor = self.declare(shape, dtype, 3, "A")
        self.program.lines.append(
            f'{tensor.name} = te.placeholder({_tuple(shape)}, "{dtype}", "{tensor.name}")'
        )
        self.inputs.append(tensor)
        return tensor

    def tensor(self, shape, dtype):
        """A new tensor of this shape, and of this dtype unless that would round its values."""
        is_small = math.prod(map(largest, shape)) < _MAX_ELEMENTS
        if self.remaining > 0 and is_small and self.chance(0.85):
            return self.random.choice(self.stage(shape, dtype))
        if all(each.isdigit() for each in shape) and self.chance(0.12):
            tensor = self.declare(shape, dtype, 3, "K")
            contents = f'table({_tuple(shape)}, "{dtype}")'
            self.program.lines.append(f'{tensor.name} = te.constant({contents}, "{tensor.name}")')
            return tensor
        return self.input(shape, dtype)

    def early_read(self, axes, dtype):
        tensor = self.input(list(axes.values()), dtype)
        self.program.read_early.add(tensor.name)
        return _read(tensor, axes)

    def dimension(self, axis, axes):
        """An extent, the indices that neighbouring reads use in it, and whether those may stray."""
        extent, other = axes[axis], self.random.choice(list(axes))
        if self.chance(0.45):
            return extent, [axis], False
        forms = [
            (f"{extent} + 2", [axis, f"{axis} + 2", f"{axis} + 1"], False),
            (f"{extent} + 1", [f"{axis} + 1", axis], False),
            (extent, [f"{axis} - 1", f"{axis} + 1", axis], True),
            (extent, [f"{axis} + {other} - 1"], True),
            (f"{extent} + {axes[other]}", [f"{axis} + {other}"], False),
            (f"2 * ({extent}) + {axes[other]}", [f"2 * {axis} + {other}"], False),
            (f"2 * ({extent})", [f"2 * {axis}", f"2 * {axis} + 1"], False),
            (f"({extent}) // 2 + 1", [f"{axis} // 2", f"({axis} + 1) // 2"], False),
            ("3", [f"{axis} % 3", "1"], False),
            (extent, [f"{extent} - 1 - {axis}", axis], False),
            (extent, [f"te.max({axis} - 1, 0)", f"te.min({axis} + 1, {extent} - 1)"], False),
            (f"({extent}) * ({axes[other]})", [f"{axis} * ({axes[other]}) + {other}"], False),
            ("4", None, False),
            (extent, [f"{axis} + {'p' if self.symbols else 3}", axis], True),
        ]
        extent, indices, strays = self.random.choice(forms)
        if indices is None:
            indices = [_read(self.input([axes[axis]], "uint8"), [axis])]
        return _folded(extent), indices, strays

    def reads(self, axes):
        """A tensor, and for each read the indices and the conditions that keep them inside."""
        names = list(axes)
        if self.chance(0.25):
            names = self.random.sample(names, len(names))
        names = [name for name in names if not self.chance(0.12)][-3:]
        if self.tensors and axes and self.chance(0.25):
            tensor = self.random.choice(self.tensors)
            chosen = [self.random.choice(list(axes)) for _ in tensor.shape]
            chosen = list(axes) if len(axes) == len(chosen) else chosen
            pairs = zip(tensor.shape, chosen, strict=True)
            dimensions = [(extent, [name], extent != axes[name]) for extent, name in pairs]
        else:
            dimensions = [self.dimension(name, axes) for name in names]
            if math.prod(largest(each[0]) for each in dimensions) > 20 * _MAX_ELEMENTS:
                dimensions = [(axes[name], [name], False) for name in names]
            tensor = self.tensor([each[0] for each in dimensions], self.dtype())
        found = []
        for _ in range(self.random.choice([1, 1, 2, 3])):
            indices = [self.random.choice(each[1]) for each in dimensions]
            tests = [
                self.guard(at, extent, axes)
                for at, (extent, _, strays) in zip(indices, dimensions, strict=True)
                if strays
            ]
            found += [(indices, tests)] * ((indices, tests) not in found)
        return tensor, found

    def guard(self, position, extent, axes):
        """What keeps an index inside: a test of it, or at times of the sizes alone."""
        sizes = f"{axes.get(position)} <= {extent}"
        if position in axes and {*sizes} & {*_LARGEST} and self.chance(0.4):
            return sizes
        return f"{position} >= 0, {position} < {extent}"

    def condition(self, axes):
        a, b = (self.random.choice(list(axes)) for _ in range(2))
        kind = self.random.randrange(8 if self.symbols else 7)
        if kind == 7:
            return self.random.choice(["n > 6", "p > 0", f"{a} < p + 3", f"{a} + 1 < m"])
        if kind == 6:
            return _read(self.input([], "bool"), [])
        if kind == 5:
            return _read(self.input([axes[a]], "bool"), [a])
        if kind == 4:
            return f"{_read(self.tensor([axes[a]], self.dtype()), [a])} > 1"
        return [f"{a} < 3", f"{a} % 2 == 0", f"{a} + {b} != 2", f"te.any({a} < 1, {b} > 4)"][kind]

    def value(self, axes, dtype, terms):
        """An expression, its dtype and its bound. `terms` of them may be added up."""
        groups = [self.reads(axes) for _ in range(self.random.choice([1, 1, 2]))]
        leaves = [(tensor, *each) for tensor, found in groups for each in found]
        operators = [self.random.choice("+++-*<>?") for _ in leaves[1:]]
        bound = leaves[0][0].bound
        for operator, (tensor, *_) in zip(operators, leaves[1:], strict=True):
            bound = bound * max(1, tensor.bound) if operator == "*" else bound + tensor.bound
        adds_axis = axes and self.chance(0.12)
        axis = self.random.choice(list(axes)) if adds_axis else None
        bound = (bound + (largest(axes[axis]) if axis else 0)) * max(1, terms) + 3
        if bound >= _EXACT.get(dtype, math.inf):
            dtype = "int32"
        texts = []
        for tensor, indices, tests in leaves:
            text = _converted(_read(tensor, indices), tensor.dtype, dtype)
            fill = f'te.const({self.random.randrange(2)}, "{dtype}")' if tests else None
            texts.append(
                f"te.if_then_else(te.all({', '.join(tests)}), {text}, {fill})" if tests else text
            )
        text = texts[0]
        for operator, other in zip(operators, texts[1:], strict=True):
            if operator == "?" and axes:
                text = f"te.if_then_else({self.condition(axes)}, {text}, {other})"
            elif operator in "<>?":
                text = f"te.{'min' if operator == '<' else 'max'}({text}, {other})"
            else:
                text = f"({text} {operator} {other})"
        if axis:
            text = f'({text} + {axis}.astype("{dtype}"))'
        return text, dtype, _WRAPPED.get(dtype, bound)

    def stage(self, shape, dtype):
        """Declares a stage, and returns its outputs."""
        self.remaining -= 1
        axes = dict(zip("ijl", shape, strict=False))
        local, kind = [], None
        if shape and self.chance(0.1):
            text, results, kind = self.tileable(axes, dtype, local)
        elif self.chance(0.42):
            text, results, kind = self.reduction(axes, dtype, local)
        else:
            values = [self.value(axes, dtype, 1) for _ in range(2 if self.chance(0.07) else 1)]
            text, results = ", ".join(each[0] for each in values), [each[1:] for each in values]
        outputs = [self.declare(shape, *each) for each in results]
        name, names = outputs[0].name, ", ".join(each.name for each in outputs)
        self.program.lines += [
            f"def f({', '.join(axes)}):",
            *(f"    {line}" for line in (*local, f"return {text}")),
            f'{names} = te.compute({_tuple(shape)}, f, "{name}")',
        ]
        if kind == "ragged":
            self.program.ragged.add(name)
        elif kind is not None:
            self.program.tileable[name] = kind, results[0][0]
        self.stages += outputs
        return outputs

    def tileable(self, axes, dtype, local):
        """A sum of two tensors, or a matrix-vector product, in just the form of an intrinsic."""
        extent = self.extent()
        kind = self.random.choice(["add", "dot"])
        indices = (
            [list(axes)] * 2 if kind == "add" else [[*axes, "k"][-3:], [*list(axes)[:-1], "k"]]
        )
        extents = {**axes, "k": extent}
        a, b = (self.tensor([extents[name] for name in each], dtype) for each in indices)
        bound = a.bound + b.bound if kind == "add" else a.bound * b.bound * largest(extent)
        fits = a.dtype == b.dtype == dtype and bound < _EXACT.get(dtype, math.inf)
        dtype = dtype if fits else "int32"
        x, y = (
            _converted(_read(each, at), each.dtype, dtype)
            for each, at in zip((a, b), indices, strict=True)
        )
        if kind == "dot":
            local.append(f'k = te.reduce_axis((0, {extent}), "k")')
        text = f"{x} + {y}" if kind == "add" else f"te.sum({x} * {y}, axis=[k])"
        return text, [(dtype, _WRAPPED.get(dtype, bound))], kind if fits else None

    def reduction(self, spatial, dtype, local):
        axes, names, kind = dict(spatial), ["k", "r"][: self.random.choice([1, 1, 2])], None
        for name in names:
            start, stop = "0", self.extent() if name == "k" else self.random.choice("2335")
            extent, form = stop, self.random.randrange(20)
            other = self.random.choice(list(axes)) if axes else None
            if form == 19 and spatial:
                start = f'{self.early_read(spatial, "uint8")}.astype("int32")'
                stop, extent, kind = f"{self.early_read(spatial, 'uint8')} + 2", "5", "ragged"
            elif form >= 16 and other:
                extent = axes[other]
                start, stop = [("0", f"{other} + 1"), (other, extent), ("0", other), ("1", other)][
                    form - 16
                ]
            elif form == 15:
                start = "2"
            elif form == 14:
                stop = f"{extent} - 2"
            local.append(f'{name} = te.reduce_axis(({start}, {stop}), "{name}")')
            axes[name] = extent
        terms = math.prod(largest(axes[name]) for name in names)
        text, dtype, bound = self.value(axes, dtype, terms)
        options = f"axis=[{', '.join(names)}]"
        if spatial and self.chance(0.15):
            axis, sign = self.random.choice(list(spatial)), self.random.choice("+-")
            test = f"({axis} {sign} k + 1) % {self.random.choice('223')} == 0"
            if self.chance(0.5):
                options += f", where={test}"
            else:
                text = f'te.if_then_else({test}, {text}, te.const(1, "{dtype}"))'
        elif self.chance(0.2):
            options += f", where={self.condition(axes)}"
        elif spatial and self.chance(0.12):
            key = _read(self.input([axes["k"]], self.random.choice(["uint8", "int32"])), "k")
            options += f", where={key} == {self.random.choice(list(spatial))}"
        reducer = self.random.choice(["sum"] * 5 + ["max", "min", "argmax"])
        if reducer == "argmax":
            self.program.lines += [ARGMAX] * (ARGMAX not in self.program.lines)
            start = f'(te.const(99, "int32"), te.const({int(dtype != "uint8") * -3}, "{dtype}"))'
            text = f"argmax((k + 0, {text}), {options}, init={start})"
            return text, [("int32", 99 + terms), (dtype, bound)], kind
        # An empty max is an infinity, which later stages could not convert or subtract exactly.
        if reducer != "sum" or self.chance(0.15):
            early = self.chance(0.4)
            start = self.early_read(spatial, dtype) if early else f'te.const(2, "{dtype}")'
            options += f", init={start}"
        return f"te.{reducer}({text}, {options})", [(dtype, bound)], kind


def random_program(random):
    return Writer(random).write()
