"""The `tedsl` command: compiles, runs, tunes, quantises and explains ONNX models.

Its flags are `tvmc`'s. Each subcommand imports what it uses, so that `run` needs no extra.
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tedsl
from tedsl.errors import CallError, TedslError
from tedsl.support.files import check_writable, staging
from tedsl.support.interrupts import interruptible

if TYPE_CHECKING:
    from tedsl.frontend.onnx.network import Network
    from tedsl.frontend.onnx.source import Source


_EXTRAS = {
    **dict.fromkeys(("onnx", "ziglang"), ".[onnx]"),
    **dict.fromkeys(("optuna", "cloudpickle"), ".[tune]"),
    "onnxruntime": ".[quantize]",
    "distributed": "distributed",
}
# A name runs to the last colon before its bracket, so it may hold colons and slashes itself.
_INPUT_SHAPE = r"[\s,]*(.+?):\s*\[([^\[\]]*)\]\s*"
_DIMENSION = r"[0-9]+|-1|\?|[^\W\d][\w.]*"
_REPEATS = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    options = _parser().parse_args(argv)
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"tedsl: {message}", file=sys.stderr)
            options.command(options)
        sys.stdout.flush()
    except TedslError as error:
        print(f"tedsl: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(str(error.name).partition(".")[0])
        if extra is None:
            raise
        remedy = f'in a clone of tedsl: pip install "{extra}"'
        print(f"tedsl: this needs `{error.name}`\n  {remedy}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again as it flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        subject = f"`{error.filename}`: " if error.filename else ""
        print(f"tedsl: {subject}{error.strerror or error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("tedsl: this needs more memory than the machine has", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tedsl", description="Compiles ONNX models for CPUs.")
    parser.add_argument("--version", action="version", version=tedsl.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[Any], None], output: str) -> Callable[..., object]:
        each = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        each.set_defaults(command=command)
        option = each.add_argument
        is_run = command is _run
        option("model", type=Path, help="a compiled library" if is_run else "an ONNX file")
        names = "-o", "--output", *["--outputs"][:is_run]
        option(*names, type=Path, required=command not in (_run, _explain), help=output)
        if not is_run:
            option("--target", default="llvm", help="such as 'llvm -mtriple=aarch64-linux-gnu'")
        if command in (_compile, _explain, _tune):
            example = 'such as "x:[1,3,224,224] ids:[batch,?]"'
            option("--input-shapes", type=_input_shapes, help=example)
        if command in (_compile, _explain):
            option("--tuning-records", type=Path, metavar="FILE", help="what `tedsl tune` wrote")
            types = "float32", "bfloat16", "float16"
            option("--precision", choices=types, default="float32", help="the type of products")
        return option

    option = add("compile", _compile, "the library to write; its C header goes beside it")
    option("--module-name", default="model", help="the C function's name (default: model)")
    option("--session", type=_positive, metavar="CAPACITY", help="keep keys and values in place")
    option("-i", "--inputs", type=Path, help="an .npz file to check --precision on")
    option = add("run", _run, "the .npz file to write")
    option("-i", "--inputs", type=Path, required=True, help="an .npz file, with an array a name")
    option("--print-time", action="store_true", help="print the time of one run")
    option("--repeat", type=_positive, help=f"how many runs to time (default: {_REPEATS})")
    option("--profile", action="store_true", help="print the time of each layer")
    option = add("tune", _tune, "the records to append to, and resume from")
    option("--trials", type=_positive, default=64, help="for each distinct layer (default: 64)")
    option("--scheduler", metavar="DASK_ADDRESS", help="measure on this Dask cluster's workers")
    option = add("explain", _explain, "an HTML page to write")
    option("-i", "--inputs", type=Path, help="an .npz file to time it on (default: made-up data)")
    option = add("quantize", _quantize, "the ONNX file to write")
    option("--calibration", type=Path, help="an .npz file of samples of each input, for 8 bits")
    option("--bits", type=int, choices=(4, 8), default=8, help="4 quantises weights alone")
    cache = commands.add_parser("cache", help=_cache.__doc__, description=_cache.__doc__)
    cache.set_defaults(command=_cache)
    cache.add_argument("--clear", action="store_true", help="remove every kernel from it")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a positive integer, not {text!r}")
    return int(text)


def _input_shapes(text: str) -> dict[str, list[str]]:
    """The front end reads each dimension: a number, or a name, -1 or ? for one that is free."""
    found = list(re.finditer(_INPUT_SHAPE, text))
    shapes = {
        each[1]: [size.strip() for size in each[2].split(",")] if each[2].strip() else []
        for each in found
    }
    is_whole = "".join(each[0] for each in found) == text and not any(":[" in x for x in shapes)
    if not is_whole or not all(re.fullmatch(_DIMENSION, x) for y in shapes.values() for x in y):
        raise argparse.ArgumentTypeError(f'write shapes as "x:[1,3,224,224] y:[1,8]", not {text!r}')
    if len(shapes) < len(found):
        raise argparse.ArgumentTypeError(f"an input is given two shapes in {text!r}")
    return shapes


def _model_files(options: Any) -> list[Path]:
    """The model, and the files that hold its weights if the output could be one of them."""
    from tedsl.frontend.onnx.files import external_files

    could_clash = os.path.isfile(options.output) and os.path.isfile(options.model)
    return [options.model, *(external_files(options.model) if could_clash else ())]


def _check_output(output: Path, *inputs: Path | None) -> None:
    """Refuses, before any long work, a file that cannot or should not be written."""
    check_writable(output)
    present = (each for each in inputs if each and os.path.exists(each))
    if output.is_file() and any(map(output.samefile, present)):
        raise CallError(f"the output `{output}` is also an input", "give it another name")


@contextlib.contextmanager
def _progress(steps: int) -> Iterator[Callable[[str], None]]:
    """A bar, on a terminal, and the function that announces each step."""
    from tqdm import tqdm

    layout = "{desc:<16}{bar:20} {n}/{total} [{elapsed}]"
    with tqdm(total=steps, disable=None, leave=False, bar_format=layout) as bar:
        done = itertools.count()

        def begin(step: str) -> None:
            bar.n = next(done)
            bar.set_description_str(step)

        yield begin


def _source(options: Any, records: Path | None) -> "Source":
    from tedsl.frontend.model.session import in_session
    from tedsl.frontend.onnx.source import read_source

    if options.output is not None:
        _check_output(options.output, *_model_files(options), records)
    source = read_source(
        options.model, options.input_shapes, getattr(options, "precision", "float32")
    )
    is_session = getattr(options, "session", None)
    return in_session(source, options.session, None) if is_session else source


def _network(options: Any, target: "tedsl.Target", records: Path | None) -> "Network":
    from tedsl.frontend.model.running import declare
    from tedsl.frontend.onnx.network import Known

    return declare(_source(options, records), target, records, Known())


def _compile(options: Any) -> None:
    """Compiles a model to a shared library that holds its weights."""
    from tedsl.driver.export import check_name, library_paths
    from tedsl.frontend.model.running import compile_source
    from tedsl.frontend.model.session import NOT_EXPORTED
    from tedsl.frontend.onnx.network import Known, NotInPlace

    target, records = tedsl.Target(options.target), options.tuning_records
    library_paths(options.output, target)
    check_name(options.module_name, ())
    samples = options.inputs and _read_arrays(options.inputs)
    with _progress(3) as begin:
        begin("reading")
        source = _source(options, records)
        begin("compiling")
        try:
            compiled = compile_source(source, target, records, Known(), options.module_name)
        except NotInPlace:
            raise tedsl.ModelError(*NOT_EXPORTED) from None
        begin("linking")
        compiled.export_library(options.output)
    if options.precision != "float32":
        print(*_precision_report(options, target, samples), sep="\n")


def _precision_report(options: Any, target: "tedsl.Target", samples: Any) -> Sequence[object]:
    from tedsl.frontend.model.agreement import compared
    from tedsl.frontend.model.explaining import sample_inputs
    from tedsl.target.instructions import multiplies

    if not multiplies(target, options.precision):
        return [f"the target has no instruction for {options.precision}, so products stay float32"]
    if target.is_foreign and not samples:
        return ["to see how well it agrees with float32, give --inputs; an emulator will run it"]
    arguments = options.model, target, options.input_shapes, options.tuning_records
    models = [tedsl.compile_onnx(*arguments, each) for each in ("float32", options.precision)]
    plain = argparse.Namespace(**vars(options) | {"session": None})
    try:
        inputs = samples or sample_inputs(_network(plain, target, None))
        report = compared([(models[0].run(inputs), models[1].run(inputs))])
    except (tedsl.BoundsError, CallError, tedsl.TargetError) as error:
        return [f"cannot compare it with float32 on these inputs, so give --inputs: {error}"]
    return [f"against float32, on {'its' if samples else 'made-up'} inputs:", *report]


def _explain(options: Any) -> None:
    """Says where a model's time goes, by layer, and can write a page with every step."""
    from tedsl.frontend.model.compiled import CompiledNetwork
    from tedsl.frontend.model.explaining import explain_network, sample_inputs
    from tedsl.frontend.model.running import visualize
    from tedsl.visualize.trace import showing

    target = tedsl.Target(options.target)
    if options.output is not None:
        _check_output(options.output, options.inputs)
    given = options.inputs and _read_arrays(options.inputs)
    with _progress(4) as begin:
        begin("reading")
        network = _network(options, target, options.tuning_records)
        kernel, inputs = None, given if options.inputs else sample_inputs(network)
        if options.inputs or not target.is_foreign:
            begin("compiling")
            compiled = CompiledNetwork(network, target)
            compiled.check(inputs)
            kernel = compiled.kernel
        begin("timing")
        try:
            report = explain_network(network, target, inputs, kernel)
        except (tedsl.BoundsError, CallError) as error:
            if options.inputs:
                raise
            warnings.warn(f"made-up inputs fail, so give --inputs: {error}", stacklevel=1)
            report = explain_network(network, target, inputs, None)
        if options.output is not None:
            begin("drawing")
            showing(visualize(network, target), report).save(options.output)
    print(report.format(rows=None))


