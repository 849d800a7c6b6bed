"""The machine that a kernel is built for."""

from __future__ import annotations

from contextvars import ContextVar
from types import SimpleNamespace

from tedsl.errors import TargetError
from tedsl.target.host import host as this_host
from tedsl.target.parse import parse_options, resolve

_ENTERED: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())
_TYPICAL_CACHES = {1: 32 * 1024, 2: 512 * 1024}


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
        self._machine = resolve(self._options)
        self._text: str = " ".join(str(target).lstrip("\ufeff").split())
        self.host = None if host is None else Target(host)
        self.architecture = self._machine.architecture
        self.triple = self._machine.triple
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

    def cache_bytes(self, level: int) -> int:
        """One core's level 1 or 2 data cache: measured for this machine's CPU, else typical."""
        here = this_host()
        measured = here.caches if (self.triple, self.mcpu) == (here.triple, here.cpu) else {}
        return measured.get(level, _TYPICAL_CACHES[level])

    @property
    def is_foreign(self) -> bool:
        """Whether this machine's processor cannot execute the target's code."""
        here = this_host()
        return self.architecture is not here.architecture or not self.features <= here.features

    @property
    def canonical(self) -> str:
        """A target string that names the same machine on every host."""
        implied = self.architecture.closure(self.architecture.cpus[self.mcpu].split())
        changes = [f"-{name}" for name in sorted(implied - self.features)]
        changes += [f"+{name}" for name in sorted(self.features - implied)]
        attributes = f" -mattr={','.join(changes)}" if changes else ""
        return f"llvm -mtriple={self.triple} -mcpu={self.mcpu}{attributes}"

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
