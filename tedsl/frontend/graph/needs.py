"""The ways in which declaring a node can fail that a caller may be able to work around."""

from collections.abc import Sequence
from typing import Any

from tedsl.errors import ModelError

# An input of up to this many elements may be a setting, for which the model is compiled anew.
_SETTING_SIZE = 64


class SizeNeeded(ModelError):
    """An operator can be declared only for one size of a free dimension."""


class ContentsNeeded(ModelError):
    """An operator needs, to be declared, the contents of a value that depends on `inputs`."""

    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        source = f"the input `{inputs[0]}`" if inputs else "a loop"
        super().__init__(
            f"the contents of `{name}` shape the program, but depend on {source}",
            "make it an initialiser, or compute it from shapes and constants",
        )
        self.inputs = inputs


def is_setting(shape: Sequence[Any]) -> bool:
    """Whether an input is a number or a short list, as Reshape's second is."""
    return len(shape) <= 1 and all(isinstance(x, int) and x <= _SETTING_SIZE for x in shape)


class NodeError(ModelError):
    """An error that names its node already."""


class NodeMisfit(NodeError):
    """A node's operands have shapes that it cannot take. In a branch, that may never matter."""