def _tune(options: Any) -> None:
    """Tunes each distinct layer once, the slowest first."""
    from tedsl.frontend.model.compiled import CompiledNetwork
    from tedsl.frontend.model.tune import distinct_layers

    target, here = tedsl.Target(options.target), tedsl.Target("llvm")
    with _executor(options.scheduler) as executor:
        with _progress(3) as begin:
            begin("reading")
            network = _network(options, here, None)
            begin("compiling")
            compiled = CompiledNetwork(network, here)
            begin("profiling")
            layers = distinct_layers(compiled)
        for at, layer in enumerate(layers):
            best = tedsl.autotune(layer, target, options.trials, options.output, executor)
            print(f"{at + 1}/{len(layers)} {best.seconds * 1e3:10.4f} ms  {layer.name}", flush=True)
    if not layers:
        print("the model has no convolution or matrix product to tune")
        options.output.touch()


def _quantize(options: Any) -> None:
    """Makes an 8-bit or a 4-bit model from a float one, and reports how well the two agree."""
    from tedsl.frontend.model.quantize import agreement, quantize_onnx

    _check_output(options.output, *_model_files(options), options.calibration)
    samples = options.calibration and _read_arrays(options.calibration)
    quantized = quantize_onnx(options.model, samples, options.target, options.bits)
    count = sum(each.op_type == "MatMulNBits" for each in quantized.graph.node)
    counted = [f"{count} products now have 4-bit weights; --calibration would compare the outputs"]
    report = counted if samples is None else agreement(options.model, quantized, samples)
    with staging(options.output) as (staged,):
        staged.write_bytes(quantized.SerializeToString())
    print(*report, sep="\n")


