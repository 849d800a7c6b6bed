"""What this machine is. Every question that Python asks of the operating system is here."""

import ctypes
import functools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from tedsl.errors import TargetError
from tedsl.target import probes
from tedsl.target.cpus import AARCH64, ARCHITECTURES, X86_64, Architecture
from tedsl.target.systems import MACOS, SYSTEMS, System

_CPUS = "sys/devices/system/cpu"


@dataclass(frozen=True)
class Host:
    """The processor that runs this process.

    `cpu` is LLVM's name for it, and `model` a name that tells apart models with the same `cpu`.
    `caches` maps a level to the data bytes that one core has there.
    """

    architecture: Architecture
    system: System
    cpu: str
    model: str
    features: frozenset[str]
    caches: dict[int, int]

    @property
    def triple(self) -> str:
        return self.system.triples[self.architecture.name]


@functools.cache
def host() -> Host:
    """Asks LLVM and the operating system, once."""
    triple = llvm.get_process_triple()
    family, _, rest = triple.partition("-")
    architecture = next((each for each in ARCHITECTURES if family in each.aliases), None)
    system = next((each for each in SYSTEMS if re.match(each.pattern, rest)), None)
    if architecture is None or system is None:
        raise TargetError(
            f"tedsl cannot run on {triple}",
            "use Linux or macOS on an x86-64 or ARM machine; on Windows, use WSL",
        )
    cpu = llvm.get_host_cpu_name()
    cpu = cpu if cpu in architecture.cpus else system.oldest_cpus.get(architecture.name, "generic")
    features = frozenset({architecture.baseline, *_features(architecture, system, cpu)})
    names, caches = _describe_mac() if system is MACOS else _describe_linux()
    return Host(architecture, system, cpu, " ".join([*names, f"({cpu})"]), features, caches)


def usable_cpus() -> int:
    """How many threads can run at full speed in this process."""
    if host().system is MACOS:
        return next(filter(None, map(_sysctl_number, probes.CORE_SYSCTLS)), os.cpu_count() or 1)
    return min(
        [len(fast_cpus(Path("/"), frozenset(os.sched_getaffinity(0)))), *cpu_quotas(Path("/"))]
    )


@functools.lru_cache(maxsize=8)
def fast_cpus(root: Path, allowed: frozenset[int]) -> frozenset[int]:
    """Of these CPUs on Linux, the performance cores of a hybrid processor; else all of them."""
    hybrid = _listed(root / "sys/devices/cpu_core/cpus")

    def is_fast(cpu: int) -> bool:
        capacity = _text(root / _CPUS / f"cpu{cpu}/cpu_capacity")
        return cpu in hybrid if hybrid else int(capacity or 0) >= probes.FAST_CAPACITY

    return frozenset(filter(is_fast, allowed)) or allowed


def core_caches(root: Path, cpu: int) -> dict[int, int]:
    """One core's share of each data cache on Linux, whose `size` is for all that share it."""
    home, caches = root / _CPUS / f"cpu{cpu}", {}
    siblings = max(1, len(_listed(home / "topology/thread_siblings_list")))
    for folder in home.glob("cache/index*"):
        size = _text(folder / "size").removesuffix("K")
        if size.isdecimal() and int(size) and _text(folder / "type") != "Instruction":
            cores = max(1, len(_listed(folder / "shared_cpu_list")) // siblings)
            caches[int(_text(folder / "level"))] = int(size) * 1024 // cores
    return caches


def _listed(path: Path) -> set[int]:
    """The CPUs in a file that holds a list such as `0-3,8`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return {cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1)}


def cpu_quotas(root: Path) -> Iterator[int]:
    """The CPUs' worth of time that each control group around this process allows it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group as the top one, under any name.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            words = " ".join(_text(root / mount / folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                yield math.ceil(int(words[0]) / int(words[1]))


def _features(architecture: Architecture, system: System, cpu: str) -> set[str]:
    """On ARM, LLVM reports few features or none, and never the dot products."""
    if architecture is X86_64:
        present = llvm.get_host_cpu_features()
        return {name for name in architecture.features if present.get(name)}
    if system is MACOS:
        answers = {name: _sysctl_number(key) for name, key in probes.SYSCTLS.items()}
        listed = AARCH64.cpus[cpu].split()
        later = (name for name, has in answers.items() if (name in listed if has is None else has))
        return {*probes.APPLE_SILICON, *later}
    ask = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    bits = probes.HWCAPS[architecture.name]
    return {name for name, (key, bit) in bits.items() if ask(key) >> bit & 1}


def _describe_linux() -> tuple[list[str], dict[int, int]]:
    lines = (line.partition(":") for line in _text(Path("/proc/cpuinfo")).splitlines())
    keys = ("model name", "CPU implementer", "CPU part")
    names = dict.fromkeys(value.strip() for key, _, value in lines if key.strip() in keys)
    core = min(fast_cpus(Path("/"), frozenset(os.sched_getaffinity(0))))
    return list(names), core_caches(Path("/"), core)


def _describe_mac() -> tuple[list[str], dict[int, int]]:
    """Level 0 is the performance cores, several of which share each level 2 cache."""
    first, second = (
        _sysctl_number(f"hw.perflevel0.{name}") or _sysctl_number(f"hw.{name}") or 0
        for name in ("l1dcachesize", "l2cachesize")
    )
    caches = {1: first, 2: second // (_sysctl_number("hw.perflevel0.cpusperl2") or 1)}
    name = (sysctl("machdep.cpu.brand_string") or b"").rstrip(b"\0").decode()
    return name.split(), {level: size for level, size in caches.items() if size}


def sysctl(name: str) -> bytes | None:
    """What macOS answers, or None if it does not know the name."""
    ask = getattr(ctypes.CDLL(None), "sysctlbyname", None)
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    if ask is None or ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        return None
    return value.raw[: size.value]


def _sysctl_number(name: str) -> int | None:
    """Some have 32 bits and some 64."""
    value = sysctl(name)
    return None if value is None else int.from_bytes(value, "little")


def _text(path: Path) -> str:
    """Nothing, for a file that this kernel lacks or hides."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
