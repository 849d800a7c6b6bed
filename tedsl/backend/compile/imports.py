"""Links the LLVM IR that a schedule imports into a kernel's module."""

import re
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from tedsl.backend.compile.llvm import parse
from tedsl.errors import IntrinsicError

_NAME = r'(?:"[^"]*"|[-\w$.]+)'
_PRIVATE = (llvm.Linkage.internal, llvm.Linkage.private)


def parse_with_imports(
    text: str, imports: Sequence[str], triple: str, layout: str
) -> llvm.ModuleRef:
    """Functions that `imports` define become private to the module."""
    context = llvm.create_context()
    imported = [parse_import(each, context) for each in imports]
    _merge_repeats(imported)
    defined = {
        each.name: each
        for module in imported
        for each in module.functions
        if not each.is_declaration
    }
    module = parse(text + _declarations(text, defined), context)
    module.triple, module.data_layout = triple, layout
    names = list(defined)
    if names:
        _check_calls(module, defined)
    for each in imported:
        each.triple, each.data_layout = triple, layout
        module.link_in(each)
    for each in module.functions if names else ():
        if each.name in defined and not each.is_declaration:
            each.linkage = llvm.Linkage.internal
    module.verify()
    return module


def parse_import(text: str, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    try:
        module = parse(text, context or llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise IntrinsicError(
            "the text given to `import_llvm` is not valid LLVM IR", str(error).strip()
        ) from None
    return module


def _merge_repeats(modules: Sequence[llvm.ModuleRef]) -> None:
    """Lets several modules define one public name, if they all mean the same by it."""
    meanings: dict[str, list[str]] = {}
    repeats = []
    for module in modules if len(modules) > 1 else ():
        values = (*module.functions, *module.global_variables)
        own = {each.name: each for each in values if not each.is_declaration}
        for name, value in own.items():
            if value.linkage != llvm.Linkage.external:
                continue
            meaning = _meaning(name, own)
            if name in meanings:
                repeats.append(value)
            if meanings.setdefault(name, meaning) != meaning:
                raise IntrinsicError(
                    f"two texts given to `import_llvm` define `{name}` differently",
                    "rename one of the two",
                )
    for value in repeats:
        value.linkage = llvm.Linkage.weak_odr


def _meaning(name: str, own: Mapping[str, llvm.ValueRef]) -> list[str]:
    """The text of a definition and of the private ones that it uses, with local names numbered."""
    names, texts = [name], []
    for each in names:
        numbers: dict[str, int] = {}

        def numbered(match: re.Match[str]) -> str:
            local = match[1] or match[2]
            return f"%{numbers.setdefault(local, len(numbers))}" if local else match[3] or ""

        # Strings stay, and comments and the numbers of attribute groups and metadata go.
        pattern = rf'%({_NAME})|^({_NAME}):|(c?"[^"]*")|;.*|[#!]\d+'
        texts.append(" ".join(re.sub(pattern, numbered, str(own[each]), flags=re.M).split()))
        used = dict.fromkeys(found.strip('"') for found in re.findall(f"@({_NAME})", texts[-1]))
        names += [x for x in used if x in own and own[x].linkage in _PRIVATE and x not in names]
    return texts


def _declarations(text: str, defined: dict[str, llvm.ValueRef]) -> str:
    """A declaration of each imported function, with its own type."""
    lines = []
    for name, function in defined.items():
        if re.search(rf"@{re.escape(name)}\(", text):
            result, _, parameters = str(function.global_value_type).partition(" (")
            lines.append(f"declare {result} @{name}({parameters}")
    return "\n".join(lines)


def _check_calls(module: llvm.ModuleRef, defined: dict[str, llvm.ValueRef]) -> None:
    """LLVM accepts a call whose types are not its function's, and makes nonsense of it."""
    blocks = (block for function in module.functions for block in function.blocks)
    for call in (each for block in blocks for each in block.instructions if each.opcode == "call"):
        *operands, callee = call.operands
        if callee.name in defined:
            has = str(defined[callee.name].global_value_type)
            given = f"({', '.join(str(each.type) for each in operands)})"
            # A void function may be said to return anything: TVM's scripts always say int32.
            if has not in (f"{call.type} {given}", f"void {given}"):
                raise IntrinsicError(
                    f"`{callee.name}` is called as `{call.type} {given}`, and is `{has}`",
                    "convert the arguments with .astype, or change the imported function",
                )
