"""Reads an index as a linear function of loops, which tells strides, reuse and footprints.

An axis that is used as `c // 40` and `c % 40` is two loops here, so that both indices are linear.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation
from tedsl.ir import index
from tedsl.ir.expr import Binary, Checked, Choice, Const, Expr, Poly, Read, Var, postorder
from tedsl.ir.offsets import with_axes_apart
from tedsl.schedule.sets.affine import is_size
from tedsl.support.limits import SWITCH_TRIPS, TYPICAL_EXTENT

# What a free batch is taken to be, and what it is in a matrix.
BATCH, _ROWS = 2, 32
# A size is taken to hold this many of the longest windows that slide over it, up to this length.
_FEW_WINDOWS, _LONGEST = 32, 1 << 16
# What the length of a window is taken to be, if that is free too; and each side of one.
_WINDOW, _WINDOW_SIDE = 16, 4


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, eq=False)
class Loop:
    """The part of the axis at `position` that advances it in steps of `scale`.

    `size` is its number of trips, which is a guess unless it `is_fixed`.
    """

    name: str
    position: int
    scale: int
    size: int
    is_fixed: bool = True
    is_reduce: bool = False


@dataclass(frozen=True, eq=False)
class Form:
    """`offset + sum(slope * loop)`. If not `is_exact`, the index only moves at about these rates.

    A loop that moves it unpredictably, as through a table, has an infinite slope.
    """

    slopes: Mapping[Loop, float] = field(default_factory=dict)
    offset: int = 0
    is_exact: bool = True

    def span(self, sizes: Mapping[Loop, int]) -> float:
        """How far it moves while loops take these numbers of trips. Others stand still."""
        total = 0.0
        for loop, slope in self.slopes.items():
            if (size := sizes.get(loop, 1)) > 1:
                total += abs(slope) * (size - 1)
        return total


def combined(parts: Iterable[tuple[Form, float]], offset: int = 0) -> Form:
    """A weighted sum of forms."""
    slopes: dict[Loop, float] = {}
    is_exact = True
    for form, weight in parts:
        for loop, slope in form.slopes.items():
            total = slopes.get(loop, 0) + slope * weight
            slopes[loop] = total if math.isfinite(total) else math.inf
        offset += int(form.offset * weight)
        is_exact &= form.is_exact
    return Form({loop: slope for loop, slope in slopes.items() if slope}, offset, is_exact)


class Sizes:
    """Guesses symbolic sizes. One that leads a shape of three dimensions or more is a batch."""

    def __init__(self, shapes: Iterable[Sequence[Expr]]) -> None:
        listed = list(shapes)
        # A size that is padded or cropped somewhere is an image's.
        shifted = (x for shape in listed for x in shape if isinstance(x, Poly) and x.constant)
        sides = {variable for each in shifted for variable in each.free}
        columns = {shape[-1] for shape in listed if len(shape) > 1}
        leading = Counter(shape[0] for shape in listed if len(shape) > 2)
        # The filters of a convolution lead its weights alone.
        filters = {x for shape in listed for x in shape[1:] if leading[x] == 1}
        self._batches = leading.keys() - sides - columns - filters
        self._batch = BATCH
        self._known: Mapping[Var, int] = {}
        self._typical = TYPICAL_EXTENT
        self._longer: dict[Var, int] = {}
        self._windows: set[Expr] = set()
        for extent in dict.fromkeys(x for shape in listed for x in shape if x.free):
            if self(extent) <= BATCH:
                self._make_room(extent)

    def _make_room(self, extent: Expr) -> None:
        """Mends guesses that leave hardly any windows, as 256 samples would of a sound."""
        sums = [each for each in postorder(extent) if isinstance(each, Poly)]
        size, *others = extent.free
        if others:
            taken = (x for each in sums for atoms, n in each.terms if n < 0 for x in atoms)
            windows = (x for x in taken if isinstance(x, Var) and x not in self._batches)
            self._windows.update(windows)
        elif any(each.constant < 0 for each in sums) and size not in self._batches:
            while self(extent) < _FEW_WINDOWS and self(size) < _LONGEST:
                self._longer[size] = 2 * self(size)

    @property
    def is_variant(self) -> bool:
        return bool(self._known)

    def given(self, known: Mapping[Var, int], typical: int) -> "Sizes":
        """Guesses for a variant, in which some sizes are `known`, and the others `typical`."""
        other = copy.copy(self)
        other._known, other._typical = {**self._known, **known}, typical
        return other

    def without_batch(self, size: Var) -> "Sizes":
        """For where a size that looks like a batch is known to be long."""
        other = copy.copy(self)
        other._batches = self._batches - {size}
        return other

    def of_matrix(self) -> "Sizes":
        """For a stage of two dimensions. Its batch is its rows, and may well fill a tile."""
        other = copy.copy(self)
        other._batch = _ROWS
        return other

    def __call__(self, extent: Expr) -> int:
        match extent:
            case Const(value):
                return max(1, int(value))
            case Poly(terms, constant):
                products = (factor * math.prod(map(self, atoms)) for atoms, factor in terms)
                return max(1, constant + sum(products))
            case Binary("floordiv", a, b):
                return max(1, self(a) // self(b))
            case Binary("min" | "max" as op, a, b):
                return (min if op == "min" else max)(self(a), self(b))
        if isinstance(extent, Var) and math.isfinite(extent.bounds[1]) and not extent.is_parameter:
            return max(1, int(extent.bounds[1]) // 2)
        if isinstance(extent, Var) and (stop := extent.__dict__.get("stop")) is not None:
            return max(1, self(stop) // 2)
        if isinstance(extent, Var) and extent in self._known:
            return self._known[extent]
        if isinstance(extent, Var) and extent in self._longer:
            return self._longer[extent]
        if extent in self._windows:
            return _WINDOW_SIDE if len(self._windows) > 1 else _WINDOW
        return self._batch if extent in self._batches else self._typical


def divisors(axis: Var, expressions: Iterable[Expr], ops: Sequence[str]) -> set[int]:
    """The constants by which these operations divide an axis, or a part of it."""

    def scale(value: Expr) -> int | None:
        """What one step of `value` is in steps of the axis."""
        if value is axis:
            return 1
        match value:
            case Binary("floordiv" | "floormod" as op, a, Const(by)) if inner := scale(a):
                return inner * by if op == "floordiv" else inner
        return None

    return {
        inner * node.b.value
        for node in postorder(*expressions)
        if isinstance(node, Binary) and node.op in ops and isinstance(node.b, Const)
        if (inner := scale(node.a))
    }


def shifted_periods(axis: Var, expressions: Iterable[Expr]) -> set[int]:
    """The short periods of remainders such as `(axis + 1) % 2`, which unrolling decides too."""
    nodes = (x for x in postorder(*expressions) if isinstance(x, Binary) and x.op == "floormod")
    periods = (x.b for x in nodes if index.constant(index.sub(x.a, axis)) is not None)
    return {each for x in periods if 1 < (each := index.constant(x) or 0) <= SWITCH_TRIPS}


def loops_of(axis: IterVar, position: int, size: int, radices: Iterable[int] = ()) -> list[Loop]:
    """An axis as nested loops, outermost first, split by each radix in turn."""
    is_fixed = index.constant(axis.extent) is not None
    useful = (each for each in radices if each > 1 and (each < size or not is_fixed))
    scales = [*sorted(useful, reverse=True), 1] if axis.start is index.ZERO else [1]
    loops = [
        Loop(axis.name, position, scales[0], ceil_div(size, scales[0]), is_fixed, axis.is_reduce)
    ]
    for outer, scale in pairwise(scales):
        loops.append(Loop(axis.name, position, scale, ceil_div(outer, scale), True, axis.is_reduce))
    return loops


def whole_axis(loops: Iterable[Loop]) -> Form:
    """The axis that these loops make up. One that makes a single trip moves nothing."""
    return Form({each: each.scale for each in loops if each.size > 1 or not each.is_fixed})


def form_of(value: Expr, known: Mapping[Var, Form], sizes: Sizes) -> Form:
    """An index, given the forms of its variables."""
    if value.free.isdisjoint(known):
        return Form({}, index.constant(value) or 0)
    match with_axes_apart(value):
        case Var() as variable:
            return known[variable]
        case Checked(inner):
            return form_of(inner, known, sizes)
        case Poly(terms, constant):
            parts = []
            for atoms, factor in terms:
                moving = [each for each in atoms if not each.free.isdisjoint(known)]
                if len(moving) > 1:
                    return _erratic(value, known)
                if moving:
                    fixed = (sizes(each) for each in atoms if each is not moving[0])
                    parts.append((form_of(moving[0], known, sizes), factor * math.prod(fixed)))
            return combined(parts, constant)
        case Binary("floordiv" | "floormod" as op, a, b) if b.free.isdisjoint(known):
            return _divided(form_of(a, known, sizes), sizes(b), op == "floordiv")
        case Binary("min" | "max", a, b) | Choice(_, a, b) if not value.reads_memory:
            sides = (form_of(each, known, sizes) for each in (a, b))
            moving_side = max(sides, key=lambda side: (len(side.slopes), sum(side.slopes.values())))
            return Form(moving_side.slopes, moving_side.offset, is_exact=False)
    return _erratic(value, known)


def _erratic(value: Expr, known: Mapping[Var, Form]) -> Form:
    loops = (loop for each, form in known.items() if each in value.free for loop in form.slopes)
    return Form(dict.fromkeys(loops, math.inf), is_exact=False)


def _divided(form: Form, by: int, is_quotient: bool) -> Form:
    whole = {loop: slope for loop, slope in form.slopes.items() if slope % by == 0}
    rest = Form({loop: slope for loop, slope in form.slopes.items() if loop not in whole})
    reach = rest.span({loop: loop.size for loop in rest.slopes}) + form.offset % by
    is_split = form.offset % by == 0 and any(loop.scale == by for loop in whole)
    is_clean = is_split or (reach < by and all(loop.is_fixed for loop in rest.slopes))
    if not is_quotient:
        return Form(rest.slopes, form.offset % by, form.is_exact and is_clean)
    slopes = {loop: slope / by for loop, slope in (whole if is_clean else form.slopes).items()}
    return Form(slopes, form.offset // by, form.is_exact and is_clean)


def free_divisors(expressions: Iterable[Expr]) -> list[Binary]:
    """The divisions of axes by free sizes, and their remainders."""
    nodes = (x for x in postorder(*expressions) if isinstance(x, Binary) and x.dtype == "index")
    divisions = (x for x in nodes if x.op.startswith("floor") and x.b.free and is_size(x.b))
    return [each for each in divisions if not is_size(each.a) and not each.reads_memory]


def free_strides(position: Expr) -> list[Expr]:
    """The factors of an index's axes that are free sizes: `m`, for `i*m + j`."""
    found = []
    for atoms, factor in index.terms(position).items():
        sizes = [each for each in atoms if is_size(each)]
        if sizes and len(sizes) == len(atoms) - 1:
            found.append(index.mul(factor, *sizes))
    return found


def is_curved(read: Read) -> bool:
    """Whether a read multiplies or divides an axis by a free size."""
    return bool(free_divisors(read.indices)) or any(map(free_strides, read.indices))


def reads_of(op: Operation) -> list[Read]:
    return [each for each in postorder(*op.expressions) if isinstance(each, Read)]
