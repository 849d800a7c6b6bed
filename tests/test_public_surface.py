"""What is public stays so. `public_surface.txt` may gain names and optional parameters, no more."""

import importlib
import inspect
from pathlib import Path

import tedsl
from tedsl import nd, te, tir
from tedsl.compute.statements import BodyBuilder
from tedsl.driver.build import BuiltKernel
from tedsl.driver.intrinsics import TensorIntrin
from tedsl.driver.kernel.timing import Timings
from tedsl.frontend.model import Model
from tedsl.visualize.trace import Trace

LISTING = Path(__file__).with_name("public_surface.txt")
PACKAGE = Path(tedsl.__file__).parent
# Classes that users receive instances of, and those of their members that only tedsl may use.
RECEIVED = [te.Schedule, te.Stage, tir.Buffer, nd.NDArray, BodyBuilder, BuiltKernel, Model]
RECEIVED += [TensorIntrin, Timings, Trace]
INTERNAL = {"variables", "refusal", "scalar_values"}


def described(name, value):
    if not callable(value) or (inspect.isclass(value) and value is not tedsl.Target):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    for path in sorted(PACKAGE.rglob("*.py")):
        if "\n__all__ = " in path.read_text():
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for name in module.__all__:
                yield described(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RECEIVED:
        own = (each for each in kind.__mro__ if each.__module__.startswith("tedsl"))
        members = {name for each in own for name in vars(each) if name[0] != "_"}
        for name in sorted(members - INTERNAL):
            yield described(f"{kind.__name__}.{name}", getattr(kind, name))


def test_the_public_surface_is_the_listed_one(request):
    current = list(surface())
    if request.config.getoption("--refresh-golden"):
        LISTING.write_text("\n".join(current) + "\n")
    assert current == LISTING.read_text().splitlines()
