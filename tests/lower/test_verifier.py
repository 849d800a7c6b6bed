"""The verifier that the random schedules run under rejects each kind of malformed IR."""

import pytest

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import compact
from tedsl.ir.dtypes import FLOAT32, INT32
from tests.verifier import MalformedError, verify

BUFFER = compact("B", FLOAT32, [8])
LOOP = index.counter("i", 0, 8)
ONE = builder.const(1, FLOAT32)
STORE = s.Store(BUFFER, LOOP, ONE)


def looped(body, kind="range", var=LOOP):
    return s.For(var, index.ZERO, index.lift(8), kind, body)


def test_a_well_formed_loop_passes():
    assert verify(s.Allocate(BUFFER, looped(STORE))) is None


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (STORE, "has no value"),
        (looped(looped(STORE)), "bound inside itself"),
        (s.block([s.Allocate(BUFFER, looped(STORE)), looped(STORE)]), "out of scope"),
        (looped(s.Store(BUFFER, e.Ramp(LOOP, index.ONE, 4), ONE)), "stored as float32x4"),
        (looped(s.Store(BUFFER, LOOP, e.Binary("add", ONE, builder.const(1, INT32)))), "mixes"),
        (looped(looped(STORE, "parallel"), "parallel", index.counter("j", 0, 8)), "nested"),
        (looped(STORE, "unrolled"), "still unrolled"),
        (looped(s.Store(BUFFER, BUFFER.at([LOOP]), ONE)), "Position is left"),
    ],
)
def test_malformed_ir_is_rejected(body, complaint):
    with pytest.raises(MalformedError, match=complaint):
        verify(body, removed=("unrolled", e.Position))
