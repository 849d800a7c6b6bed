"""Whatever is passed to the language, it either works or raises one of tedsl's own errors."""

import numpy as np
import pytest

import tedsl
from tedsl import te, tir


def setting():
    n = te.var("n")
    A = te.placeholder((n, 6), name="A")
    B = te.compute((n, 6), lambda i, j: A[i, j] + 1, name="B")
    k = te.reduce_axis((0, 6), "k")
    C = te.compute((n,), lambda i: te.sum(B[i, k], axis=k), name="C")
    s = te.create_schedule(C.op)
    names = {"n": n, "A": A, "B": B, "C": C, "k": k, "s": s, "i": B.op.axis[0], "j": B.op.axis[1]}
    V = te.placeholder((4,), name="V")
    W = te.compute((4,), lambda x: V[x] + 1, name="W")
    names |= {"V": V, "W": W, "buffer": tir.decl_buffer((4,)), "four": te.const(1, "float32x4")}
    names["body"] = lambda ins, outs: outs[0].vstore([0], ins[0].vload([0], "float32x4") + 1.0)

    def tensorized(*declaration, **options):
        schedule = te.create_schedule(W.op)
        schedule[W].tensorize(W.op.axis[0], te.decl_tensor_intrin(*declaration, **options))
        return tedsl.lower(schedule, [V, W])

    return {**names, "te": te, "tir": tir, "tedsl": tedsl, "np": np, "tensorized": tensorized}


JUNK = """None; -1; 0; 2**70; 10**400; 1.5; float("nan"); True; "x"; b"x"; (); [[]];
    [None, 1]; {}; {1: 2}; {1};
    object(); lambda: 0; lambda *a: None; lambda *a: a[:1] * 2; np.ones(3);
    np.ones((2, 2)); np.int64(2);
    1j; range(3); A; A[0]; A[0, 0]; [A, C]; n; n > 1; k; i; (k, n); B.op; s; s[A];
    te.sum(A[0, k], axis=k); te.const(1, "int32x4"); te.const(0.5); te.var("f", "float32")"""

