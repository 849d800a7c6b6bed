"""Gathers a module's functions into parts that LLVM compiles apart, and at the same time.

Where a part ends depends only on the text of the nest before. So all machines cut alike, and a
change to one nest leaves the other parts as they were.
"""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Sequence

from tedsl.backend.abi import scoped
from tedsl.backend.emit.arithmetic import DIVIDE_64
from tedsl.backend.emit.expressions import FAIL
from tedsl.backend.emit.text import attributes, identifier
from tedsl.target import Target

# In characters of IR: a module that is not worth cutting, and the least and the usual part.
_SMALL_MODULE, _LEAST_PART, _USUAL_PART = 200_000, 40_000, 100_000


class Parts:
    """Equal functions, such as a repeated layer's, are kept once."""

    def __init__(self, target: Target, scope: str | None) -> None:
        self._target, self._scope = target, scope
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        # For each nest, the functions that it added.
        self._nests: list[dict[str, str]] = []

    def start_nest(self) -> None:
        self._nests.append({})

    def define(self, wanted: str, signature_and_body: str) -> str:
        """Returns the function's name."""
        if signature_and_body not in self._names:
            stem = identifier(wanted)
            name = f"{stem}.{self._uses[stem]}"
            self._uses[stem] += 1
            self._names[signature_and_body] = name = scoped(self._scope, name)
            self._nests[-1][name] = signature_and_body
        return self._names[signature_and_body]

    def texts(self, entry: str, is_whole: bool) -> list[str]:
        """The first part has `entry`, which calls the others' functions."""
        functions = {name: text for text, name in self._names.items()}
        if is_whole or sum(map(len, self._names)) < _SMALL_MODULE:
            return [self._finished([entry, *_defined(functions, "internal")])]
        groups: list[dict[str, str]] = [{}]
        for own in self._nests:
            groups[-1] |= own
            text, size = "".join(own.values()), sum(map(len, groups[-1].values()))
            is_chosen = zlib.crc32(text.encode()) % (_USUAL_PART - _LEAST_PART) < len(text)
            groups += [{}] * (size > 2 * _USUAL_PART or (is_chosen and size > _LEAST_PART))

        def part(definitions: list[str], own: Sequence[str]) -> str:
            named = dict.fromkeys(x for text in definitions for x in re.findall(r"@([\w.]+)", text))
            others = (each for each in named if each in functions and each not in own)
            headings = (x + functions[x].partition(")")[0] for x in others)
            declarations = (f"declare hidden i32 @{each}) nounwind" for each in headings)
            return self._finished([*definitions, *declarations])

        return [part([entry], ()), *(part(_defined(x, "hidden"), [*x]) for x in groups if x)]

    def _finished(self, definitions: Sequence[str]) -> str:
        """Each loop needs a metadata node of its own, so they are numbered only now."""
        body, word = "\n\n".join(definitions), f"i{self._target.architecture.pointer_bits}"
        numbers = itertools.count(1)
        body, count = re.subn("!ROLLED", lambda _: f"!{next(numbers)}", body)
        helpers = {
            "@tedsl.fail": FAIL,
            "@tedsl.divide": DIVIDE_64,
            "@tedsl_parallel": f"declare i32 @tedsl_parallel(ptr, ptr, {word}, {word}, {word})",
        }
        lines = [
            f'target triple = "{self._target.triple}"',
            body,
            '!0 = !{!"llvm.loop.unroll.disable"}',
            *(f"!{at} = distinct !{{!{at}, !0}}" for at in range(1, count + 1)),
            *(text for name, text in helpers.items() if name in body),
            attributes(self._target),
        ]
        return "\n".join(lines) + "\n"


def _defined(functions: dict[str, str], linkage: str) -> list[str]:
    return [f"define {linkage} i32 @{name}{text}" for name, text in functions.items()]
