"""The native thread pool, as LLVM IR for any target."""

from importlib import resources

from tedsl.backend.text import for_target
from tedsl.target import Target


def pool_source(target: Target) -> str:
    """LLVM IR that defines `tedsl_parallel`, and needs only libc and pthreads."""
    template = resources.files(__package__).joinpath("pool.ll").read_text()
    return for_target(
        template.replace("PAUSE", f"call void {target.architecture.spin_hint}"), target
    )
