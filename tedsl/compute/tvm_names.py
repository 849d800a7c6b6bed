"""What to use instead of each of TVM's names that tedsl lacks."""

_GPU = "tedsl generates CPU code only; use `parallel` and `vectorize`"
_TUNING = "use ops.schedule, or tedsl.autotune with a template"
_NETWORKS = "use tedsl.compile_onnx, or declare the network with tedsl.ops"
_CALLS = "export_library writes a plain C function; tir.call_extern calls one that you import"
_PASSES = "there are no custom passes; tedsl.visualize_ir shows each of tedsl's own"
_STATEMENTS = "write statements with tir.ir_builder, in te.extern or an intrinsic"
_OPERATORS = "write it with Python's operators, te.all, te.any and te.if_then_else"
_INSTEAD = {
    "cuda gpu opencl rocm vulkan metal env_threads set_store_predicate double_buffer": _GPU,
    "autotvm auto_scheduler meta_schedule dlight": _TUNING,
    "relay relax IRModule script driver micro": _NETWORKS,
    "cblas rpc register_func get_global_func call_packed call_cpacked PackedFunc": _CALLS,
    "transform ir instrument stmt_functor analysis arith InferBound ScheduleOps": _PASSES,
    "hybrid For Let LetStmt IfThenElse BufferStore BufferLoad SeqStmt Evaluate": _STATEMENTS,
    "Add Sub Mul Div Mod Min Max EQ NE LT LE GT GE And Or Not likely": _OPERATORS,
    "add subtract multiply": _OPERATORS,
    "Schedule create_prim_func PrimFunc": "use te.create_schedule, and pass that to tedsl.build",
    "create_group": "attach each stage with compute_at, or share loops with compute_with",
    "set_scope": "the memory planner places every buffer; use cache_read or cache_write for a copy",
    "AXIS_SEPARATOR": "every buffer is flat, so leave it out",
    "DataType": 'write a dtype as a string, such as "float32"',
    "Reduce CommReducer": "use te.sum, te.max, te.min or te.comm_reducer",
    "IterVar": "axes come from op.axis and te.reduce_axis",
    "all_iter_vars": "use leaf_iter_vars, or op.axis and op.reduce_axis",
}
_REMEDIES = {name: remedy for names, remedy in _INSTEAD.items() for name in names.split()}


def absent(owner: str, name: str) -> AttributeError:
    """The error for a missing attribute of a module or a class."""
    remedy = _REMEDIES.get(name, "docs/from-tvm.md lists TVM's names, and what to use instead")
    return AttributeError(f"`{owner}` has no attribute {name!r}: {remedy}")
