"""The native thread pool, as LLVM IR for any target."""

from importlib import resources

from tedsl.backend.compile.compiler import Effort, compile_text
from tedsl.backend.emit.text import for_target
from tedsl.backend.run.jit import load_objects
from tedsl.target import Target

PARALLEL = "tedsl_parallel"
_ADDRESSES: dict[str, int] = {}


def pool_source(target: Target) -> str:
    """LLVM IR that defines `tedsl_parallel`, and needs only libc and pthreads."""
    template = resources.files(__package__).joinpath("pool.ll").read_text()
    text = template.replace("PAUSE", f"call void {target.architecture.spin_hint}")
    text = text.replace("YIELDS", str(target.system.yields_while_spinning).lower())
    return for_target(text + target.architecture.float_mode, target)


def process_pool() -> int:
    """The address of this process's `tedsl_parallel`, which all its kernels share.

    Its threads never end, so its code is never unloaded.
    """
    if not _ADDRESSES:
        target = Target("llvm")
        code = compile_text(pool_source(target), target, effort=Effort.SUPPORT).object_code()
        addresses, library = load_objects([code], [PARALLEL], {})
        # Of two threads that get here at once, both use the first one's.
        _ADDRESSES.setdefault(PARALLEL, addresses[PARALLEL])
        library.detach()
    return _ADDRESSES[PARALLEL]
