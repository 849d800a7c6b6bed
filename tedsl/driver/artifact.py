"""What a build produces. It is the same whether it is then run, emulated or exported."""

from dataclasses import dataclass

import numpy as np

from tedsl.backend.compiler import Compiled
from tedsl.driver.signature import Signature


@dataclass(frozen=True, eq=False)
class Artifact:
    """Optimised code, the block of constants that it reads, and how it is called.

    `strided` names the arguments that `binds` gave strides.
    """

    compiled: Compiled
    constants: np.ndarray
    signature: Signature
    strided: tuple[str, ...]
