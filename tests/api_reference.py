"""Writes docs/api.md from the public names and their docstrings."""

import importlib
import inspect
import re
from pathlib import Path

import tedsl
from tedsl import nd, te, tir
from tedsl.compute.statements import BodyBuilder
from tedsl.driver.intrinsics import TensorIntrin
from tedsl.driver.kernel.timing import Timings
from tedsl.driver.units import BuiltKernel
from tedsl.frontend.model.running import Model
from tedsl.profiling.report import Report
from tedsl.visualize.trace import Trace

PACKAGE = Path(tedsl.__file__).parent
# Classes that users receive instances of, and those of their members that only tedsl may use.
RECEIVED = [te.Schedule, te.Stage, tir.Buffer, nd.NDArray, BodyBuilder, BuiltKernel, Model]
RECEIVED += [TensorIntrin, Timings, Trace, Report]
_CALLED = (tedsl.Target, tir.IntImm, tir.FloatImm, tir.Var, tir.SizeVar)
INTERNAL = {"variables", "refusal", "scalar_values"}
# A name that several modules have is described in the first of these.
_LEADING = ["tedsl", "tedsl.te", "tedsl.ops", "tedsl.tir"]
_OPENING = """# API reference

Every public name, from its docstring. The other pages have the examples.
`pytest tests/test_public_surface.py --refresh-golden` rewrites this one.
"""


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        if "\n__all__ = " in path.read_text():
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def members(kind):
    own = (each for each in kind.__mro__ if each.__module__.startswith("tedsl"))
    return sorted({name for each in own for name in vars(each) if name[0] != "_"} - INTERNAL)


def described(name, value):
    if not callable(value) or (inspect.isclass(value) and value not in _CALLED):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _text(value):
    """A docstring, with each literal block as a Markdown one."""
    fenced = lambda match: f"```text\n{inspect.cleandoc(chr(10) + match[1])}\n```\n"
    return re.sub(
        r"::\n\n((?:    .*\n?|\n)+)", fenced, (value and inspect.getdoc(value)) or ""
    ).strip()


def _entry(name, value):
    assert _text(value), f"{name} has no docstring"
    return f"### `{described(name, value)}`\n\n{_text(value)}\n"


def _module(module, homes):
    yield f"## `{module.__name__}`\n"
    aliases = []
    is_alias = lambda name: getattr(getattr(module, name), "__name__", name).rstrip("_") != name
    for name in sorted(module.__all__, key=lambda name: (is_alias(name), name.lower())):
        value, full = getattr(module, name), f"{module.__name__}.{name}".removeprefix("tedsl.")
        if inspect.ismodule(value):
            continue
        if (home := homes.setdefault(id(value), full)) == full:
            yield _entry(name, value)
        else:
            is_namesake = home.rpartition(".")[2] == name
            aliases.append(f"`{name}`" if is_namesake else f"`{name}` (`{home}`)")
    if aliases:
        yield f"Described above: {', '.join(aliases)}.\n"


def _class(kind):
    yield f"## Members of `{kind.__name__}`\n\n{_text(kind)}\n"
    # A field's default value has the docstring of its type, which is not ours.
    own = lambda value: value if callable(value) or hasattr(value, "__get__") else None
    found = {name: own(getattr(kind, name)) for name in members(kind)}
    yield from (_entry(name, value) for name, value in found.items() if _text(value))
    if plain := [f"`{name}`" for name, value in found.items() if not _text(value)]:
        yield f"It also has {', '.join(plain)}.\n"


def page():
    rank = lambda each: [*_LEADING, each.__name__].index(each.__name__)
    homes, parts = {}, [_OPENING]
    for module in sorted(modules(), key=rank):
        heading, *entries = _module(module, homes)
        parts += [heading, *entries] if entries else []
    return "\n".join([*parts, *(part for kind in RECEIVED for part in _class(kind))])
