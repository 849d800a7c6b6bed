"""A clamped, mirrored or wrapped index costs nothing away from the borders."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tedsl.testing import count_instructions
from tests.support import AARCH64, fenced

BORDERS = {
    "edge": lambda x, n: te.min(te.max(x, 0), n - 1),
    "reflect": lambda x, n: n - 1 - te.abs(n - 1 - te.abs(x)),
    "symmetric": lambda x, n: te.if_then_else(
        x < 0, -x - 1, te.if_then_else(x >= n, 2 * n - 1 - x, x)
    ),
    "wrap": lambda x, n: x % n,
}
WIDTH = 1920


def smoothed(border, width, lanes, by_reduction=False, target=AARCH64):
    """Sums three neighbours. With no border, the row has an element more at each end."""
    row = te.placeholder((width if border else width + 2,), "uint8", "row")
    place = BORDERS.get(border, lambda x, _: x + 1)

    def total(x):
        k = te.reduce_axis((-1, 2))
        if by_reduction:
            return te.sum(row[place(x + k, width)], axis=k)
        return row[place(x - 1, width)] + row[x if border else x + 1] + row[place(x + 1, width)]

    out = te.compute((width,), total)
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], lanes)[1] if lanes else out.op.axis[0])
    return tedsl.build(s, [row, out], target)


def expected(values, border):
    padded = np.pad(values, 1, border)
    return padded[:-2] + padded[1:-1] + padded[2:]


@pytest.mark.parametrize(
    ("border", "symbolic", "lanes", "by_reduction"),
    [
        *((each, symbolic, 16, False) for each in BORDERS for symbolic in (False, True)),
        ("edge", False, None, False),
        ("edge", True, None, False),
        ("reflect", False, 32, True),
    ],
)
def test_a_border_costs_few_instructions(rng, border, symbolic, lanes, by_reduction):
    width = te.size_var("n") if symbolic else WIDTH
    kernel, plain = (smoothed(each, width, lanes, by_reduction) for each in (border, None))
    values, out = rng.integers(0, 256, WIDTH + 2, "uint8"), np.empty(WIDTH, "uint8")
    least = count_instructions(plain, values, out)
    # The two vectors that wrap around a row of unknown length are gathered.
    allowed = 1.4 if symbolic and border == "wrap" else 1.2
    assert count_instructions(kernel, values[:WIDTH], out) < allowed * least
    assert_array_equal(out, expected(values[:WIDTH], border))


@pytest.mark.parametrize("lanes", [16, None])
@pytest.mark.parametrize("border", BORDERS)
def test_every_short_row_is_right(rng, border, lanes):
    kernel = smoothed(border, te.size_var("n"), lanes, target="llvm")
    for width in [*range(2, 70), 127, 128, 129]:
        values = rng.integers(0, 256, width, "uint8")
        assert_array_equal(kernel(fenced(values, width % 2)), expected(values, border), f"{width}")
