"""The part of a header that keeps a model's donated tensors between calls, in one block."""

from collections.abc import Callable, Mapping, Sequence

from tedsl.driver.signature import Formula, Parameter, Signature
from tedsl.ir.dtypes import as_dtype
from tedsl.target.cpus import CACHE_LINE

# A parameter's type in C, and what it means.
Described = tuple[str, str]


def session_lines(
    signature: Signature,
    names: Mapping[str, str],
    described: Sequence[Described],
    prototype: Callable[[str, Sequence[Described]], list[str]],
) -> list[str]:
    """`described` has the kernel's own parameters. `names` has the `length` word and the `next`."""
    name, parameters = signature.name, signature.parameters
    tensors = [at for at, each in enumerate(parameters) if each.role != "scalar"]
    offsets: dict[int | None, str] = {}
    size, lines = "0", []
    for each in (x for x in parameters if x.donor is not None):
        offsets[each.donor] = f"at{len(offsets)}"
        lines.append(f"    const size_t {offsets[each.donor]} = {size};")
        size = f"{offsets[each.donor]} + {_bytes(each)}"
    passed = []
    for at in tensors:
        home = offsets.get(at if parameters[at].donor is None else parameters[at].donor)
        if parameters[at].name == names["next"]:
            passed.append("&next")
        else:
            kind = described[len(passed)][0]
            passed.append(f"({kind})((char *)session->memory + {home})" if home else f"p{at}")
    passed += (
        "session->length" if x.name == names["length"] else f"w{at}"
        for at, x in enumerate(signature.words)
    )
    passed.append("workspace")
    pairs = zip(passed, described, strict=True)
    given = [
        (f"{kind} {x}".replace("* ", "*"), meaning)
        for x, (kind, meaning) in pairs
        if x.isidentifier()
    ]
    used = " ".join([*lines, size])
    sizes = [each for each in given if f"(size_t){each[0].split()[-1]} " in used]
    return [
        "// What the model keeps between calls. Set `length` to 0 to begin, or to begin again.",
        "typedef struct {",
        f"    void *memory;  // {name}_session_bytes of zeros, best aligned to {CACHE_LINE} bytes",
        "    int64_t length;  // the positions that are filled",
        f"}} {name}_session;",
        "",
        *_defined(prototype(f"static inline size_t {name}_session_bytes", sizes)),
        *lines,
        f"    return {size};",
        "}",
        "",
        "// One step. It returns what the kernel does, and changes nothing unless that is 0.",
        *_defined(
            prototype(
                f"static inline int {name}_session_run",
                [(f"{name}_session *session", "its state"), *given],
            )
        ),
        *lines,
        "    int64_t next;",
        f"    const int status = {name}(",
        ",\n".join(f"        {each}" for each in passed) + ");",
        "    if (status == 0) session->length = next;",
        "    return status;",
        "}",
        "",
    ]


def _defined(prototype: list[str]) -> list[str]:
    return [*prototype[:-1], prototype[-1].removesuffix(";") + " {"]


def _bytes(parameter: Parameter) -> str:
    def extent(rule: Formula) -> str:
        return f"(size_t){rule}" if isinstance(rule, int) else f"(size_t)w{rule[1]}"

    count = " * ".join([*map(extent, parameter.shape), str(as_dtype(parameter.dtype).bytes)])
    return f"({count} + {CACHE_LINE - 1}) / {CACHE_LINE} * {CACHE_LINE}"
