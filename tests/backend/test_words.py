"""Small integers on their way to floats stay in 32-bit lanes on x86."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tedsl.testing import inner_loops
from tests.support import can_run

_X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
_ROWS = 1029


def built(cpu, dtype, fields, level):
    """Each result takes every field of its row, as in a block of weights."""
    target = tedsl.Target(_X86 + cpu)
    x = te.placeholder((_ROWS, fields), dtype)
    y = te.compute((_ROWS,), lambda i: sum(level(x[i, at]) * (at + 1.0) for at in range(fields)))
    s = te.create_schedule(y.op)
    s[y].vectorize(s[y].split(y.op.axis[0], target.lanes(32))[1])
    return tedsl.build(s, [x, y], target)


LEVELS = {
    "whole": lambda x: x.astype("float32"),
    "low bits": lambda x: ((x & 3).astype("int32") - 2).astype("float32"),
    "middle bits": lambda x: (x >> 3 & 7).astype("float32") - 3.5,
    "high bits": lambda x: ((x >> 4).astype("int32") - 8).astype("float32"),
}


@pytest.mark.parametrize("cpu", ["haswell", "znver4"])
@pytest.mark.parametrize(
    ("dtype", "fields"), [("uint8", 4), ("int8", 16), ("uint8", 32), ("int16", 4), ("uint16", 2)]
)
def test_fields_of_words_have_numpys_values(rng, cpu, dtype, fields):
    if not can_run(_X86 + cpu):
        pytest.skip("this machine cannot run the target")
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (_ROWS, fields), dtype, endpoint=True)
    for level in LEVELS.values():
        assert_array_equal(built(cpu, dtype, fields, level)(x), level(x) @ np.arange(1, fields + 1))


@pytest.mark.parametrize(("cpu", "level"), [("haswell", "low bits"), ("znver4", "high bits")])
def test_a_level_is_one_shift_and_one_lookup(cpu, level):
    text = inner_loops(built(cpu, "uint8", 4, LEVELS[level]))[0].text
    assert "vperm" in text
    assert not any(each in text for each in ("vpmovzx", "vpmovsx", "vcvt", "vpand"))
