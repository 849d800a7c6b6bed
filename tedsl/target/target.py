"""The machine that a kernel is built for."""

from __future__ import annotations

from contextvars import ContextVar
from functools import cached_property
from types import SimpleNamespace

from tedsl.errors import TargetError
from tedsl.target.cpus import typical_caches
from tedsl.target.host import host as this_host
from tedsl.target.parse import Machine, parse_options, resolve
from tedsl.target.systems import System

_ENTERED: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target:
    """A CPU, from a string such as `llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76`.

    Plain `llvm` is this machine with all its features. `with Target(...):` sets the default.
    `host` is accepted for TVM's sake: CPU code has no separate host.
    """

    kind = SimpleNamespace(name="llvm")

    def __init__(self, target: str | Target = "llvm", host: str | Target | None = None) -> None:
        if not isinstance(target, str | Target):
            raise TargetError(
                f"a target is a string or a Target, not {type(target).__name__}",
                'write for example "llvm -mcpu=haswell"',
            )
        self._options: dict[str, str] = (
            parse_options(str(target)) if isinstance(target, str) else target._options
        )
        self._machine: Machine = (
            resolve(self._options) if isinstance(target, str) else target._machine
        )
        self._text: str = " ".join(str(target).lstrip("\ufeff").split())
        self.host = None if host is None else Target(host)
        self.architecture = self._machine.architecture
        self.system = self._machine.system
        self.triple = self.system.triples[self.architecture.name]
        # The most threads that its kernels use, if `-num-cores` says.
        self.num_cores = self._machine.cores
        self.mcpu = self._machine.cpu
        self.features = self._machine.features
        self.vector_bytes, self.vector_registers = next(
            (width, count)
            for feature, width, count in self.architecture.register_files
            if feature in self.features
        )

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The innermost `with Target(...)`."""
        entered = _ENTERED.get()
        if not entered and not allow_none:
            raise TargetError("there is no current target", 'use `with tedsl.Target("llvm"):`')
        return entered[-1] if entered else None

    def lanes(self, bits: int) -> int:
        """How many elements of this width fill a vector register."""
        return self.vector_bytes * 8 // bits

    def can(self, capability: str) -> bool:
        """Whether an instruction does this: see `Architecture.capabilities`."""
        return not self.features.isdisjoint(self.architecture.capabilities[capability].split())

    @property
    def is_in_order(self) -> bool:
        """Whether its core waits for each instruction's operands before it starts the next."""
        return self.mcpu in self.architecture.in_order_cpus

    @property
    def llvm_features(self) -> str:
        """All that LLVM may use, and what steers it."""
        return ",".join(f"+{name}" for name in (*sorted(self.features), *self.architecture.tuning))

    def cache_bytes(self, level: int) -> int:
        """One core's level 1 or 2 data cache: measured for this machine's CPU, else typical."""
        here = this_host()
        measured = here.caches if (self.triple, self.mcpu) == (here.triple, here.cpu) else {}
        return measured.get(level, typical_caches(self.mcpu)[level])

    @property
    def is_foreign(self) -> bool:
        """Whether this machine cannot execute the target's code."""
        return bool(self.why_foreign)

    @property
    def why_foreign(self) -> str:
        """What keeps this machine from executing the target's code, if anything does."""
        here = this_host()
        if self.architecture is not here.architecture:
            return f"it is for {self.architecture.name}, and this CPU is {here.architecture.name}"
        if self.system is not here.system:
            return f"it is for {self.system.name}, and this machine runs {here.system.name}"
        missing = sorted(self.features - here.features)
        return f"this CPU lacks {', '.join(missing)}" if missing else ""

    @cached_property
    def canonical(self) -> str:
        """A target string that names the same machine on every host."""
        implied = self.architecture.closure(self.architecture.cpus[self.mcpu].split())
        changes = [f"-{name}" for name in sorted(implied - self.features)]
        changes += [f"+{name}" for name in sorted(self.features - implied)]
        attributes = f" -mattr={','.join(changes)}" if changes else ""
        cores = f" -num-cores={self.num_cores}" if self.num_cores else ""
        return f"llvm -mtriple={self.triple} -mcpu={self.mcpu}{attributes}{cores}"

    def on(self, system: System) -> Target:
        """The same processor under another operating system."""
        return Target(self.canonical.replace(self.triple, system.triples[self.architecture.name]))

    def __enter__(self) -> Target:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.canonical == other.canonical

    def __hash__(self) -> int:
        return hash(self.canonical)

    def __reduce__(self) -> tuple[type[Target], tuple[str]]:
        return Target, (self._text,)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Target({self._text!r})"


def as_target(target: str | Target | None = None) -> Target:
    """The target given, else the current one, else this machine."""
    if target is None:
        return Target.current() or Target("llvm")
    return target if isinstance(target, Target) else Target(target)
