"""Pickles a template, with all that it refers to, for a process that cannot import its module."""

import dataclasses
import io
import pickle
import sys
from typing import Any

import cloudpickle

from tedsl.compute.declare import placeholder
from tedsl.compute.tensor import Operation
from tedsl.errors import CallError
from tedsl.ir.expr import Expr


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Tensors that a template has captured are made anew, as if declared in the other process."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Expr):
            node: Any = thing
            return type(node), tuple(getattr(node, each.name) for each in dataclasses.fields(node))
        if isinstance(thing, Operation):
            return object.__new__, (type(thing),), vars(thing), None, None, _restore_operation
        return super().reducer_override(thing)


def _restore_operation(op: Operation, state: dict[str, Any]) -> None:
    # Serial numbers put producers first, and this one's producers have just been restored.
    vars(op).update(state, serial=placeholder(()).op.serial)


def _dumps(template: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(template)
    return file.getvalue()


def pickled(template: Any) -> bytes:
    """Code from the template's own module goes by value; other modules are imported there."""
    name = getattr(getattr(template, "func", template), "__module__", None) or ""
    module = sys.modules.get(name)
    is_users = module is not None and name.partition(".")[0] != "tedsl"
    registers = is_users and name not in cloudpickle.list_registry_pickle_by_value()
    if registers:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(template)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        raise CallError(
            f"the template cannot be sent to a worker process: {error}",
            "create that object inside the template",
        ) from None
    finally:
        if registers:
            cloudpickle.unregister_pickle_by_value(module)
