"""Cuts a large module into parts that LLVM can compile at the same time.

A function that is never inlined goes to one part, and is declared in the others. Helpers are in
every part, and LLVM drops those that it does not use.
"""

import re

# The characters of IR in a part. The cut depends on nothing else, so all machines make the same.
_PART_SIZE = 150_000
_DEFINITION = re.compile(r"^define (internal )?([^\n]*) \{\n.*?^\}\n", re.M | re.S)
# Any global but a private constant must exist only once.
_VARIABLE = re.compile(r"^@\S+ = (?!(private|internal) (unnamed_addr )?constant)", re.M)
_ATTRIBUTES = re.compile(r"\)[^)]*$")


def split_module(text: str) -> list[str]:
    if len(text) < 2 * _PART_SIZE or _VARIABLE.search(text):
        return [text]
    # For each part, its definitions and their declarations.
    parts: list[tuple[list[str], list[str]]] = [([], [])]

    def take(match: re.Match[str]) -> str:
        is_internal, heading = match.groups()
        if is_internal and " noinline " not in heading:
            return match[0]
        if sum(map(len, parts[-1][0])) >= _PART_SIZE:
            parts.append(([], []))
        visibility = "hidden " if is_internal else ""
        parts[-1][0].append(match[0].replace("internal ", visibility, bool(is_internal)))
        parts[-1][1].append(f"declare {visibility}{_ATTRIBUTES.sub(') nounwind', heading)}\n")
        return ""

    shared = _DEFINITION.sub(take, text)
    return [
        "".join([shared, *part[0], *(x for other in parts if other is not part for x in other[1])])
        for part in parts
    ]
