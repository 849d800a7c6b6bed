"""Checks a call's arguments against the signature, and readies them for machine code.

Whatever the machine code cannot take as it is (strided, unaligned or overlapping arrays) goes
through a copy, so that the result is that of separate contiguous arrays.
"""

import itertools
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tedsl.backend.abi import aligned_bytes
from tedsl.driver.signature import Parameter, Signature, Word, evaluate
from tedsl.errors import BoundsError, CallError
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.scalars import represent

# The last call's arena is used again, unless it exceeds FACTOR * the bytes needed + SLACK.
SPARE_FACTOR, SPARE_SLACK = 4, 2**20
_PLAIN = (np.ndarray, type(None), int, bytearray)


@dataclass
class Call:
    """`values` has an array or a number for each parameter, with None for an output to allocate."""

    signature: Signature
    given: Sequence[Any]
    values: list[Any]
    numbers: list[Any]
    # Pairs of an output that could not be written directly and the array that stands in for it.
    write_backs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def error(self, summary: str, *details: str) -> CallError:
        return CallError(f"cannot call `{self.signature.name}`: {summary}", *details)

    @property
    def words(self) -> list[int]:
        """The sizes and scalars as the bits of their slots."""
        pairs = zip(self.signature.words, self.numbers, strict=True)
        return [
            int.from_bytes(np.array(number, word.dtype).tobytes(), "little")
            if "float" in word.dtype
            else number % 2**64
            for word, number in pairs
        ]


def read_arguments(signature: Signature, given: Sequence[Any], rooms: Mapping[int, int]) -> Call:
    """Checks the count, types and shapes, and solves for the sizes. It writes nothing.

    `rooms` has values for the words that only say how large an output is to be allocated.
    """
    parameters = signature.parameters
    inputs = [each for each in parameters if each.role != "output"]
    call = Call(signature, given, [], [rooms.get(at) for at in range(len(signature.words))])
    if len(given) not in (len(parameters), len(inputs)):
        raise call.error(
            f"it was given {len(given)} arguments",
            f"pass ({_names(parameters)}), or ({_names(inputs)}) to have the outputs allocated",
        )
    complete, remaining = len(given) == len(parameters), iter(given)
    donors = {each.donor for each in parameters}
    for parameter in parameters:
        if parameter.role == "scalar":
            value = call.numbers[parameter.word] = _number(
                call, signature.words[parameter.word], next(remaining)
            )
        else:
            value = (
                _array(call, parameter, next(remaining), len(call.values) in donors)
                if complete or parameter.role == "input"
                else None
            )
        call.values.append(value)
    origins = _solve_sizes(call, complete)
    for parameter, value in zip(parameters, call.values, strict=True):
        shape = shape_of(call, parameter)
        if parameter.role != "scalar" and (
            min(shape, default=0) < 0 or (value is not None and value.shape != shape)
        ):
            actual = "no shape" if value is None else f"the shape {value.shape}"
            expected = (
                f"{parameter.written} = {shape}"
                if origins and str(shape) != parameter.written
                else str(shape)
            )
            raise call.error(
                f"`{parameter.name}` has {actual}, but needs {expected}", ", ".join(origins)
            )
    return call


def out_of_bounds(signature: Signature, status: int, position: int) -> BoundsError:
    return BoundsError(
        signature.messages[status - 1],
        f"the index was {position}",
        "clamp it, or guard the read with te.if_then_else",
    )


def shape_of(call: Call, parameter: Parameter) -> tuple[int, ...]:
    return tuple(evaluate(each, call.numbers) for each in parameter.shape)


def _names(parameters: Sequence[Parameter]) -> str:
    return ", ".join(each.name for each in parameters)


def _number(call: Call, word: Word, value: Any) -> Any:
    dtype = as_dtype(word.dtype)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if dtype.is_float and isinstance(value, numbers.Real):
        try:
            return represent(float(value), dtype)
        except OverflowError:
            raise call.error(f"`{word.name}` is too large for a float", "pass math.inf") from None
    if not isinstance(value, numbers.Integral) or not word.low <= int(value) <= word.high:
        kind = "a number" if dtype.is_float else f"an integer from {word.low} to {word.high}"
        raise call.error(f"`{word.name}` is {repr(value)[:60]}", f"pass {kind}")
    return int(value)


def from_foreign(tensor: Any, is_written: bool) -> np.ndarray:
    """A view of another library's tensor.

    PyTorch can negate a tensor by setting a flag, which DLPack drops. Its own export is faster too.
    """
    torch_tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if not isinstance(tensor, torch_tensor):
        return np.from_dlpack(tensor)
    tensor = tensor if is_written or not tensor.is_neg() else tensor.resolve_neg()
    if tensor.element_size() == 2 and str(tensor.dtype) == "torch.bfloat16":
        if tensor.requires_grad:
            raise RuntimeError("autograd is following it: pass its .detach()")
        return tensor.view(sys.modules["torch"].uint16).numpy().view(as_dtype("bfloat16"))
    return tensor.numpy()


