"""`einsum`: it multiplies the cheapest pair first, and sums a letter once nothing else has it."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import mul
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import widened
from tedsl.ops.declaring.broadcasting import broadcast_read, broadcast_shape
from tedsl.ops.declaring.checks import check_tensor, refusal
from tedsl.ops.declaring.operands import converted, typical
from tedsl.ops.declaring.precision import factor
from tedsl.ops.declaring.requirements import Misfit, operator
from tedsl.ops.declaring.sizes import Size
from tedsl.te import Tensor


@operator
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The sum of products that an equation such as `"ij,jk->ik"` describes, as in NumPy."""
    for each in operands:
        check_tensor("einsum", "operand", each)
    dtypes = {str(each.dtype) for each in operands}
    if not isinstance(equation, str) or len(dtypes) != 1:
        raise refusal(
            "einsum",
            f"it has the equation {equation!r:.60} and operands of {sorted(dtypes)}",
            "give a string, and then tensors of one type",
        )
    wide = [factor(x) if operands[1:] else converted(x, x.dtype.widened) for x in operands]
    terms, result = _subscripts(equation, [each.ndim for each in wide])
    sizes: dict[str, Size] = {}
    for term, operand in zip(terms, wide, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            (sizes[letter],) = broadcast_shape([sizes.get(letter, 1)], [size])
    factors = list(zip(terms, wide, strict=True))
    while len(factors) > 2:
        letters = lambda places: dict.fromkeys(x for at in places for x in factors[at][0])
        work = lambda pair: math.prod(typical(sizes[each]) for each in letters(pair))
        pair = min(itertools.combinations(range(len(factors)), 2), key=work)
        later = {*result, *letters(at for at in range(len(factors)) if at not in pair)}
        kept = [each for each in letters(pair) if each in later]
        factors[pair[0]] = kept, _contracted([factors[at] for at in pair], kept, sizes)
        del factors[pair[1]]
    return converted(_contracted(factors, result, sizes), operands[0].dtype)


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Each operand's letters and the result's. An ellipsis becomes numbers that count down."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = [re.findall(r"\.\.\.|.", each) for each in left.split(",")]
    if len(written) != len(ranks):
        raise Misfit(f"the equation {equation!r} is not for {len(ranks)} operands")

    def expanded(term: Sequence[str], count: int) -> list[str]:
        numbers = [str(at) for at in range(count, 0, -1)]
        return [each for letter in term for each in (numbers if letter == "..." else [letter])]

    counts = [
        rank - len(term) + 1 if "..." in term else 0
        for term, rank in zip(written, ranks, strict=True)
    ]
    terms = list(map(expanded, written, counts))
    uses = Counter(letter for term in written for letter in term if letter != "...")
    implied = ["...", *sorted(letter for letter, count in uses.items() if count == 1)]
    result = expanded(re.findall(r"\.\.\.|.", right) if arrow else implied, max(counts))
    is_known = {*result} <= {letter for term in terms for letter in term} and len({*result}) == len(
        result
    )
    if not is_known or [*map(len, terms)] != [*ranks] or not all(map(str.isalpha, uses)):
        raise Misfit(f"the equation {equation!r} does not fit operands of the ranks {ranks}")
    return terms, result


def _contracted(
    factors: Sequence[tuple[Sequence[str], Tensor]], kept: Sequence[str], sizes: Mapping[str, Size]
) -> Tensor:
    summed = dict.fromkeys(letter for term, _ in factors for letter in term if letter not in kept)
    axes = {letter: te.reduce_axis((0, sizes[letter]), f"k{letter}") for letter in summed}

    def element(*i: Any) -> Any:
        at = axes | dict(zip(kept, i, strict=True))
        reads = (broadcast_read(operand, [at[x] for x in term]) for term, operand in factors)
        value = functools.reduce(mul, map(widened, reads))
        return te.sum(value, axis=list(axes.values())) if axes else value

    return te.compute([sizes[letter] for letter in kept], element, "einsum")
