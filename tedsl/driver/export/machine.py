"""Writes the functions by which a library learns about the machine that has loaded it."""

from importlib import resources

from tedsl.backend.emit.text import Code, Value
from tedsl.target import Target, probes
from tedsl.target.cpus import X86_64
from tedsl.target.systems import MACOS

# Asking may be slow, so the answer is kept: 1 for yes and 2 for no.
_IS_SUPPORTED = """
@tedsl.support = internal global i32 0

define internal i1 @tedsl.is_supported() #0 {
entry:
  %known = load atomic i32, ptr @tedsl.support monotonic, align 4
  %unasked = icmp eq i32 %known, 0
  br i1 %unasked, label %ask, label %answer
ask:
  %has = call i1 @tedsl.has_features()
  %found = select i1 %has, i32 1, i32 2
  store atomic i32 %found, ptr @tedsl.support monotonic, align 4
  br label %answer
answer:
  %support = phi i32 [%known, %entry], [%found, %ask]
  %result = icmp eq i32 %support, 1
  ret i1 %result
}
"""


def template(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def machine_source(target: Target) -> str:
    """Defines `WORD tedsl.cpus()` and `i1 tedsl.is_supported()`."""
    if target.system is MACOS:
        names = [*probes.CORE_SYSCTLS, *probes.SYSCTLS.values()]
        parts = [
            f'@{each} = private constant [{len(each) + 1} x i8] c"{each}\\00"' for each in names
        ]
        fast, every = (f"@{each}" for each in probes.CORE_SYSCTLS)
        parts.append(template("macos.ll").replace("FAST_CORES", fast).replace("ALL_CORES", every))
    else:
        counting = template("linux.ll").replace("FAST", str(probes.FAST_CAPACITY))
        parts = [counting, "declare WORD @getauxval(WORD)"]
    parts += [template("x86.ll")] if target.architecture is X86_64 else []
    code, has_all = Code(target), Value("i1", "true")
    for answer, bits in _questions(code, target):
        wanted = Value(answer.type, str(bits))
        has = code.test("icmp eq", code.apply("and", answer, wanted), wanted)
        has_all = code.apply("and", has_all, has)
    code.do(f"ret {has_all}")
    parts.append(f"define internal i1 @tedsl.has_features() noinline #0 {code.text()}")
    return "\n".join([*parts, _IS_SUPPORTED])


def _questions(code: Code, target: Target) -> list[tuple[Value, int]]:
    """Answers from the machine, each with the bits that the target needs to be set in it."""

    def needed(bits: dict[str, int]) -> int:
        return sum(1 << bit for name, bit in bits.items() if name in target.features)

    if target.architecture is X86_64:
        leaves = [
            (code.call("i32", "tedsl.leaf", *(f"i32 {each}" for each in place)), needed(bits))
            for place, bits in probes.CPUID.items()
            if needed(bits)
        ]
        states = probes.SAVED_STATE[target.system.name].items()
        saved = max((bits for name, bits in states if name in target.features), default=0)
        return [*leaves, (code.call("i32", "tedsl.saved_state"), saved)]
    if target.system is MACOS:
        keys = (key for name, key in probes.SYSCTLS.items() if name in target.features)
        return [(code.call("i64", "tedsl.sysctl", f"ptr @{key}"), 1) for key in keys]
    return [
        (code.call(code.index, "getauxval", f"{code.index} {key}"), 1 << bit)
        for name, (key, bit) in probes.HWCAPS[target.architecture.name].items()
        if name in target.features
    ]