def mark_written(signature: Signature, given: Sequence[Any], workspace: Any = None) -> None:
    """Tells PyTorch which of its tensors a call has written, as its own `out=` does.

    Autograd then refuses a backward pass that would use what one of them held before.
    """
    if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "Tensor"):
        return
    complete, allocating = signature.written
    written = complete if len(given) == len(signature.parameters) else allocating
    for value in (*(given[at] for at in written), workspace):
        if isinstance(value, torch.Tensor):
            torch.autograd.graph.increment_version(value)


def _array(call: Call, parameter: Parameter, value: Any, is_written: bool = False) -> np.ndarray:
    name = parameter.name
    if isinstance(value, np.generic) and parameter.role == "input":
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        if not hasattr(value, "__dlpack__"):
            raise call.error(
                f"`{name}` is a {type(value).__name__}", "pass a NumPy array or a DLPack tensor"
            )
        try:
            value = from_foreign(value, is_written or parameter.role == "output")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise call.error(f"the memory of `{name}` cannot be used", str(error)) from None
    # Naming np.ma imports it, which a plain array should not pay for.
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise call.error(f"`{name}` is a masked array", "pass its .filled() values")
    if value.dtype.newbyteorder("=") != parameter.dtype:
        raise call.error(
            f"`{name}` is {value.dtype}, but was declared {parameter.dtype}",
            f'convert it with .astype("{parameter.dtype}")',
        )
    if value.ndim != len(parameter.shape):
        raise call.error(f"`{name}` has the shape {value.shape}, but needs {parameter.written}")
    if parameter.role == "output" and not value.flags.writeable:
        raise call.error(f"the output `{name}` is read-only", "pass a writable array")
    return np.asarray(value)


def lies_in_rows(array: np.ndarray, is_last_dense: bool = True) -> bool:
    """Whether a kernel that takes strides can read an array where it lies."""
    steps = [step for step, count in zip(array.strides, array.shape, strict=True) if count > 1]
    is_dense = not is_last_dense or array.shape[-1] < 2 or array.strides[-1] == array.itemsize
    is_plain = array.flags.aligned and array.dtype.isnative and array.size > 0
    return is_plain and is_dense and all(x >= 0 and x % array.itemsize == 0 for x in steps)


