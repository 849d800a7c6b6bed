"""Random numbers that are a function of a seed and a position, so any schedule gives the same.

The function is Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random
numbers: as easy as 1, 2, 3" (2011). It only adds, rotates and exclusive-ors, so it vectorises.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.expr import Const, Expr
from tedsl.ops.cumulative import cumsum
from tedsl.ops.declaring.checks import check_floats, check_rank, refusal
from tedsl.ops.declaring.requirements import operator
from tedsl.ops.declaring.sizes import Size, flat_position
from tedsl.ops.softmax import softmax
from tedsl.te import Tensor

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA

Pair = tuple[Any, Any]


def _word(value: Any) -> Any:
    return te.const(value, "uint32")


def threefry(key: Pair, counter: Pair) -> Pair:
    """Two random words, from two pairs of uint32."""
    keys = *key, key[0] ^ key[1] ^ _word(_PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            a = a + b
            b = (b << _word(bits) | b >> _word(32 - bits)) ^ a
        a, b = a + keys[step % 3], b + (keys[(step + 1) % 3] + _word(step))
    return a, b


def _halves(number: Any) -> Pair:
    wide = number.dtype.bits > 32
    return number.astype("uint32"), (number >> 32).astype("uint32") if wide else _word(0)


def _key(name: str, seed: Any) -> Pair:
    key = _word(0), _word(0)
    for each in seed if isinstance(seed, list | tuple) else [seed]:
        if isinstance(each, numbers.Integral):
            each = te.const(int(each) % 2**64, "uint64")
        is_integer = isinstance(each, Tensor | Expr) and each.dtype.is_integer
        if not is_integer or (isinstance(each, Tensor) and each.ndim):
            remedy = "give an integer, a te.var, an integer tensor of rank 0, or a list of those"
            raise refusal(name, f"the seed is {each!r:.60}", remedy)
        key = threefry(key, _halves(each.asobject().astype("int64")))
        if not isinstance(key[0], Const):
            stored = te.compute((2,), lambda i: te.if_then_else(i.equal(0), *key), "key")
            key = stored[0], stored[1]
    return key


def _drawn(
    name: str, shape: Sequence[Size], seed: Any, dtype: Any, value: Callable[[Pair], Any]
) -> Tensor:
    if not as_dtype(dtype).is_float:
        raise refusal(name, f"the dtype is {dtype}", "give a float type")
    key, shape = _key(name, seed), te.placeholder(shape).shape
    words = lambda at: threefry(key, _halves(flat_position(at, shape)))
    return te.compute(shape, lambda *at: value(words(at)).astype(dtype), name)


def _unit(words: Sequence[Any], dtype: Any) -> Any:
    """From 0 to just below 1, with as many bits as the type holds and the words have."""
    if as_dtype(dtype).bits < 64:
        bits = 24 if as_dtype(dtype).bits == 32 else 8
        return (words[0] >> _word(32 - bits)).astype("int32").astype("float32") * 2.0**-bits
    low = (words[1] >> _word(11)).astype("int32").astype("float64") if words[1:] else 0.0
    return (words[0].astype("float64") + low * 2.0**-21) * 2.0**-32


@operator
def random_uniform(
    shape: Sequence[Size], seed: Any, low: float = 0.0, high: float = 1.0, dtype: Any = "float32"
) -> Tensor:
    """Numbers that are spread evenly from `low` to `high`. The same seed gives the same ones.

    A seed is an integer, a `te.var`, an integer tensor of rank 0, or a list of those.
    """
    value = lambda words: _unit(words, dtype) * (high - low) + low
    return _drawn("random_uniform", shape, seed, dtype, value)


@operator
def random_normal(
    shape: Sequence[Size], seed: Any, mean: float = 0.0, scale: float = 1.0, dtype: Any = "float32"
) -> Tensor:
    """Normally distributed numbers, for a seed as in `random_uniform`."""
    wide = "float64" if as_dtype(dtype).bits == 64 else "float32"

    def value(words: Pair) -> Any:
        radius = te.sqrt(te.log(1 - _unit(words[:1], wide)) * -2)
        return radius * te.cos(_unit(words[1:], wide) * (2 * math.pi)) * scale + mean

    return _drawn("random_normal", shape, seed, dtype, value)


@operator
def random_choice(logits: Tensor, count: Size, seed: Any) -> Tensor:
    """`count` int64 positions along the last axis, each drawn by the softmax of the logits."""
    check_floats("random_choice", logits, "logits")
    check_rank("random_choice", "logits", logits, 1)
    *rows, classes = logits.shape
    wide = te.compute(logits.shape, lambda *i: logits(*i).astype("float64"), "logits")
    totals = cumsum(softmax(wide))
    draws = random_uniform([*rows, count], seed, dtype="float64")
    k = te.reduce_axis((0, classes - 1), "k")

    def choice(*at: Any) -> Any:
        is_past = totals(*at[:-1], k) <= draws(*at) * totals(*at[:-1], classes - 1)
        return te.sum(is_past.astype("int64"), axis=k)

    return te.compute(draws.shape, choice, "random_choice")
