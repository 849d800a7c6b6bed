"""A declaration with no meaning is refused at the user's line, with a remedy."""

import math

import pytest

import tedsl
from tedsl import DeclarationError, te

A = te.placeholder((8,), name="A")
M = te.placeholder((8, 8), "int32", name="M")
B = te.compute((8,), lambda i: A[i] + 1, name="B")
k = te.reduce_axis((0, 8), "k")
n = te.var("n")


def vector(function):
    return te.compute((8,), function)


def lowered(output, args):
    return tedsl.lower(te.create_schedule(output.op), args)


def capped_at(limit):
    return te.comm_reducer(lambda x, y: te.min(x + y, limit), lambda t: te.const(0, t))


def largest_from(identity):
    return te.comm_reducer(te.max, lambda _: identity)


CASES = [
    (lambda: vector(lambda i: te.if_then_else(i > 0 and i < 5, A[i], 0.0)), "te.all"),
    (lambda: vector(lambda i: A[i] if i > 0 else 0.0), "te.if_then_else"),
    (lambda: vector(lambda i: max(A[i], 0.0)), "te.max"),
    (lambda: vector(lambda i: math.exp(A[i])), "te.exp"),
    (lambda: vector(lambda i: round(A[i])), "te.round"),
    (lambda: vector(lambda i: [1.0, 2.0][i]), "te.constant"),
    (lambda: vector(lambda i: sum(A[at] for at in range(n))), "te.reduce_axis"),
    (lambda: te.placeholder((te.ceil(n.astype("float32") / 4).astype("int32"),)), r"n \+ 3"),
    (lambda: te.placeholder((n.astype("int8"),)), "integer arithmetic"),
    (lambda: vector(lambda i: capped_at(i.astype("float32"))(A[k], axis=k)), "or an axis"),
    (lambda: lowered(vector(lambda i: largest_from(n)(M[i, k], k, init=0)), [M]), "`n`"),
    (lambda: vector(lambda i: A[i / 2]), "`//`"),
    (lambda: vector(lambda i: A[A[i]]), "astype"),
    (lambda: vector(lambda i: M[i]), "2 dimensions and is used with 1"),
    (lambda: vector(lambda i: A[i, i]), "1 dimensions and is used with 2"),
    (lambda: vector(lambda i: A[1:3]), "one index for each dimension"),
    (lambda: vector(lambda i, j: A[i]), "takes 2 indices"),
    (lambda: vector(lambda i: None), "not a scalar expression"),
    (lambda: vector(lambda i: A[k]), "uses the axis `k` where it has no value"),
    (lambda: vector(lambda i: te.sum(A[i], axis=i)), "te.reduce_axis"),
    (lambda: vector(lambda i: te.max(A[i], axis=B.op.axis[0])), "axis"),
    (lambda: vector(lambda i: te.sum(A[k], axis=[k, k])), "twice"),
    (lambda: te.compute((8,), A[0]), "needs a function"),
    (lambda: te.placeholder((-1,)), "negative extent"),
    (lambda: te.placeholder((2.5,)), "not an integer"),
    (lambda: te.placeholder((M[0, 0],)), "made of sizes"),
    (lambda: te.placeholder((4,), "flaot32"), "did you mean `float32`"),
    (lambda: te.reduce_axis(8), "give a pair"),
    (lambda: te.constant(["a"]), "unknown dtype"),
    (lambda: lowered(B, [B]), "the input `A` is not in the arguments"),
    (lambda: lowered(B, [A, A, B]), "listed twice"),
    (lambda: lowered(C := vector(lambda i: A[i] + n), [A, C]), "add the variable"),
]


@pytest.mark.parametrize(("declare", "message"), CASES)
def test_the_error_gives_the_line_and_the_remedy(declare, message):
    with pytest.raises(DeclarationError, match=message) as refusal:
        declare()
    assert "(test_declaration_errors.py:" in str(refusal.value)