def _strides(parameter: Parameter, array: np.ndarray) -> list[int]:
    """In elements: its own, or those of the dense copy that will stand in for it."""
    if not lies_in_rows(array, parameter.strides[-1] == 1):
        return [math.prod(array.shape[at + 1 :]) for at in range(array.ndim)]
    return [max(0, step) // array.itemsize for step in array.strides]


def _solve_sizes(call: Call, complete: bool) -> list[str]:
    """Fills in the sizes, and says where each came from."""
    signature = call.signature
    origins: list[str] = []
    for solution in signature.solutions if complete else signature.input_solutions:
        parameter, word = signature.parameters[solution.position], signature.words[solution.word]
        array = call.values[solution.position]
        shape = array.shape
        lengths = (*shape, *_strides(parameter, array)) if parameter.strides else shape
        scale, rest = (evaluate(each, call.numbers) for each in (solution.scale, solution.rest))
        size, remainder = divmod(lengths[solution.dimension] - rest, scale) if scale else (0, 0)
        if remainder or not word.low <= size <= word.high:
            raise call.error(
                f"`{parameter.name}` has the shape {shape}, which is not {parameter.written} "
                f"for any `{word.name}` from {word.low} to {word.high}",
                ", ".join(origins),
            )
        call.numbers[solution.word] = size
        origins.append(f"{word.name} = {size} from the shape of `{parameter.name}`")
    for word, number in zip(signature.words, call.numbers, strict=True):
        if number is None:
            raise call.error(
                f"only an output's shape determines `{word.name}`", "pass the outputs too"
            )
    return origins


def allocate(call: Call, count: int, purpose: str) -> np.ndarray:
    try:
        return aligned_bytes(count)
    except (MemoryError, ValueError, OverflowError):
        raise call.error(
            f"{count:,} bytes cannot be allocated for {purpose}",
            "use smaller sizes, or attach large intermediates with compute_at",
        ) from None


def allocate_outputs(call: Call) -> None:
    """Gives each missing output a new array, or the input donated to it."""
    for position, parameter in enumerate(call.signature.parameters):
        if call.values[position] is None and parameter.donor is not None:
            call.values[position] = _array(call, parameter, call.values[parameter.donor])
        elif call.values[position] is None:
            shape, dtype = shape_of(call, parameter), np.dtype(parameter.dtype)
            block = allocate(
                call, math.prod(shape) * dtype.itemsize, f"the output `{parameter.name}`"
            )
            call.values[position] = block.view(dtype).reshape(shape)


def machine_arrays(call: Call, workspace: np.ndarray | None) -> list[np.ndarray]:
    """The arrays to hand to the machine code. With the caller's workspace, none may be a copy."""
    parameters = call.signature.parameters
    arrays = {at: call.values[at] for at, each in enumerate(parameters) if each.role != "scalar"}
    outputs = [at for at in arrays if parameters[at].role == "output"]
    _check_outputs(call, outputs)
    donors = {parameters[at].donor: at for at in outputs}
    ready: dict[int, np.ndarray] = {}
    for at in sorted(arrays, key=lambda each: each in donors):
        array, parameter = arrays[at], parameters[at]
        if workspace is not None and np.may_share_memory(array, workspace):
            raise call.error(
                f"`{parameter.name}` overlaps the workspace", "give each its own memory"
            )
        if at in donors:
            ready[at] = ready[donors[at]]
            continue
        fault = None
        is_view = bool(parameter.strides) and lies_in_rows(array, parameter.strides[-1] == 1)
        is_dense = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        if not (is_view or is_dense):
            fault = "is not contiguous, aligned and in this machine's byte order"
        elif parameter.role == "input" and any(
            np.may_share_memory(array, arrays[each]) for each in outputs
        ):
            fault = "overlaps an output"
        if fault and workspace is not None:
            raise call.error(
                f"`{parameter.name}` {fault}, and with `workspace=` nothing is copied",
                "pass a contiguous copy of it, or leave the workspace out",
            )
        ready[at] = (
            np.array(array, dtype=parameter.dtype, order="C") if fault and not is_view else array
        )
        if is_view:
            ready[at] = _stretch(array).copy() if fault else _stretch(array)
        if fault and parameter.role == "output":
            call.write_backs.append((array, ready[at]))
    return [ready[at] for at in arrays]


def _stretch(array: np.ndarray) -> np.ndarray:
    """The memory from a view's first element to its last."""
    steps = zip(array.shape, array.strides, strict=True)
    length = 1 + sum((count - 1) * step for count, step in steps) // array.itemsize
    bits = array.view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, (length,), (array.itemsize,), writeable=False)


def _check_outputs(call: Call, outputs: Sequence[int]) -> None:
    parameters, values = call.signature.parameters, call.values
    for at in outputs:
        array, parameter = values[at], parameters[at]
        steps = zip(array.strides, array.shape, strict=True)
        if array.size and any(stride == 0 and extent > 1 for stride, extent in steps):
            raise call.error(
                f"elements of the output `{parameter.name}` share memory", "pass a copy"
            )
        if parameter.donor is not None and array.size:
            donor, name = values[parameter.donor], parameters[parameter.donor].name
            if (donor.ctypes.data, donor.strides) != (array.ctypes.data, array.strides):
                raise call.error(
                    f"`{name}` is donated to `{parameter.name}`, but they are two arrays",
                    "pass one array for both",
                )
    for first, second in itertools.combinations(outputs, 2):
        if np.shares_memory(values[first], values[second]):
            raise call.error(
                f"the outputs `{parameters[first].name}` and `{parameters[second].name}` overlap",
                "give each its own memory",
            )


def caller_workspace(call: Call, given: Any, needed: int) -> np.ndarray:
    """The caller's buffer as bytes."""
    try:
        is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
        source: Any = from_foreign(given, True) if is_foreign else given
        # Scratch written over an array of objects would leave wild pointers in it.
        if "O" in memoryview(source).format:
            raise TypeError
        block = np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError, RuntimeError):
        raise call.error(
            "the workspace is not one contiguous buffer of numbers", "pass np.empty(size, np.uint8)"
        ) from None
    if block.size < needed:
        raise call.error(
            f"the workspace has {block.size:,} bytes, and this call needs {needed:,}",
            "allocate f.workspace_size(*inputs) bytes, after setting the number of threads",
        )
    if needed and (not block.flags.writeable or block.ctypes.data % 8):
        raise call.error(
            "the workspace is read-only, or not aligned to 8 bytes", "pass np.empty(size, np.uint8)"
        )
    return block


def as_plain(value: Any) -> Any:
    """A NumPy array or a Python number for what can be seen as one with no copy, else the value."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "biuf" else value
    try:
        return from_foreign(value, is_written=True)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return value
