"""Matrix products: the right operand is packed in panels, and each tile is summed in registers."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.checks import check_tensor, is_constant, refusal, same_extent
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, register_tiles, unroll, unroll_factors
from tedsl.records import knobs_for
from tedsl.target.target import as_target
from tedsl.te import Schedule, Tensor

_BYTES = ("uint8", "int8")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` on the last two dimensions. The others broadcast, as in NumPy."""
    check_tensor("matmul", "left operand", a)
    check_tensor("matmul", "right operand", b)
    if min(a.ndim, b.ndim) < 2 or not same_extent(a.shape[-1], b.shape[-2]):
        raise refusal(
            "matmul",
            f"the shapes are {a.shape} and {b.shape}",
            "they must be (..., M, K) and (..., K, N)",
        )
    return _product("matmul", a, b, b.shape[-1], lambda batch, k, j: b[(*batch, k, j)], None)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape (out, in). 8-bit integers give exact int32."""
    check_tensor("dense", "data", x)
    check_tensor("dense", "weight", weight, "OI")
    if x.ndim < 2 or not same_extent(x.shape[-1], weight.shape[1]):
        raise refusal(
            "dense",
            f"the shapes are {x.shape} and {weight.shape}",
            "they must be (..., M, in) and (out, in)",
        )
    if bias is not None:
        check_tensor("dense", "bias", bias, "O")
        if not same_extent(bias.shape[0], weight.shape[0]):
            raise refusal(
                "dense", f"the bias has the shape {bias.shape}", f"it needs {weight.shape[:1]}"
            )
    if (
        x.dtype in _BYTES
        and weight.dtype in _BYTES
        and x.ndim == 2
        and all(isinstance(each, int) for each in weight.shape)
    ):
        from tedsl.ops.int8.dense import int8_dense

        return int8_dense(x, weight, bias, as_target())
    return _product("dense", x, weight, weight.shape[0], lambda _, k, j: weight[j, k], bias)


def _broadcast(name: str, a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    rank = max(len(a), len(b))
    shape = []
    for x, y in zip([1] * (rank - len(a)) + list(a), [1] * (rank - len(b)) + list(b), strict=True):
        if not (same_extent(x, y) or same_extent(x, 1) or same_extent(y, 1)):
            raise refusal(
                name,
                f"the batches {tuple(a)} and {tuple(b)} differ",
                "make each pair of extents equal, or one of them 1",
            )
        shape.append(y if same_extent(x, 1) else x)
    return shape


def _own(batch: Sequence[Any], shape: Sequence[Any]) -> list[Any]:
    """An operand's batch indices, from the result's."""
    trailing = batch[len(batch) - len(shape) :]
    return [0 if same_extent(extent, 1) else at for at, extent in zip(trailing, shape, strict=True)]


def _product(
    name: str, a: Tensor, b: Tensor, columns: Any, right: Callable[..., Any], bias: Tensor | None
) -> Tensor:
    is_bytes = a.dtype in _BYTES and b.dtype in _BYTES
    if a.dtype != b.dtype and not is_bytes:
        raise refusal(name, f"the operands are {a.dtype} and {b.dtype}", "give both one type")
    dtype, target = "int32" if is_bytes else a.dtype, as_target()
    rows, depth = a.shape[-2:]
    batch, bits = _broadcast(name, a.shape[:-2], b.shape[:-2]), max(32, a.dtype.bits)
    knobs = knobs_for(f"{name}({a.dtype}{list(a.shape)}, {b.dtype}{list(b.shape)})", target)
    # More rows than the first cache has ways would evict each other when they are 4 KB apart.
    tiles = sorted(register_tiles(target, rows, columns, bits), key=lambda tile: tile[0] > 8)
    height, width = knobs.choice("tile", tiles)
    # A band of rows stays in the second cache while all the panels pass it.
    fitting = max(1, target.cache_bytes(2) // 2 // max(1, height * estimate(depth) * bits // 8))
    strips = ceil_div(estimate(rows), height) or 1
    even = ceil_div(strips, ceil_div(strips, fitting))
    band = height * knobs.choice(
        "band", list(dict.fromkeys([even, ceil_div(even, 2), 2 * even, strips]))
    )

    def packed_element(*indices: Any) -> Any:
        *own, panel, k, lane = indices
        return right(own, k, panel * width + lane).astype(dtype)

    names = [f"b{at}" for at in range(len(batch))]
    packed_shape = (*b.shape[:-2], ceil_div(columns, width), depth, width)
    packed = te.compute(
        packed_shape,
        packed_element,
        "packed",
        varargs_names=[*names[: b.ndim - 2], "panel", "k", "lane"],
    )
    k = te.reduce_axis((0, depth), "k")

    def accumulate(*indices: Any) -> Any:
        *outer, i, panel, lane = indices
        left = a[(*_own(outer, a.shape[:-2]), i, k)].astype(dtype)
        return te.sum(left * packed[(*_own(outer, b.shape[:-2]), panel, k, lane)], axis=k)

    sums = te.compute(
        (*batch, rows, packed_shape[-3], width),
        accumulate,
        "sums",
        varargs_names=[*names, "i", "panel", "lane"],
    )

    def apply(s: Schedule, group: Group) -> None:
        stage = s[group.last]
        *outer, i, j = stage.op.axis
        bands, i = stage.split(i, band)
        strip, panel, row, lane = stage.tile(i, j, height, width)
        stage.reorder(bands, panel, strip, row, lane)
        work = estimate(*batch, rows, depth, columns) // target.lanes(bits)
        fused = parallelize(stage, [*outer, bands, panel], 8 * work if strips == 1 else work)
        stage.unroll(row)
        stage.vectorize(lane)
        if band >= estimate(rows) and not is_constant(b):
            # Each panel is used once, so it is packed just in time, and never leaves the cache.
            s[packed].compute_at(stage, fused)
        else:
            parallelize(s[packed], s[packed].op.axis[:-2], estimate(*packed_shape))
            if estimate(*packed_shape) * bits // 8 > target.cache_bytes(2):
                stage.prefetch(packed, fused, 1)
        s[packed].vectorize(s[packed].op.axis[-1])
        tile = s[sums]
        tile.compute_at(stage, strip)
        *_, tile_row, tile_panel, tile_lane = tile.op.axis
        steps, step = tile.split(k, unroll_factors(target)[0])
        tile.reorder(tile_panel, steps, step, tile_row, tile_lane)
        unroll(tile, [step, tile_row])
        tile.vectorize(tile_lane)

    def element(*indices: Any) -> Any:
        *outer, j = indices
        total = sums[(*outer, j // width, j % width)]
        return total if bias is None else total + bias[j]

    recipe = Recipe((packed, sums), target, apply)
    return te.compute(
        (*batch, rows, columns), element, name, attrs=recipe.attrs, varargs_names=[*names, "i", "j"]
    )
