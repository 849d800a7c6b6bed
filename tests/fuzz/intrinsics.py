"""Two intrinsics made of plain loops, which accept any strides and run on any target."""

from tedsl import te, tir


def _strided(*tensors):
    return {
        each: tir.decl_buffer(
            each.shape, each.dtype, offset_factor=1, strides=[te.var() for _ in each.shape]
        )
        for each in tensors
    }


def add(width, dtype):
    a, b = (te.placeholder((width,), dtype, name) for name in "ab")
    c = te.compute((width,), lambda i: a[i] + b[i], "c")

    def body(ins, outs):
        code = tir.ir_builder.create()
        with code.for_range(0, width) as i:
            code.emit(outs[0].vstore([i], ins[0].vload([i], dtype) + ins[1].vload([i], dtype)))
        return code.get()

    return te.decl_tensor_intrin(c.op, body, "add", _strided(a, b, c))


def dot(width, depth, dtype):
    a, b = te.placeholder((width, depth), dtype, "a"), te.placeholder((depth,), dtype, "b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((width,), lambda i: te.sum(a[i, k] * b[k], axis=k), "c")

    def bodies(ins, outs):
        def statement(resets, updates):
            code = tir.ir_builder.create()
            with code.for_range(0, width) as i:
                if resets:
                    code.emit(outs[0].vstore([i], te.const(0, dtype)))
                for at in range(depth * updates):
                    term = ins[0].vload([i, at], dtype) * ins[1].vload([at], dtype)
                    code.emit(outs[0].vstore([i], outs[0].vload([i], dtype) + term))
            return code.get()

        return statement(True, True), statement(True, False), statement(False, True)

    return te.decl_tensor_intrin(c.op, bodies, "dot", _strided(a, b, c))
