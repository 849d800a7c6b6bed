"""Notes each call of an operator that has knobs, so that it can be repeated alone, and tuned."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tedsl.te import Tensor


@dataclass(frozen=True, eq=False)
class TunableCall:
    operator: Callable[..., Tensor]
    operands: Sequence[Tensor | None]
    options: Mapping[str, Any]

    @property
    def kind(self) -> str:
        """Equal for calls that tuning cannot tell apart."""
        operands = [each and (each.dtype, each.shape) for each in self.operands[:2]]
        options = {name: value for name, value in self.options.items() if name != "zero_point"}
        return f"{self.operator.__name__}{operands}{options}"


_CALLS: ContextVar[list[TunableCall] | None] = ContextVar("tunable", default=None)


@contextmanager
def noting_calls() -> Iterator[list[TunableCall]]:
    calls: list[TunableCall] = []
    token = _CALLS.set(calls)
    try:
        yield calls
    finally:
        _CALLS.reset(token)


def tunable(operator: Callable[..., Tensor], *operands: Tensor | None, **options: Any) -> Tensor:
    if (calls := _CALLS.get()) is not None:
        calls.append(TunableCall(operator, operands, options))
    return operator(*operands, **options)