# Each argument in turn, marked with <>, is replaced by each piece of junk.
CALLS = [
    'te.placeholder(<(4,)>, <"int8">, <"P">)',
    "te.placeholder((<4>, 2))",
    'te.constant(<[1.0]>, <"K">)',
    'te.compute(<(4,)>, <lambda x: 1.0>, <"T">, <"">, <None>, <None>)',
    "te.compute((4,), lambda x: <1.0>)",
    "te.compute((4,), lambda x: A[<0>, x])",
    "te.compute((4,), lambda x: te.sum(<1.0>, <k>, <None>, <None>))",
    "te.compute((4,), lambda x: te.max(<1.0>, <2.0>))",
    "te.compute((4,), lambda x: te.if_then_else(<x == 1>, <1.0>, <A[0, 0]>))",
    "te.compute((4,), lambda x: te.comm_reducer(<te.max>, <te.min_value>, <'r'>)(A[0, k], k))",
    'te.recurrence(<(4,)>, <lambda d, x: 1.0>, <"int8">, <"R">)',
    "te.recurrence((4,), lambda d, x: <1.0>), te.recurrence((4,), lambda d, x: d[<0>])",
    'te.scan(<W>, <W>, <V>, <None>, <"S">, <"">, <None>)',
    'te.extern(<(4,)>, <[V]>, <body>, <"E">, <None>, <None>, <None>, <"">, <None>)',
    "te.extern((4,), [V], lambda ins, outs: <0>)",
    "A + <1>, A.astype(<'int8'>)",
    "s[B].skew(<i>, <j>, <1>)",
    "s[B].compute_with(<s[C]>, <k>)",
    'te.var(<"v">, <"int32">)',
    'te.size_var(<"v">, <"int32">)',
    'te.const(<1>, <"int8">)',
    'te.reduce_axis(<(0, 4)>, <"r">)',
    "te.reduce_axis((<0>, <4>))",
    "te.all(<n == 1>, n == 2), te.any(n == 2, <n == 1>)",
    "te.exp(<1.0>), te.floor(<1.0>), te.popcount(<1>), te.isnan(<1.0>), te.abs(<1>)",
    'te.power(<2.0>, <2.0>), te.div(<1>, <1>), te.min_value(<"int8">)',
    'A[0, 0] * <1>, n // <1>, n.astype(<"int8">), n.equal(<1>), B.op.output(<0>)',
    "te.create_schedule(<C.op>)",
    "s[<B>]",
    "s[B].split(<i>, <2>)",
    "s[B].split(i, nparts=<2>)",
    "s[B].tile(<i>, <j>, <2>, <2>)",
    "s[B].fuse(<i>, <j>)",
    "s[B].reorder(<j>, <i>)",
    "s[B].vectorize(<j>), s[B].parallel(<i>), s[C].unroll(<k>)",
    "s[B].tensorize(j, <None>)",
    "s[B].compute_at(<s[C]>, <k>)",
    "s[B].prefetch(<A>, <i>, <1>)",
    "s[B].storage_align(<i>, <4>, <1>)",
    's[B].pragma(<i>, <"unroll">, <None>)',
    's[B].pragma(i, "auto_unroll_max_step", <1>), s[B].pragma(i, "import_llvm", <"">)',
    "s[B].transform_layout(<lambda a, b: [b, a]>)",
    "s[B].transform_layout(lambda a, b: [b, a, <0>])",
    's.cache_read(<A>, <"local">, <[B]>)',
    's.cache_write(<C>, <"local">)',
    "s.rfactor(<C>, <k>, <0>)",
    'tedsl.lower(<s>, <[A, C]>, <"f">, <None>, <False>, target=<None>, donate=<None>)',
    "tedsl.lower(s, [A, C, <n>])",
    'tir.decl_buffer(<(4,)>, <"int8">, <"b">, strides=<[1]>, offset_factor=<1>)',
    'tir.decl_buffer((4,), None, "b", <None>, None, <None>, <"">, <-1>, 0, <"">)',
    'buffer.access_ptr(<"r">, <"handle">, <1>)',
    'buffer.vload(<0>, <"float32x4">), buffer.vstore(<0>, <1.0>), buffer.access_ptr(offset=<0>)',
    'tir.ir_builder.create().allocate(<"int8">, <4>, <"b">, <"">)[<0>]',
    "tir.ir_builder.create().buffer_ptr(<buffer>)",
    'tir.ir_builder.create().for_range(<0>, <4>, <"i">, <"int32">, <"serial">).__enter__()',
    'tir.call_llvm_pure_intrin(<"float32x4">, <"llvm.fabs">, <1>, <four>)',
    'tir.call_intrin(<"float32x2">, <"tir.vectorlow">, <four>)',
    "tir.Broadcast(<1>, <4>), tir.Ramp(<0>, <1>, <4>), tir.Shuffle(<[four]>, <[0]>)",
    'tensorized(<W.op>, body, <"add">, <None>, <None>, <None>)',
    "tensorized(W.op, lambda ins, outs: <None>)",
    "tensorized(W.op, body, binds={V: tir.decl_buffer((4,), strides=[<1>])})",
]


def variants(call):
    pieces = call.replace(">", "<").split("<")
    for at in range(1, len(pieces), 2):
        for junk in JUNK.split(";"):
            yield "".join([*pieces[:at], f"({junk.strip()})", *pieces[at + 1 :]])


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.filterwarnings("ignore::tedsl.ScheduleWarning")
def test_no_raw_error_escapes(call):
    escaped, names = [], setting()
    for text in variants(call):
        try:
            result = eval(text, names)
            if isinstance(result, te.Tensor) and text.startswith("te.compute"):
                str(tedsl.lower(te.create_schedule(result.op), [names["A"], result]))
            elif text.startswith(("s[B].", "s.")):
                changed, names = names, setting()
                changed["s"].script()
                str(tedsl.lower(changed["s"], [changed["A"], changed["C"]]))
        except tedsl.TedslError:
            pass
        except Exception as error:
            escaped.append(f"{text}: {error!r:.100}")
    assert not escaped, "\n".join(escaped)
