"""NEON's structure loads and stores, which take interleaved channels apart and put them together.

LLVM finds them only until its own passes have merged the shuffles, so they are called by name.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tedsl.backend.emit import shuffles
from tedsl.backend.emit.text import Code, Value, vector_of
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import DType
from tedsl.ir.expr import Expr

_CHANNELS = (2, 3, 4)


class _Spelling(NamedTuple):
    """The intrinsics' names, and the format of their arguments."""

    load: str
    store: str
    load_arguments: str
    store_arguments: str


_SPELLINGS = {
    "aarch64": _Spelling("llvm.aarch64.neon.ld", "llvm.aarch64.neon.st", "{at}", "{vectors}, {at}"),
    "armv7": _Spelling(
        "llvm.arm.neon.vld", "llvm.arm.neon.vst", "{at}, i32 1", "{at}, {vectors}, i32 1"
    ),
}


def _lanes_at_once(code: Code, channel: DType) -> int:
    """How many lanes of a channel one instruction takes, or 0 if it cannot take this type."""
    is_plain = channel.kind != "bool" and channel.bits <= 32 and code.target.can("structure_memory")
    width = next((each for each in (16, 8) if channel.bytes % each == 0), 0)
    return width // channel.scalar.bytes if is_plain else 0


def loaded_channel(code: Code, node: e.Shuffle) -> e.Load | None:
    """The load of whole pixels from which a shuffle picks one channel, if that is what it does."""
    match node.vectors:
        case (e.Load(_, e.Ramp(_, e.Const(1), lanes), None) as load,):
            count = lanes // len(node.picks)
            is_channel = count in _CHANNELS and node.picks == tuple(
                range(node.picks[0], lanes, count)
            )
            is_whole = is_channel and count * len(node.picks) == lanes
            return load if is_whole and _lanes_at_once(code, node.dtype) else None
    return None


def load_channel(code: Code, node: e.Shuffle, pointer: Value) -> Value:
    """LLVM merges the equal calls that a pixel's other channels make."""
    spelling, element = _SPELLINGS[code.target.architecture.name], code.type(node.dtype.scalar)
    count, step = node.picks[1] - node.picks[0], _lanes_at_once(code, node.dtype)
    kind, parts = vector_of(element, step), []
    for first in range(0, len(node.picks), step):
        at = code.offset(pointer, element, Value("i32", str(first * count)))
        arguments = spelling.load_arguments.format(at=at)
        channels = code.call(
            f"{{{', '.join([kind] * count)}}}", f"{spelling.load}{count}", arguments
        )
        parts.append(code.value(kind, f"extractvalue {channels}, {node.picks[0]}"))
    if len(parts) == 1:
        return parts[0]
    return shuffles.shuffle(code, element, parts, range(len(node.picks)))


def stored_channels(code: Code, value: Expr) -> list[Expr]:
    """The vectors that a value interleaves, if there is an instruction to store them so."""
    for count in _CHANNELS if isinstance(value, e.Shuffle) else ():
        assert isinstance(value, e.Shuffle)
        lanes, left = divmod(len(value.picks), count)
        runs = [value.picks[at::count] for at in range(count)]
        are_runs = (
            lanes > 1 and not left and all(x == tuple(range(x[0], x[0] + lanes)) for x in runs)
        )
        are_vectors = all(each.dtype.lanes > 1 for each in value.vectors)
        if are_runs and are_vectors and _lanes_at_once(code, value.dtype.with_lanes(lanes)):
            return [builder.shuffle(value.vectors, each) for each in runs]
    return []


def store_channels(
    code: Code, dtype: DType, channels: Sequence[Value], pointer: Value
) -> list[str]:
    """The instructions that store channels of this type, interleaved."""
    spelling, element = _SPELLINGS[code.target.architecture.name], code.type(dtype.scalar)
    count, step, instructions = len(channels), _lanes_at_once(code, dtype), []
    for first in range(0, dtype.lanes, step):
        at = code.offset(pointer, element, Value("i32", str(first * count)))
        parts = (shuffles.shuffle(code, element, [x], range(first, first + step)) for x in channels)
        arguments = spelling.store_arguments.format(at=at, vectors=", ".join(map(str, parts)))
        instructions.append(f"call void @{spelling.store}{count}({arguments})")
    return instructions
