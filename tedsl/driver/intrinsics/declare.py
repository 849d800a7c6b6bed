"""`decl_tensor_intrin`, and the intrinsic that users hold, which can verify itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tedsl.compute.buffers import BoundBuffer
from tedsl.compute.intrinsic import Intrinsic, declare_intrinsic
from tedsl.compute.tensor import Tensor
from tedsl.ir.expr import Var
from tedsl.ir.promote import as_expr
from tedsl.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class TensorIntrin(Intrinsic):
    """A declaration with the instructions that compute it, for `tensorize`."""

    def __call__(self, *scalars: Any) -> "TensorIntrin":
        """The intrinsic with values for its `scalar_params`, which may use the stage's axes."""
        if len(scalars) != len(self.scalar_params):
            raise self.refusal(
                f"is given {len(scalars)} scalars", f"it has {len(self.scalar_params)}"
            )
        values = tuple(map(as_expr, scalars))
        if any(each.reads_memory for each in values):
            raise self.refusal("is given a scalar that reads a tensor", "make that an operand")
        return replace(self, scalar_values=values)

    def verify(self, target: str | Target | None = None, imports: Sequence[str] | str = ()) -> None:
        """Runs the body against the declaration, and raises IntrinsicError where they differ.

        It tries random and extreme values, and the strides and offsets that the buffers leave
        free. `imports` is the LLVM IR that defines what the body calls with `call_extern`.
        """
        from tedsl.driver.intrinsics.verify import verify

        texts: Sequence[Any] = imports if isinstance(imports, list | tuple) else [imports]
        if not all(isinstance(each, str) for each in texts):
            raise self.refusal(f"is given the imports {imports!r:.60}", "pass LLVM IR as text")
        verify(self, target, texts)

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name!r})"


def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, BoundBuffer] | None = None,
    scalar_params: Sequence[Var] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """An intrinsic for `op`. `fcompute(ins, outs)` gives a body, or (body, reset, update)."""
    return declare_intrinsic(
        TensorIntrin, op, fcompute, name, binds, scalar_params, default_buffer_params
    )
