"""Intrinsics for the tests of `tensorize` and `verify`."""

from tedsl import te, tir

GEMV_LLVM = """
define void @gemv_reset(ptr %c, i32 %rows) {
entry:
  br label %row
row:
  %i = phi i32 [0, %entry], [%next, %row]
  %slot = getelementptr float, ptr %c, i32 %i
  store float 0.0, ptr %slot
  %next = add i32 %i, 1
  %again = icmp slt i32 %next, %rows
  br i1 %again, label %row, label %done
done:
  ret void
}

define i32 @gemv_update(ptr %c, ptr %a, ptr %b, i32 %rows, i32 %depth, i32 %stride) {
entry:
  %count = mul i32 %rows, %depth
  br label %term
term:
  %t = phi i32 [0, %entry], [%next, %term]
  %i = udiv i32 %t, %depth
  %k = urem i32 %t, %depth
  %start = mul i32 %i, %stride
  %place = add i32 %start, %k
  %in_a = getelementptr float, ptr %a, i32 %k
  %in_b = getelementptr float, ptr %b, i32 %place
  %in_c = getelementptr float, ptr %c, i32 %i
  %x = load float, ptr %in_a
  %y = load float, ptr %in_b
  %sum = load float, ptr %in_c
  %product = fmul float %x, %y
  %total = fadd float %sum, %product
  store float %total, ptr %in_c
  %next = add i32 %t, 1
  %again = icmp slt i32 %next, %count
  br i1 %again, label %term, label %done
done:
  ret i32 0
}
"""


def gemv(rows, depth, body_only=False):
    a, b = te.placeholder((depth,), name="a"), te.placeholder((rows, depth), name="b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows,), lambda i: te.sum(a[k] * b[i, k], axis=k), "c")
    matrix = tir.decl_buffer(b.shape, b.dtype, "b", offset_factor=1, strides=[te.var("pitch"), 1])

    def statements(ins, outs):
        out = outs[0].access_ptr("w")
        pointers = [each.access_ptr("r") for each in ins]
        reset = tir.call_extern("int32", "gemv_reset", out, rows)
        update = tir.call_extern(
            "int32", "gemv_update", out, *pointers, rows, depth, ins[1].strides[0]
        )
        code = tir.ir_builder.create()
        code.emit(reset)
        code.emit(update)
        return code.get() if body_only else (code.get(), reset, update)

    return te.decl_tensor_intrin(c.op, statements, "gemv", {b: matrix})


def elementwise(declared, implemented=None, dtype="int32", lanes=4, **options):
    """`declared` is a function of two elements, and `implemented` of two vectors."""
    a, b = (te.placeholder((lanes,), dtype, name) for name in "ab")
    c = te.compute((lanes,), lambda i: declared(a[i], b[i]), "c")

    def body(ins, outs):
        vectors = (each.vload([0], f"{dtype}x{lanes}") for each in ins)
        return outs[0].vstore([0], (implemented or declared)(*vectors))

    return te.decl_tensor_intrin(c.op, body, **options)


def llvm_call(name, dtype, count=2):
    return lambda a, b: tir.call_llvm_pure_intrin(
        dtype, name, tir.const(count, "uint32"), *[a, b, b][:count]
    )


def strided(*tensors):
    """Buffers whose strides are all free."""
    return {
        each: tir.decl_buffer(
            each.shape, each.dtype, each.name, strides=[te.var("stride") for _ in each.shape]
        )
        for each in tensors
    }
