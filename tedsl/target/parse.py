"""Reads TVM's target strings, and checks every name in them before LLVM can see it."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tedsl.errors import TargetError, suggestion, warn
from tedsl.target.cpus import AARCH64, ARCHITECTURES, Architecture
from tedsl.target.host import host
from tedsl.target.systems import LINUX, MACOS, SYSTEMS, System

_OPTIONS = ("mtriple", "mcpu", "mattr", "mfloat-abi", "device", "model", "keys", "num-cores")
_GPU_KINDS = ("cuda", "nvptx", "rocm", "opencl", "vulkan", "metal", "webgpu")


@dataclass(frozen=True)
class Machine:
    """A target after parsing: all that code generation depends on."""

    architecture: Architecture
    system: System
    cpu: str
    features: frozenset[str]
    cores: int | None


def parse_options(text: str) -> dict[str, str]:
    """Splits `llvm -name=value ...` into its options."""
    try:
        kind, *words = shlex.split(text.lstrip("\ufeff")) or [""]
    except ValueError as error:
        raise TargetError(f"cannot read the target {text!r}", str(error).lower()) from None
    if kind in _GPU_KINDS:
        raise TargetError(f"tedsl generates CPU code only: use the target `llvm`, not `{kind}`")
    if kind != "llvm":
        raise TargetError(f"unknown target {text!r}", "a target starts with `llvm`")
    options: dict[str, str] = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or name not in _OPTIONS:
            raise TargetError(
                f"unknown option {word!r} in the target {text!r}",
                suggestion(f"-{name}", (f"-{option}" for option in _OPTIONS)),
            )
        value = value if equals else next(remaining, "")
        if not value:
            raise TargetError(f"`-{name}` has no value in {text!r}", f"write -{name}=VALUE")
        if name == "mattr" and name in options:
            value = f"{options[name]},{value}"
        elif options.get(name, value) != value:
            raise TargetError(f"`-{name}` is given twice in {text!r}", "keep one of the two")
        options[name] = value
    return options


def resolve(options: Mapping[str, str]) -> Machine:
    """The machine that the options describe. With no triple and no CPU, that is this one."""
    here = host()
    architecture, system, cpu = here.architecture, here.system, "native"
    if "mtriple" in options:
        architecture, system = _platform(options["mtriple"])
        cpu = system.oldest_cpus.get(architecture.name, "generic")
    elif options.get("mcpu", "").startswith("apple-") and architecture is not AARCH64:
        architecture, system = AARCH64, MACOS
    if options.get("mfloat-abi", "hard") != "hard":
        raise TargetError(
            f"the float ABI {options['mfloat-abi']!r} is not supported", "use -mfloat-abi=hard"
        )
    cpu = options.get("mcpu", cpu)
    if cpu == "native" and architecture is here.architecture:
        cpu, features = here.cpu, here.features
    elif cpu in architecture.cpus:
        features = architecture.closure([architecture.baseline, *architecture.cpus[cpu].split()])
    else:
        owner = next((each for each in ARCHITECTURES if cpu in each.cpus), None)
        raise TargetError(
            f"unknown {architecture.name} CPU {cpu!r}",
            f"add -mtriple={owner.triple}" if owner else suggestion(cpu, architecture.cpus),
        )
    for change in filter(None, options.get("mattr", "").split(",")):
        features = _changed(architecture, features, change.strip())
    cores = options.get("num-cores")
    if cores is not None and not re.fullmatch("0*[1-9][0-9]{0,8}", cores):
        raise TargetError(f"`-num-cores` is {cores!r:.60}", "give a number of cores: 1 or more")
    return Machine(architecture, system, cpu, features, None if cores is None else int(cores))


def _platform(triple: str) -> tuple[Architecture, System]:
    family, _, rest = triple.partition("-")
    for architecture in (each for each in ARCHITECTURES if family in each.aliases):
        if not rest:
            return architecture, LINUX
        for system in SYSTEMS:
            if architecture.name in system.triples and re.fullmatch(system.pattern, rest):
                return architecture, system
    known = (name for system in SYSTEMS for name in system.triples.values())
    raise TargetError(f"unsupported triple {triple!r}", suggestion(triple, known))


def _changed(architecture: Architecture, features: frozenset[str], change: str) -> frozenset[str]:
    name = change[1:] if change.startswith(("+", "-")) else change
    if name in architecture.versions and not change.startswith("-"):
        return features | architecture.closure(architecture.versions[name].split())
    if name in architecture.unused_features and not change.startswith("-"):
        warn(UserWarning(f"`{change}` has no effect: tedsl generates no code for it, so drop it"))
    if name in (
        *architecture.inert_features,
        *architecture.unused_features,
        *architecture.versions,
    ):
        return features
    if name not in architecture.features:
        owner = next((each for each in ARCHITECTURES if name in each.features), None)
        raise TargetError(
            f"unknown {architecture.name} feature {name!r}",
            f"it belongs to -mtriple={owner.triple}"
            if owner
            else suggestion(name, [*architecture.features, *architecture.inert_features]),
        )
    if not change.startswith("-"):
        return features | architecture.closure([name])
    if name == architecture.baseline:
        raise TargetError(f"tedsl needs `{name}` on {architecture.name}", f"drop `{change}`")
    return frozenset(each for each in features if name not in architecture.closure([each]))
