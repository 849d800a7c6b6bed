"""Non-maximum suppression.

Only the best few boxes of a class are sorted at first. If those do not give enough, more are.
"""

from collections.abc import Sequence
from typing import Any

from tedsl import te, tir
from tedsl.compute.shapes import as_extents
from tedsl.compute.statements import BodyBuilder
from tedsl.ops.declaring.checks import check_floats, check_tensor
from tedsl.ops.declaring.requirements import operator, require_shape
from tedsl.ops.declaring.sizes import Size, product, smaller
from tedsl.ops.sorting.keys import block_minima, sort_key
from tedsl.ops.sorting.pairs import Pairs
from tedsl.te import Tensor

# Each round looks at 2**3 times as many boxes as the last, so eleven reach any int32.
_GROWTH_BITS, _ROUNDS = 3, 11
# The first round looks at twice as many as may be kept, and this many more.
_EXTRA = 32


@operator
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: Any,
    limit: Any = None,
    score_threshold: Any = None,
    centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each class, keeps each box, best first, that no kept one overlaps by over the threshold.

    `boxes` is [batch, count, 4]: two opposite corners or, if `centered`, a centre and a size.
    `scores` is [batch, classes, count], and only those above `score_threshold` count. Thresholds
    and the `limit` on a class's boxes are numbers or tensors of rank 0. Gives int32 tensors: each
    class's boxes, then -1; and how many it has.
    """
    for role, each in (("boxes", boxes), ("scores", scores)):
        check_tensor("non_max_suppression", role, each, "NCK")
        check_floats("non_max_suppression", each, role)
    batch, classes, size = scores.shape
    require_shape(boxes.shape, [batch, size, 4], "its boxes")
    most = size
    if limit is not None and not isinstance(limit, Tensor):
        as_extents([limit], "non_max_suppression")
        most = smaller(limit, size)

    def corner(n: Any, j: Any, at: Any) -> Any:
        """The two low coordinates, and then the two high ones."""
        a, b = (boxes[n, j, at % 2 + side].astype("float32") for side in (0, 2))
        if centered:
            return te.if_then_else(at < 2, a - b / 2, a + b / 2)
        return te.if_then_else(at < 2, te.min(a, b), te.max(a, b))

    def key(score: Any, least: Any) -> Any:
        """The greatest key stands for a score that does not count."""
        own = sort_key(score, descending=True)
        return (
            own
            if score_threshold is None
            else tir.Select(score > least, own, te.max_value(own.dtype))
        )

    number = lambda value, dtype: te.compute((), lambda: te.const(value, dtype), "setting")
    wanted = (
        te.max(te.min(te.const(limit, "int64"), size), 0) if isinstance(limit, Tensor) else most
    )
    threshold = number(score_threshold if score_threshold is not None else 0, scores.dtype)
    inputs = [
        te.compute((batch, size, 4), corner, "corners"),
        scores,
        block_minima(lambda *i: key(scores(*i), threshold()), scores.shape, 2),
        number(wanted, "int32"),
        number(iou_threshold, "float32"),
        threshold,
    ]

    def statements(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        corners, scores, minima, wanted, overlap, threshold = ins
        body = tir.ir_builder.create()
        kept, counts = map(body.buffer_ptr, outs)
        with body.for_range(0, product([batch, classes]), "row", kind="parallel") as row:
            n, c = row // classes, row % classes
            score = lambda j: key(scores[n, c, j], threshold[()])
            kind = score(0).dtype
            pairs, count = Pairs(body, kind, size, size), body.allocate("int32", (1,), "count")
            looked = body.allocate("int32", (1,), "looked")
            count[0], looked[0], pairs.length[0] = 0, 0, 0
            is_open = te.all(count[0] < wanted[()], pairs.length[0] >= looked[0], looked[0] < size)
            with body.for_range(0, _ROUNDS, "round") as turn, body.if_scope(is_open):
                looked[0] = te.min(
                    (2 * wanted[()].astype("int64") + _EXTRA) << turn * _GROWTH_BITS, size
                )
                minimum = lambda block: minima[n, c, block]
                pairs.sort_least(score, minimum, looked[0], te.max_value(kind) - 1)
                count[0] = 0

                def keep(box: Any) -> None:
                    kept[n, c, count[0]] = box
                    count[0] = count[0] + 1

                side = lambda box, at: corners[n, box, at]
                _suppress(body, pairs, size, side, overlap[()], count[0] < wanted[()], keep)
            counts[n, c] = count[0]
            with body.for_range(count[0], most, "rest", kind="vectorize") as rest:
                kept[n, c, rest] = -1
        return body.get()

    shapes = [(batch, classes, most), (batch, classes)]
    kept, counts = te.extern(shapes, inputs, statements, "kept", "int32")
    return kept, counts


def _suppress(
    body: BodyBuilder, pairs: Pairs, size: Size, side: Any, overlap: Any, has_room: Any, keep: Any
) -> None:
    """Keeps each box in turn that is still there, and strikes out the later ones that it covers."""
    sides = body.allocate("float32", (4, size), "sides")
    is_out, own = body.allocate("int32", (size,), "is_out"), body.allocate("float32", (4,), "box")
    with body.for_range(0, pairs.length[0], "j") as j:
        is_out[j] = 0
        for at in range(4):
            sides[at, j] = side(pairs.position(j), at)
    with (
        body.for_range(0, pairs.length[0], "i") as i,
        body.if_scope(te.all(has_room, is_out[i] < 1)),
    ):
        keep(pairs.position(i))
        for at in range(4):
            own[at] = sides[at, i]
        with body.for_range(i + 1, pairs.length[0], "j", kind="vectorize") as j:
            a, b = [own[at] for at in range(4)], [sides[at, j] for at in range(4)]
            is_out[j] = is_out[j] | _overlaps(a, b, overlap).astype("int32")


def _overlaps(a: Sequence[Any], b: Sequence[Any], most: Any) -> Any:
    """Whether two boxes' intersection is over this share of their union."""
    height, width = (te.min(a[at + 2], b[at + 2]) - te.max(a[at], b[at]) for at in range(2))
    first, second = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    shared = height * width
    return te.all(height > 0, width > 0, shared / (first + second - shared) > most)


def kept_rows(kept: Tensor, counts: Tensor, total: Size) -> Tensor:
    """A row of (image, class, box) for each box that was kept. `total` is the sum of `counts`."""

    def statements(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        body = tir.ir_builder.create()
        rows, row = body.buffer_ptr(outs[0]), body.allocate("int64", (1,), "row")
        row[0] = 0
        with (
            body.for_range(0, counts.shape[0], "n") as n,
            body.for_range(0, counts.shape[1], "c") as c,
            body.for_range(0, ins[1][n, c], "j") as j,
        ):
            for column, value in enumerate((n, c, ins[0][n, c, j])):
                rows[row[0], column] = value
            row[0] = row[0] + 1
        return body.get()

    return te.extern((total, 3), [kept, counts], statements, "rows", "int64")
