"""A target's caches: which of them holds data of some size, and how fast each gives it up."""

from tedsl.target import Target
from tedsl.target.speeds import speeds_of

# The share of each cache that one kernel can fill before conflicts and other cores evict its data.
_USABLE = 3 / 4, 3 / 4, 3 / 8
# How full each is when it starts to miss. Other cores use the last too.
_FIRST_MISSES = 0.75, 0.6, 0.55
# Hardware prefetchers miss about four lines before they pick up a stream.
RAMP_BYTES = 256


class Caches:
    """`capacities` are the usable bytes of the first, second and last cache.

    `cycles` are those to fetch one byte that the first, the second or the last does not hold.
    """

    def __init__(self, target: Target) -> None:
        speeds = speeds_of(target)
        first, second = target.cache_bytes(1), target.cache_bytes(2)
        self.sizes = first, second, max(speeds.last_cache, 2 * second)
        self.capacities = [int(x * share) for x, share in zip(self.sizes, _USABLE, strict=True)]
        self.cycles = [1 / each for each in speeds.bandwidths]

    def missed(self, competing: float) -> int:
        """How many caches miss, if this many bytes are touched between two uses of a line."""
        return sum(competing > each for each in self.capacities)

    def misses(self, level: int, competing: float) -> float:
        """The share of accesses that a cache misses. It rises from none to all around its size."""
        return min(max(competing / self.sizes[level] - _FIRST_MISSES[level], 0), 1)