def _cache(options: Any) -> None:
    """Prints where built kernels are cached, and their size."""
    from tedsl.driver.cache.folder import cache_folder, entries

    if (folder := cache_folder()) is None:
        print("the cache is off, because TEDSL_CACHE says so")
        return
    for path in entries(folder) if options.clear else ():
        path.unlink(missing_ok=True)
    sizes = [each.st_size for each in entries(folder).values()]
    print(
        f"{folder}: {len(sizes)} entr{'y' if len(sizes) == 1 else 'ies'}, {sum(sizes) / 1e6:.1f} MB"
    )


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise CallError(f"cannot reach the Dask scheduler at `{address}`", str(error)) from None
    with client:
        yield client.get_executor(pure=False)


def _run(options: Any) -> None:
    """Runs a compiled model on the arrays in a file."""
    from tedsl.frontend.model.named import NamedKernel

    if options.output is not None:
        _check_output(options.output, options.model, options.inputs)
    if options.repeat and not (options.print_time or options.profile):
        warnings.warn("--repeat has no effect without --print-time or --profile", stacklevel=1)
    repeat = options.repeat or _REPEATS
    if options.model.suffix == ".onnx":
        raise CallError(f"`{options.model}` is not compiled", "pass what `tedsl compile` wrote")
    model = NamedKernel.load(options.model)
    inputs = _read_arrays(options.inputs)
    outputs = model.run(inputs)
    if options.output is not None:
        _write_arrays(options.output, outputs)
    elif not options.print_time and not options.profile:
        print(*(f"{name}:\n{array}" for name, array in outputs.items()), sep="\n")
    if options.print_time:
        timer = model.kernel.time_evaluator(number=1, repeat=repeat)
        times = timer(*model.arguments(inputs))
        figures = ("mean", "median", "max", "min", "std")
        print("".join(f"{name + ' (ms)':>13}" for name in figures))
        print("".join(f"{getattr(times, name) * 1e3:13.4f}" for name in figures))
    if options.profile:
        _print_profile(model.profile(inputs, repeat))


def _print_profile(seconds: Mapping[str, float]) -> None:
    total = sum(seconds.values())
    print(f"{'time (ms)':>10}{'share':>8}  layer")
    for layer, each in [*sorted(seconds.items(), key=lambda pair: -pair[1]), ("total", total)]:
        print(f"{each * 1e3:10.4f}{each / total if total else 0:8.1%}  {layer}")


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise CallError(
            f"cannot read `{path}`: {error.strerror or error}", "check the path"
        ) from None
    except Exception:
        # zipfile, its decompressors and NumPy's header parser each have errors of their own.
        raise CallError(
            f"`{path}` is cut short, encrypted or too large, or is not an .npz file of numbers",
            "write it with numpy.savez(path, name=array)",
        ) from None


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """`numpy.savez` would take an output called `file` for its own argument."""
    with staging(path) as (staged,), zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
