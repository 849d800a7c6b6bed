"""tedsl: declare a tensor computation, rewrite its loops, and get fast x86 or ARM code.

Each name is imported when it is first used, so that a program which only loads a library never
pays for isl, and optional extras are needed only by those who use them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tedsl.errors import (
    BoundsError,
    CallError,
    DeclarationError,
    IntrinsicError,
    LimitError,
    ModelError,
    ScheduleError,
    ScheduleWarning,
    TargetError,
    TedslError,
)
from tedsl.support import forks

if TYPE_CHECKING:
    from tedsl import contrib, error, nd, ops, runtime, target, te, testing, tir, topi
    from tedsl.backend.run.threads import get_num_threads, set_num_threads
    from tedsl.driver.library import load_module
    from tedsl.driver.units import build
    from tedsl.frontend.functions.decorator import jit
    from tedsl.frontend.model.quantize import quantize_onnx
    from tedsl.frontend.model.running import compile_onnx
    from tedsl.lower.pipeline import lower
    from tedsl.nd import cpu, device
    from tedsl.profiling.explaining import explain
    from tedsl.records.knobs import use_records
    from tedsl.target import Target
    from tedsl.tuning.search import autotune
    from tedsl.visualize.trace import visualize_ir
else:
    # Python binds a subpackage to its name when it is first imported. Get that over with, so
    # that `tedsl.lower` is the function for good.
    importlib.import_module("tedsl.lower")
    del globals()["lower"]

TVMError = TedslError

__version__ = "0.2.0"
__all__ = [
    "BoundsError", "CallError", "DeclarationError", "IntrinsicError", "LimitError", "ModelError",
    "ScheduleError", "ScheduleWarning", "TVMError", "Target", "TargetError", "TedslError",
    "autotune", "build", "compile_onnx", "contrib", "cpu", "device", "error", "explain",
    "get_num_threads", "jit", "load_module", "lower", "nd", "ops", "quantize_onnx", "runtime",
    "set_num_threads", "target", "te", "testing", "tir", "topi", "use_records", "visualize_ir",
]  # fmt: skip

_HOMES = {
    "Target": "target",
    "autotune": "tuning.search",
    "build": "driver.units",
    "compile_onnx": "frontend.model.running",
    "cpu": "nd",
    "device": "nd",
    "explain": "profiling.explaining",
    "get_num_threads": "backend.run.threads",
    "jit": "frontend.functions.decorator",
    "load_module": "driver.library",
    "lower": "lower.pipeline",
    "quantize_onnx": "frontend.model.quantize",
    "set_num_threads": "backend.run.threads",
    "use_records": "records.knobs",
    "visualize_ir": "visualize.trace",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        with forks.held_off():
            from tedsl.compute.tvm_names import absent
        raise absent("tedsl", name)
    with forks.held_off():
        module = importlib.import_module(f"tedsl.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
