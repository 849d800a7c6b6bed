"""A checked matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.checks import refusal, same_extent
from tedsl.ops.recipe import Recipe
from tedsl.ops.tiling import estimate
from tedsl.target import Target
from tedsl.te import Tensor


@dataclass(frozen=True, eq=False)
class Product:
    """`a @ b + bias`, or with `is_transposed` `a @ b.T + bias`, summed in `dtype`."""

    name: str
    a: Tensor
    b: Tensor
    is_transposed: bool
    bias: Tensor | None
    dtype: str
    target: Target

    @property
    def sizes(self) -> tuple[Any, Any, Any]:
        """Rows, depth and columns."""
        return self.a.shape[-2], self.a.shape[-1], self.b.shape[-2 if self.is_transposed else -1]

    @property
    def bits(self) -> int:
        return max(32, self.a.dtype.bits)

    @property
    def batch(self) -> list[Any]:
        """The leading extents of the two operands, broadcast."""
        rank = max(self.a.ndim, self.b.ndim)
        left, right = ((1,) * (rank - each.ndim) + each.shape[:-2] for each in (self.a, self.b))
        shape = []
        for x, y in zip(left, right, strict=True):
            if not (same_extent(x, y) or same_extent(x, 1) or same_extent(y, 1)):
                raise refusal(
                    self.name,
                    f"the batches of {self.a.shape} and {self.b.shape} differ",
                    "make each pair of extents equal, or one of them 1",
                )
            shape.append(y if same_extent(x, 1) else x)
        return shape

    @property
    def work(self) -> int:
        """Vector multiply-adds, or for a thin product the vectors that it waits to load."""
        rows, depth, columns = self.sizes
        return (
            estimate(*self.batch, depth, columns)
            * max(estimate(rows), 4)
            // self.target.lanes(self.bits)
        )

    @property
    def workload(self) -> str:
        """What tuning records know it by, so neither this text nor a knob's name may change."""
        operands = (f"{each.dtype}{list(each.shape)}" for each in (self.a, self.b))
        return f"{self.name}({', '.join(operands)})"

    def left(self, batch: Sequence[Any], i: Any, k: Any) -> Any:
        return self.a[(*own_batch(batch, self.a), i, k)].astype(self.dtype)

    def right(self, batch: Sequence[Any], k: Any, j: Any) -> Any:
        element = (j, k) if self.is_transposed else (k, j)
        return self.b[(*own_batch(batch, self.b), *element)].astype(self.dtype)

    def result(self, total: Callable[..., Any], recipe: Recipe) -> Tensor:
        def element(*indices: Any) -> Any:
            return (
                total(*indices) if self.bias is None else total(*indices) + self.bias[indices[-1]]
            )

        rows, _, columns = self.sizes
        return batched(self.batch, {"i": rows, "j": columns}, element, self.name, recipe)


def own_batch(batch: Sequence[Any], operand: Tensor) -> list[Any]:
    """An operand's batch indices, from the result's."""
    shape = operand.shape[:-2]
    pairs = zip(batch[len(batch) - len(shape) :], shape, strict=True)
    return [0 if same_extent(extent, 1) else at for at, extent in pairs]


def batched(
    batch: Sequence[Any],
    axes: dict[str, Any],
    element: Callable[..., Any],
    name: str,
    recipe: Recipe | None = None,
) -> Tensor:
    """A stage with these named axes after those of a batch."""
    names = [*(f"b{at}" for at in range(len(batch))), *axes]
    return te.compute(
        (*batch, *axes.values()),
        element,
        name,
        attrs=recipe.attrs if recipe else None,
        varargs_names=names,
    )
