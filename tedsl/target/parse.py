"""Reads TVM's target strings, and checks every name in them before LLVM can see it."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tedsl.errors import TargetError, suggestion
from tedsl.target.cpus import ARCHITECTURES, Architecture
from tedsl.target.host import host

_OPTIONS = ("mtriple", "mcpu", "mattr", "mfloat-abi", "device", "model", "keys", "num-cores")
_GPU_KINDS = ("cuda", "nvptx", "rocm", "opencl", "vulkan", "metal", "webgpu")
_SYSTEMS = re.compile(r"((unknown|pc|none|[a-z]+)-)?linux(-gnu(eabihf)?)?")


@dataclass(frozen=True)
class Machine:
    """A target after parsing: all that code generation depends on."""

    architecture: Architecture
    triple: str
    cpu: str
    features: frozenset[str]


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
    architecture, triple = here.architecture, here.triple
    if "mtriple" in options:
        architecture, triple = _architecture(options["mtriple"])
    if options.get("mfloat-abi", "hard") != "hard":
        raise TargetError(
            f"the float ABI {options['mfloat-abi']!r} is not supported", "use -mfloat-abi=hard"
        )
    cpu = options.get("mcpu", "generic" if "mtriple" in options else "native")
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
    return Machine(architecture, triple, cpu, features)


def _architecture(triple: str) -> tuple[Architecture, str]:
    """Also returns the four-part triple: LLVM reads `armv7l-linux-gnueabihf` as soft-float."""
    if triple == host().triple:
        return host().architecture, triple
    family, _, system = triple.partition("-")
    for architecture in ARCHITECTURES:
        if family in architecture.aliases and (not system or _SYSTEMS.fullmatch(system)):
            return architecture, architecture.triple
    raise TargetError(
        f"unsupported triple {triple!r}",
        suggestion(triple, (each.triple for each in ARCHITECTURES)),
    )


def _changed(architecture: Architecture, features: frozenset[str], change: str) -> frozenset[str]:
    name = change[1:] if change.startswith(("+", "-")) else change
    if name in architecture.inert_features:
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
