"""What this machine is."""

import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from tedsl.errors import TargetError
from tedsl.target.cpus import ARCHITECTURES, Architecture


@dataclass(frozen=True)
class Host:
    """The processor that runs this process. `caches` maps a level to its data bytes."""

    architecture: Architecture
    triple: str
    cpu: str
    features: frozenset[str]
    caches: dict[int, int]


@functools.cache
def host() -> Host:
    """Asks LLVM and the operating system, once."""
    triple = llvm.get_process_triple()
    family = triple.split("-")[0]
    architecture = next((each for each in ARCHITECTURES if family in each.aliases), None)
    if architecture is None:
        raise TargetError(f"tedsl cannot run on {triple}", "use an x86-64 or ARM machine")
    present = llvm.get_host_cpu_features()
    features = {architecture.baseline} | {
        name for name in architecture.features if present.get(name)
    }
    cpu = llvm.get_host_cpu_name()
    return Host(
        architecture,
        triple,
        cpu if cpu in architecture.cpus else "generic",
        frozenset(features),
        _cache_sizes(),
    )


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            level = int(size.with_name("level").read_text())
            sizes[level] = int(size.read_text().strip().removesuffix("K")) * 1024
    return sizes
