"""How fast each kind of core is.

The figures are round estimates. A row stands for every CPU of like design, at the clock and with
the memory of a common machine: for Cortex-A53, A72 and A76, the Raspberry Pi 3, 4 and 5.
`benchmarks/accuracy.py` checks the row of the machine that it runs on. Those of Zen 3 and Zen 5
are fitted to it, and no other has been checked.
"""

import functools
import re
from typing import NamedTuple

from tedsl.target.target import Target

_MB = 1 << 20


class Speeds(NamedTuple):
    gigahertz: float
    cores: int
    # The bytes that one vector pipe takes at once.
    datapath: int
    # In each cycle: vector multiply-adds, all vector arithmetic, shuffles, loads, stores, and
    # instructions of any kind.
    multiplies: float
    vectors: float
    shuffles: float
    loads: float
    stores: float
    issue: float
    # In cycles: until a multiply-add's result is ready; between two vector divisions; and between
    # two masked stores.
    latency: float
    division: float
    masked_store: float
    # The instructions that can wait for their operands while later ones start.
    window: int
    # The bytes in each cycle that one core gets from the second cache, the last, and memory.
    bandwidths: tuple[float, float, float]
    last_cache: int


# fmt: off
_GENERIC_X86 =  Speeds(3.3, 4, 32, 2, 3, 1, 2,   1,   4, 4,  5,  2,  96, (32, 20,  6), 32 * _MB)
_GENERIC_ARM =  Speeds(2.4, 4, 16, 2, 2, 2, 2,   1,   4, 4, 10,  8,  64, (20, 12,  5),  2 * _MB)
_IN_ORDER_ARM = Speeds(1.4, 4, 16, 1, 1, 1, 0.5, 1,   2, 8, 20, 12,   6, ( 6,  2,  2),  _MB // 2)

# The first row whose pattern matches a CPU's name applies.
_ROWS = {
    "znver1":   Speeds(3.4, 8, 16, 2, 4, 2, 2,   1,   5, 5,  3, 12,  64, (32, 16,  5),  8 * _MB),
    "znver2":   Speeds(3.5, 8, 32, 2, 4, 2, 2,   1,   5, 5,  5, 18,  96, (32, 20,  6), 16 * _MB),
    "znver3":   Speeds(3.5, 8, 32, 2, 4, 2, 2,   1,   6, 4,  3, 12,  96, (32, 20,  6), 32 * _MB),
    "znver4":   Speeds(3.7, 8, 32, 2, 4, 2, 2,   1,   6, 4,  3,  1,  96, (32, 20,  6), 32 * _MB),
    "znver5":   Speeds(4.0, 8, 64, 2, 4, 2, 2,   1,   8, 4,  3,  1, 160, (48, 28, 10), 32 * _MB),
    "skx|skylake.avx512|cascadelake|cooperlake|.*server|.*rapids.*":
                Speeds(3.0, 8, 64, 2, 2, 1, 2,   1,   5, 4, 11,  1,  96, (32, 10,  4), 32 * _MB),
    "x86-64-v4|cannonlake|icelake.client|tigerlake|rocketlake":
                Speeds(3.5, 4, 32, 2, 3, 2, 2,   2,   5, 4,  5,  1, 128, (32, 20,  6), 32 * _MB),
    "(alder|raptor|meteor|arrow|lunar|panther)lake.*":
                Speeds(4.0, 6, 32, 2, 3, 2, 3,   2,   6, 4,  5,  1, 128, (32, 16,  6), 24 * _MB),
    "cortex-a(15|17|57|72|73)":
                Speeds(1.5, 4, 16, 1, 1, 1, 1,   0.5, 3, 7, 14, 12,  32, (10,  3,  3),      _MB),
    "neoverse-n.*|ampere.*|cobalt.*":
                Speeds(3.0, 8, 16, 2, 2, 2, 2,   1,   4, 4, 10,  8,  64, (20, 12,  5), 32 * _MB),
    "cortex-x.*|neoverse-(v|512).*|grace|gb10|olympus|oryon.*|c1-(premium|ultra)":
                Speeds(3.0, 8, 16, 4, 4, 4, 3,   2,   6, 4,  8,  6, 128, (32, 16,  8), 32 * _MB),
    "apple-(m.|a1[4-9])":
                Speeds(3.2, 4, 16, 4, 4, 4, 3,   2,   8, 4,  2,  6, 160, (32, 20, 16), 16 * _MB),
}
# fmt: on


@functools.cache
def _row_of(cpu: str) -> Speeds | None:
    return next((row for names, row in _ROWS.items() if re.fullmatch(names, cpu)), None)


def speeds_of(target: Target) -> Speeds:
    row = _row_of(target.mcpu)
    if row is None and target.architecture.name == "x86_64":
        row = _GENERIC_X86
    elif row is None:
        is_small = target.is_in_order or target.architecture.pointer_bits == 32
        row = _IN_ORDER_ARM if is_small else _GENERIC_ARM
    return row._replace(datapath=min(row.datapath, target.vector_bytes))
