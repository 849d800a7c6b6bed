"""What a build produces. It is the same whether it is then run, emulated, exported or cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from tedsl.backend.compile.compiler import Compiled
from tedsl.driver.signature import Formula, Signature

if TYPE_CHECKING:
    from tedsl.lower.memory.report import MemoryPlan
    from tedsl.lower.remarks import Remark
    from tedsl.lower.work import LoopCost


@dataclass(frozen=True)
class Setup:
    """LLVM IR for the target, which computes the stages that depend on constants alone.

    Each of its `pointers` says whether it is into the sources or the block, and at what offset.
    """

    entry: str
    parts: Sequence[str]
    pointers: Sequence[tuple[bool, int]]


@dataclass(frozen=True)
class Expansion:
    """How a library computes its block of constants from the smaller, declared ones: the sources.

    `copies` go from the sources to the block: two offsets and a size. The sources are the
    artifact's constants from `sources_start` on.
    """

    setups: Sequence[Setup]
    copies: Sequence[tuple[int, int, int]]
    sources_start: int
    block_bytes: int
    workspace_bytes: int


@dataclass(frozen=True, eq=False)
class Artifact:
    """Optimised code, the block of constants that it reads, and how it is called.

    `objects` is the machine code, unless it is for another machine than the one that built it.
    `strided` names the arguments that `binds` gave strides. `conditions` are for a front end: see
    `blueprint_of`. So are `suspects`: for a status of a host graph's check, the name of
    the variable whose value is given as the index. `loops` are by function and label.
    """

    compiled: Compiled
    objects: tuple[bytes, ...]
    signature: Signature
    strided: tuple[str, ...]
    memory: "MemoryPlan"
    remarks: "tuple[Remark, ...]"
    loops: "Mapping[tuple[str, str], LoopCost]" = field(default_factory=dict)
    conditions: tuple[Formula, ...] = ()
    suspects: Mapping[int, str] = field(default_factory=dict)
    constants: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    expansion: Expansion | None = None


@dataclass(frozen=True)
class Recipe:
    """How this machine fills a block of constants from the declared ones, which it has by number.

    The kernel reads the first `read_bytes`. `copies` has a constant's number and its offset. The
    set-up is `objects`, and each of its `pointers` is a declared constant, an offset in the block,
    or so many bytes that only the set-up uses.
    """

    read_bytes: int
    size: int
    copies: Sequence[tuple[int, int]]
    expansion: Expansion | None = None
    objects: Sequence[bytes] = ()
    pointers: Sequence[tuple[Literal["declared", "block", "spare"], int]] = ()
    # The bytes of its arena, and of each thread.
    workspace: tuple[int, int] = (0, 0)
    messages: Sequence[str] = ()


class Blueprint(NamedTuple):
    """An artifact that lacks only its constants, and the recipe for those of each of its units."""

    artifact: Artifact
    recipes: Sequence[Recipe]
