"""Writes the functions that C calls, as LLVM IR. They check their arguments and fill the slots."""

from collections.abc import Iterator, Sequence

from tedsl.backend.abi import ENTRY, TRAILER
from tedsl.backend.emit.text import Code, Value, attributes
from tedsl.backend.run.pool import PARALLEL, pool_source
from tedsl.driver.checks import Numbers, bad_pointers, i64, is_null, overlap_source, stack_array
from tedsl.driver.export.expansion import READY
from tedsl.driver.export.machine import machine_source, template
from tedsl.driver.library.manifest import CONSTANTS_SUFFIX, ENTRY_SUFFIX, EXPAND_SUFFIX, POOL_SUFFIX
from tedsl.driver.signature import Formula, Refusal, Signature
from tedsl.ir.dtypes import as_dtype
from tedsl.support.limits import THREADS
from tedsl.target import Target


def public_names(name: str) -> list[str]:
    for_python = (ENTRY_SUFFIX, CONSTANTS_SUFFIX, EXPAND_SUFFIX, POOL_SUFFIX)
    return [name + each for each in ("", "_workspace_size", "_set_num_threads", *for_python)]


def size_positions(signature: Signature) -> list[int]:
    """The words that some shape depends on: those that `NAME_workspace_size` takes."""

    def words(rule: Formula) -> Iterator[int]:
        if not isinstance(rule, int):
            for each in rule[1:]:
                yield from [each] if rule[0] == "word" else words(each)

    rules = [extent for each in signature.parameters for extent in each.shape]
    return sorted(
        {at for rule in (*rules, signature.arena, signature.worker) for at in words(rule)}
    )


def _filled(text: str, target: Target, **blanks: object) -> str:
    for blank, value in {"WORD": Code(target).index, **blanks}.items():
        text = text.replace(blank, str(value))
    return text


def shared_source(target: Target) -> str:
    """The part that is the same for every kernel."""
    text = "\n".join([template("entry.ll"), overlap_source(), machine_source(target)])
    limit = min(target.num_cores or THREADS, THREADS)
    return _filled(text, target, LIMIT=limit, **Refusal.__members__)


def library_pool_source(name: str, target: Target) -> str:
    """The thread pool, for a shared library whose kernel has this name."""
    own = pool_source(target).replace(f"i32 @{PARALLEL}(", "internal i32 @tedsl.own_parallel(")
    blanks = {"MODE": target.system.pinning_mode, "USE_POOL": name + POOL_SUFFIX}
    return f"{own}\n{_filled(template('pinning.ll'), target, **blanks)}"


def entry_source(signature: Signature, target: Target) -> str:
    """Needs `tedsl_entry` and `READY` from elsewhere.

    It runs before the processor has been checked, so it uses no optional feature.
    """
    name, architecture = signature.name, target.architecture
    features = ",".join(f"+{each}" for each in (architecture.baseline, *architecture.tuning))
    parts = [
        shared_source(target),
        _call(signature, target),
        _workspace_size(signature, target),
        _forward(f"{name}_set_num_threads", "tedsl.set_threads", "i32"),
        _forward(name + ENTRY_SUFFIX, ENTRY, "ptr"),
        f"declare ptr @{READY}()",
        f"define ptr @{name}{CONSTANTS_SUFFIX}() #0 {{ %x = call ptr @{READY}() ret ptr %x }}",
        attributes(target).replace("{", f'{{ "target-features"="{features}"', 1),
    ]
    return "\n".join(parts) + "\n"


def _forward(name: str, callee: str, kind: str) -> str:
    body = f"%status = call i32 @{callee}({kind} %argument)\n  ret i32 %status"
    return f"define i32 @{name}({kind} %argument) #0 {{\n  {body}\n}}"


def _bind_words(
    code: Code, numbers: Numbers, signature: Signature, positions: Sequence[int]
) -> list[Value]:
    """Returns the parameters in which C passes these words."""
    parameters = []
    for at in positions:
        dtype = as_dtype(signature.words[at].dtype)
        value = Value(code.type(dtype, in_memory=True), f"%word{at}")
        parameters.append(value)
        bits = code.convert("bitcast", value, f"i{dtype.bits}") if dtype.is_float else value
        is_signed = dtype.is_signed and not dtype.is_float
        numbers.bind(at, code.convert("sext" if is_signed else "zext", bits, "i64"))
    return parameters


def _workspace_size(signature: Signature, target: Target) -> str:
    code = Code(target)
    numbers = Numbers(code, signature)
    parameters = ", ".join(
        map(str, _bind_words(code, numbers, signature, size_positions(signature)))
    )
    threads = code.call("i32", "tedsl.reserve") if signature.worker != 0 else Value("i32", "1")
    count = numbers.workspace_bytes(code.convert("zext", threads, "i64"))
    code.do(f"ret {code.select(numbers.bad, Value(code.index, '-1'), count)}")
    return f"define {code.index} @{signature.name}_workspace_size({parameters}) #0 {code.text()}"


def _call(signature: Signature, target: Target) -> str:
    code, workspace = Code(target), Value("ptr", "%workspace")
    lacks = code.apply("xor", code.call("i1", "tedsl.is_supported"), Value("i1", "true"))
    _return_if(code, lacks, Refusal.WRONG_CPU)
    pointers = {
        at: Value("ptr", f"%tensor{at}")
        for at, each in enumerate(signature.parameters)
        if each.role != "scalar"
    }
    numbers = Numbers(code, signature)
    words = _bind_words(code, numbers, signature, range(len(signature.words)))
    threads = code.convert("zext", code.call("i32", "tedsl.threads_in", workspace), "i64")
    sizes = {at: numbers.tensor_bytes(at) for at in pointers}
    needed = numbers.workspace_bytes(threads)
    _return_if(code, numbers.bad, Refusal.BAD_NUMBER)
    lent = code.select(is_null(code, workspace), Value(code.index, "0"), needed)
    spans = {at: (pointers[at], sizes[at]) for at in pointers}
    _return_if(code, bad_pointers(code, signature, spans, (workspace, lent)), Refusal.BAD_POINTER)
    constants = code.call("ptr", READY)
    _return_if(code, is_null(code, constants), Refusal.NO_MEMORY)
    trailer = dict.fromkeys(TRAILER, i64(0))
    trailer |= {"constants": constants, "threads": threads}
    values = [*pointers.values(), *numbers.words.values(), *trailer.values()]
    slots = stack_array(code, "i64", values)
    position = len(values) - len(TRAILER) + TRAILER.index("workspace")
    slot = code.offset(slots, "i64", Value("i32", str(position)))
    code.do(f"ret {code.call('i32', 'tedsl.run', slots, slot, workspace, needed)}")
    parameters = ", ".join(map(str, [*pointers.values(), *words, workspace]))
    return f"define i32 @{signature.name}({parameters}) #0 {code.text()}"


def _return_if(code: Code, condition: Value, status: Refusal) -> None:
    code.return_unless_zero(code.select(condition, Value("i32", str(status)), Value("i32", "0")))
