"""What a build produces. It is the same whether it is then run, emulated, exported or cached."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tedsl.backend.compiler import Compiled
from tedsl.driver.signature import Formula, Signature

if TYPE_CHECKING:
    from tedsl.driver.cache.key import Key
    from tedsl.lower.memory.report import MemoryPlan
    from tedsl.lower.remarks import Remark


@dataclass(frozen=True, eq=False)
class Artifact:
    """Optimised code, the block of constants that it reads, and how it is called.

    `objects` is the machine code, unless it is for another machine than the one that built it.
    `strided` names the arguments that `binds` gave strides. `conditions` are for a front end: see
    `build_with_conditions`. `key` finds it in the cache.
    """

    compiled: Compiled
    objects: tuple[bytes, ...]
    constants: np.ndarray
    signature: Signature
    strided: tuple[str, ...]
    memory: "MemoryPlan"
    remarks: "tuple[Remark, ...]"
    conditions: tuple[Formula, ...] = ()
    key: "Key | None" = None
