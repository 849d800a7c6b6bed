"""Reads the assembly that LLVM prints for x86-64, ARMv7 and AArch64 into one form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dialect:
    """Patterns for an architecture's assembly. Those for mnemonics see them with their suffix."""

    # What starts a comment.
    comment: str
    # The group that matches is the same for every width of one general register.
    register: str
    vector_register: str
    address: str
    destination: int
    # Mnemonics that never go on to the next instruction, unless `returns` says so by operand.
    leaves: str
    returns: str
    # Mnemonics whose destination operand is only read.
    keeps: str


DIALECTS = {
    "x86_64": Dialect(
        comment="#",
        register=r"%(?:(r\d+)[dwb]?|[re]?(sp|bp|si|di)l?|[re]?([abcd])[xlh])\b",
        vector_register=r"%[xyz]mm\d",
        address=r"[^\s,]*\(.*\)",
        destination=-1,
        leaves=r"jmpq?|retq?|ud2",
        returns=r"$^",
        keeps=r"cmp.?|test.?|bt.?|push.?|call.?|j.*",
    ),
    "armv7": Dialect(
        comment="@",
        register=r"\b(r\d+|lr|sp)\b",
        vector_register=r"\b[qds]\d+\b",
        address=r"(?<!\w)\[.*",
        destination=0,
        leaves=r"b|bx",
        returns=r"pop\s.*\bpc\b|mov\s+pc\b",
        keeps=r"cm[pn].*|tst.*|teq.*|st.*|push.*|b(?!ic|f).*|v(ld|st)m.*",
    ),
    "aarch64": Dialect(
        comment="//|;",
        register=r"\b(?:[xw](\d+)|(sp))\b",
        vector_register=r"\b[vqdshb]\d+\b",
        address=r"(?<![\w}])\[.*",
        destination=0,
        leaves=r"b|br|ret",
        returns=r"$^",
        keeps=r"c?cm[pn]|tst|st.*|[ct]bn?z|b(?!ic|f).*",
    ),
}
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,])+")
_SIZED = re.compile(
    r"(add|adc|sub|sbb|mov|movabs|lea|cmp|and|andn|or|xor|inc|dec|i?mul|i?div|shl|shr|sar|rol|ror"
    r"|test|neg|not|popcnt|push|pop|call|ret)[bwlq]"
)
_BLOCK = re.compile(r"\.?LBB\w+")


@dataclass(frozen=True)
class Instruction:
    """`written` is the general register that gets a new value, and `sources` are those read.

    `address` is the memory operand, if any, and `pointers` the registers in it.
    """

    line: int
    mnemonic: str
    is_vector: bool
    written: str | None
    sources: frozenset[str]
    address: str | None
    pointers: tuple[str, ...]
    stores: bool
    steps_pointer: bool
    target: str | None
    falls_through: bool


@dataclass(eq=False)
class BasicBlock:
    """Instructions that always run together. `line` is that of its label, if it has one."""

    line: int
    label: str | None = None
    instructions: list[Instruction] = field(default_factory=list)
    successors: list["BasicBlock"] = field(default_factory=list)


def _instruction(line: int, text: str, dialect: Dialect) -> Instruction:
    # `{vex}` only picks an encoding.
    word, rest = [*text.removeprefix("{vex}").split(None, 1), ""][:2]
    operands = [each.strip() for each in _OPERAND.findall(rest)] or [""]

    def registers(part: str) -> list[str]:
        return [match[match.lastindex or 0] for match in re.finditer(dialect.register, part)]

    is_vector = bool(re.search(dialect.vector_register, rest))
    mnemonic = word.partition(".")[0]
    if not is_vector and (sized := _SIZED.fullmatch(mnemonic)):
        mnemonic = sized[1]
    found = re.search(dialect.address, rest)
    address = operands[0] if word.startswith(("vldm", "vstm")) else found and found[0]
    destination = operands[dialect.destination]
    written, sources = None, registers(rest)
    if re.fullmatch(dialect.register, destination) and not re.fullmatch(dialect.keeps, word):
        written = registers(destination)[0]
        # x86 arithmetic has two operands, and reads both.
        updates = dialect.destination < 0 and not is_vector and len(operands) < 3
        if not updates or word.startswith(("mov", "lea", "pop", "xor")):
            sources.remove(written)
    is_x86_store = address is not None and dialect.destination < 0 and address in destination
    target = _BLOCK.fullmatch(operands[-1])
    return Instruction(
        line,
        mnemonic,
        is_vector,
        written,
        frozenset(sources),
        None if mnemonic == "lea" else address,
        tuple(registers(address or "")),
        stores=is_x86_store or word.startswith(("st", "vst")),
        steps_pointer=address is not None and bool(re.search(r"!|\],", address)),
        target=target and target[0],
        falls_through=not (re.fullmatch(dialect.leaves, word) or re.match(dialect.returns, text)),
    )


def functions(lines: list[str], dialect: Dialect) -> Iterator[tuple[str, list[BasicBlock]]]:
    """Each function's name and its control-flow graph, entry first."""
    # On macOS every symbol starts with an underscore, and a function lasts until the next one.
    is_mac = any(line.lstrip().startswith(".build_version") for line in lines)
    name, blocks = None, [BasicBlock(0)]
    for number, line in enumerate([*lines, ".Lfunc_end"]):
        text = re.split(dialect.comment, line, maxsplit=1)[0].strip()
        label = text[:-1].strip('"') if text.endswith(":") else ""
        is_symbol = label.startswith("_") if is_mac else label and not label.startswith(".L")
        if is_symbol or text.startswith(".Lfunc_end"):
            if name is not None:
                yield name, _linked(blocks)
            name, blocks = label[is_mac:] if is_symbol else None, [BasicBlock(number)]
        elif _BLOCK.fullmatch(text[:-1]) and text.endswith(":"):
            blocks.append(BasicBlock(number, text[:-1]))
        elif text and name is not None and not label and not text.startswith("."):
            instruction = _instruction(number, text, dialect)
            blocks[-1].instructions.append(instruction)
            if instruction.target or not instruction.falls_through:
                blocks.append(BasicBlock(number + 1))


def _linked(blocks: list[BasicBlock]) -> list[BasicBlock]:
    labelled = {block.label: block for block in blocks if block.label}
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.instructions[-1] if block.instructions else None
        if last is not None and last.target in labelled:
            block.successors.append(labelled[last.target])
        if following is not None and (last is None or last.falls_through):
            block.successors.append(following)
    return blocks
