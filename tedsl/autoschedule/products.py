from tedsl.ir.expr import Read, postorder, Binary


def terms_per_instruction(target, term):
    reads = [x for x in postorder(term) if isinstance(x, Read)]
    if term.dtype != "int32" or not any(
        isinstance(x, Binary) and x.op == "mul" for x in postorder(term)
    ):
        return 1
    t = sorted(str(x.dtype) for x in reads)
    x86 = target.architecture.name == "x86_64"
    if x86 and t == ["int8", "uint8"] and target.features & {"avx512vnni", "avxvnni"}:
        return 4
    if x86 and t in (["int16"] * 2, ["int8", "int8", "uint8", "uint8"]):
        return 2
    if "dotprod" in target.features and t in (["int8"] * 2, ["uint8"] * 2):
        return 4
    return 1
