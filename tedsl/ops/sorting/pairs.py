"""A list of keys with their positions, inside an extern, and the statements that sort it.

Sorting is stable and takes linear time. A short list is ranked by comparing every two keys, with
vectors. A long one is sorted a byte at a time from the lowest, skipping bytes that all keys share.
"""

from collections.abc import Callable
from typing import Any

from tedsl import te
from tedsl.compute.statements import BodyBuilder
from tedsl.ir.dtypes import DType
from tedsl.ops.declaring.sizes import Size, position_type, smaller
from tedsl.ops.sorting.keys import BLOCK

# Up to this many keys, ranking is quicker than clearing and summing a table for each byte.
_SHORT = 96
# How many more keys than twice those wanted may gather before the worst are dropped.
_SPARE = 16


class Pairs:
    """Room for the `most` least of `size` keys. The first `length[0]` places are in use."""

    def __init__(self, body: BodyBuilder, key_type: DType, size: Size, most: Size) -> None:
        self._body, self._size, self._bytes = body, size, key_type.bytes
        self._type = position_type(size)
        room = smaller(size + 1, 2 * most + (_SPARE + BLOCK))
        # Each has two sides, and sorting moves the pairs from one to the other.
        self._keys = body.allocate(key_type, (2, room), "keys")
        self._positions = body.allocate(self._type, (2, room), "positions")
        self.length = body.allocate(self._type, (1,), "length")

    def key(self, at: Any) -> Any:
        return self._keys[0, at]

    def position(self, at: Any) -> Any:
        return self._positions[0, at]

    def put(self, at: Any, key: Any, position: Any) -> None:
        self._keys[0, at] = key
        self._positions[0, at] = position

    def sort_all(self, key: Callable[[Any], Any]) -> None:
        """Holds `key(position)` for every position, in order."""
        with self._body.for_range(0, self._size, "j", self._type, "vectorize") as j:
            self.put(j, key(j), j)
        self.length[0] = self._size
        self.sort()

    def sort_least(
        self, key: Callable[[Any], Any], minimum: Callable[[Any], Any], count: Any, last: Any = None
    ) -> None:
        """Holds the `count` least keys in order, or fewer if there are not as many up to `last`.

        `minimum(block)` is the least key of each block. Keys are gathered until there are too many,
        then sorted and cut, and only those that beat the last one kept are gathered after that.
        """
        body, length, kind = self._body, self.length, self._keys.dtype
        bound = body.allocate(kind, (1,), "bound")
        bound[0], length[0] = te.max_value(kind) if last is None else last, 0
        blocks = (self._size + (BLOCK - 1)) // BLOCK
        with body.if_scope(te.all(count > 0, count <= blocks)):
            self._tighten(bound, minimum, blocks, count)
        with body.if_scope(count > 0), body.for_range(0, blocks, "block", self._type) as block:
            start, stop = block * BLOCK, te.min(block * BLOCK + BLOCK, self._size)
            with (
                body.if_scope(minimum(block) <= bound[0]),
                body.for_range(start, stop, "j", self._type) as j,
            ):
                self.put(length[0], key(j), j)
                length[0] = length[0] + (key(j) <= bound[0]).astype(self._type)
            is_crowded = (length[0] - _SPARE) // 2 >= count
            with body.if_scope(te.any(is_crowded, stop >= self._size)):
                self.sort()
                with body.if_scope(length[0] >= count):
                    # A later key that only equals this one loses. Zero has nothing below it.
                    length[0], bound[0] = count, te.max(self.key(count - 1), 1) - 1

    def _tighten(self, bound: Any, minimum: Callable[[Any], Any], blocks: Size, count: Any) -> None:
        """Deals the blocks into `count` piles. Each has a key that is at most the greatest of their
        least ones, so no key above that is wanted."""
        body, keys = self._body, self._keys
        piles = lambda kind: body.for_range(0, count, "pile", self._type, kind)
        with piles("vectorize") as pile:
            keys[0, pile] = minimum(pile)
        with (
            body.for_range(1, blocks // count, "deal", self._type) as deal,
            piles("serial") as pile,
        ):
            keys[0, pile] = te.min(keys[0, pile], minimum(deal * count + pile))
        with piles("serial") as pile:
            keys[0, 0] = te.max(keys[0, 0], keys[0, pile])
        bound[0] = te.min(bound[0], keys[0, 0])

    def sort(self) -> None:
        body, keys, positions = self._body, self._keys, self._positions
        side = body.allocate("int32", (1,), "side")
        with body.if_scope(self.length[0] <= _SHORT):
            self._rank()
            side[0] = 1
        with body.else_scope():
            self._distribute(side)
        with body.if_scope(side[0] > 0), self._each("vectorize") as i:
            self.put(i, keys[1, i], positions[1, i])

    def _each(self, kind: str = "serial") -> Any:
        return self._body.for_range(0, self.length[0], "i", self._type, kind)

    def _rank(self) -> None:
        """Moves each pair to the other side, after all that are less or are equal and earlier."""
        body, keys, positions = self._body, self._keys, self._positions
        ranks = body.allocate("int32", (_SHORT,), "ranks")
        own = body.allocate(keys.dtype, (1,), "key")
        with self._each("vectorize") as i:
            ranks[i] = 0
        with self._each() as j:
            own[0] = keys[0, j]
            with self._each("vectorize") as i:
                is_before = te.any(own[0] < keys[0, i], te.all(own[0].equal(keys[0, i]), j < i))
                ranks[i] = ranks[i] + is_before.astype("int32")
        with self._each() as i:
            keys[1, ranks[i]] = keys[0, i]
            positions[1, ranks[i]] = positions[0, i]

    def _distribute(self, side: Any) -> None:
        """Sorts by each byte in turn, and sets `side[0]` to where the pairs end up."""
        body, keys, positions = self._body, self._keys, self._positions
        starts = body.allocate(self._type, (self._bytes, 256), "starts")
        total = body.allocate(self._type, (1,), "total")
        digit = lambda key, at: ((key >> te.const(8 * at, keys.dtype)) & 255).astype("int32")
        with body.for_range(0, self._bytes * 256, "bucket", kind="vectorize") as bucket:
            starts[bucket] = 0
        with self._each() as i:
            for at in range(self._bytes):
                starts[at, digit(keys[0, i], at)] = starts[at, digit(keys[0, i], at)] + 1
        side[0] = 0
        with (
            body.for_range(0, self._bytes, "byte") as byte,
            body.if_scope(starts[byte, digit(keys[side[0], 0], byte)] < self.length[0]),
        ):
            total[0] = 0
            with body.for_range(0, 256, "bucket") as bucket:
                total[0] = total[0] + starts[byte, bucket]
                starts[byte, bucket] = total[0] - starts[byte, bucket]
            with self._each() as i:
                own = digit(keys[side[0], i], byte)
                total[0] = starts[byte, own]
                starts[byte, own] = total[0] + 1
                keys[1 - side[0], total[0]] = keys[side[0], i]
                positions[1 - side[0], total[0]] = positions[side[0], i]
            side[0] = 1 - side[0]
