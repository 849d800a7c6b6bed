"""How an operator tells `ops.schedule` what to do with the stages that it declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tedsl.target import Target
from tedsl.te import Schedule, Tensor

_KEY = "recipe"


@dataclass(frozen=True)
class Group:
    """An operator with the elementwise stages that are fused onto it.

    `last` is the stage to tile; the operator's result and all between are already inlined.
    `blocks` gives the channel block of each NCHW tensor that is stored as NCHWc.
    """

    last: Tensor
    blocks: Mapping[Tensor, int]
    target: Target

    @property
    def block(self) -> int | None:
        """If `last` is stored blocked, its channel axis must be split, and vectorised."""
        return self.blocks.get(self.last)


@dataclass(frozen=True, eq=False)
class Recipe:
    """`apply` schedules `stages`, the operator's own inner tensors, and its group's last stage.

    The result that carries a recipe must not be a reduction, so that it can be inlined.
    `block` is the channel block that the operator likes its NCHW data and result to have. With
    `follows`, it has no liking of its own, and keeps the block of that input.
    """

    stages: tuple[Tensor, ...]
    target: Target
    apply: Callable[[Schedule, Group], None]
    block: int | None = None
    follows: Tensor | None = None

    @property
    def attrs(self) -> dict[str, "Recipe"]:
        """To pass as the `attrs` of the operator's result."""
        return {_KEY: self}


def recipe_of(tensor: Tensor) -> Recipe | None:
    recipe = tensor.op.attrs.get(_KEY)
    return recipe if isinstance(recipe, Recipe) else None
