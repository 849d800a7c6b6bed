"""Compiles the parts of a module, but for those that are remembered."""

import marshal
from collections.abc import Sequence

from tedsl.backend.compile.compiler import Compiled, Effort, compile_parts
from tedsl.driver.cache.memo import Memo
from tedsl.target import Target


def compile_module(
    parts: Sequence[str],
    target: Target,
    imports: Sequence[str] = (),
    effort: Effort = Effort.KERNEL,
) -> tuple[Compiled, tuple[bytes, ...]]:
    """The optimised parts and, unless the target is foreign, their objects."""
    is_native = not target.is_foreign
    requests = [marshal.dumps((x, target.canonical, effort.name, *imports), 2) for x in parts]
    # A kernel of one part is cached whole. A library's own code is not.
    with Memo(len(parts) > 1 or effort is Effort.SUPPORT) as memo:
        found = {at: marshal.loads(x) for at, each in enumerate(requests) if (x := memo.get(each))}
        new = [at for at in range(len(parts)) if at not in found]
        made = compile_parts([parts[at] for at in new], target, imports, effort, is_native)
        for at, pair in zip(new, made, strict=True):
            found[at] = pair
            memo.add(requests[at], marshal.dumps(pair))
    bitcode, objects = zip(*(found[at] for at in range(len(parts))), strict=True)
    return Compiled(target, bitcode, effort), objects if is_native else ()
