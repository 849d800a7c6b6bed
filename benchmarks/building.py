"""How long a build takes in a fresh process: cold, from the cache, and with tedsl 0.2."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks import families, models, sequences
from benchmarks.report import table

_ROOT = Path(__file__).parents[1]
_RELEASE = "3fd2dcf"
_WATCH_SECONDS = 0.2
# Importing is timed in `call_overhead`, so each program's own imports come first.
_SCRIPT = """
import resource, time, tedsl
{imports}
start = time.perf_counter()
memory = {build}.memory
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, peak * 1024, memory.workspace_bytes if type(memory.workspace_bytes) is int else 0)
"""
_SPATIAL_PACK = {
    "imports": "from tedsl import build; from examples.spatial_pack_conv import spatial_pack",
    "build": "build(*spatial_pack(2, 2, 8))",
}


def _network(path: Path) -> dict[str, str]:
    return {"imports": "from tedsl import compile_onnx", "build": f"compile_onnx({str(path)!r})"}


def _python(tree: str | Path, cache: str, *arguments: str | Path) -> tuple[str, int]:
    """What it prints, and its largest worker's bytes. A child inherits its parent's peak memory,
    so the script is started through a shell, and its workers are watched."""
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, *arguments]
    settings, worker = os.environ | {"TEDSL_CACHE": cache, "PYTHONPATH": str(tree)}, 0
    with psutil.Popen(command, cwd=tree, env=settings, text=True, stdout=subprocess.PIPE) as shell:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                printed, _ = shell.communicate(timeout=_WATCH_SECONDS)
                break
            with contextlib.suppress(psutil.Error):
                others = (x for x in shell.children(recursive=True) if "serve" in str(x.cmdline()))
                worker = max([worker, *(each.memory_info().rss for each in others)])
    if shell.returncode:
        raise subprocess.CalledProcessError(shell.returncode, command)
    return printed, worker


def _run(program: dict[str, str], tree: str | Path, cache: str) -> list[float]:
    printed, worker = _python(tree, cache, "-c", _SCRIPT.format(**program))
    seconds, peak, arena = map(float, printed.split())
    return [seconds, peak + worker, arena]


def _row(name: str, program: dict[str, str], release: str) -> list[str]:
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        before, peak_before, arena_before = _run(program, release, old)
        (cold, peak, arena), (warm, *_) = (_run(program, _ROOT, new) for _ in range(2))
    times = f"{before:.3g}", f"{cold:.3g}", f"{before / cold:.1f}x", f"{warm:.3g}"
    arenas = f"{arena / arena_before:.3f}" if arena and arena_before else ""
    return [name, *times, f"{peak_before / 1e6:.0f}", f"{peak / 1e6:.0f}", arenas]


def _with_other_weights(source: Path, path: Path) -> None:
    model, rng = onnx.load(source), np.random.default_rng(0)
    for each in model.graph.initializer:
        if each.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(each)
            each.raw_data = (array * rng.uniform(0.9, 1.1, array.shape)).astype("f").tobytes()
    onnx.save(model, path)


def _retrained(folder: Path) -> str:
    source, cache = models.resnet_onnx("resnet50"), str(folder / "retrained")
    _with_other_weights(source, other := folder / "other.onnx")
    cold, again = (_run(_network(each), _ROOT, cache)[0] for each in (source, other))
    return f"ResNet-50 builds in {cold:.3g} s, and then with other weights in {again:.3g} s."


def _command(tree: str | Path, folder: Path, label: str) -> float:
    arguments = "compile", models.resnet_onnx("resnet18"), "--output", folder / f"{label}.so"

    def seconds() -> float:
        start = time.perf_counter()
        _python(tree, str(folder / label), "-m", "tedsl", *arguments)
        return time.perf_counter() - start

    return min(seconds() for _ in range(3))


def measure() -> str:
    programs = {
        "spatial-pack convolution": _SPATIAL_PACK,
        "ResNet-18": _network(models.resnet_onnx("resnet18")),
        "DenseNet-121": _network(families.FAMILIES["DenseNet-121"]()[0]),
        "SmolLM2-135M with a cache": _network(sequences.smol(1, 1)[0]),
    }
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        rows = [_row(name, program, release) for name, program in programs.items()]
        retrained = _retrained(Path(folder))
        before, now = (_command(x, Path(folder), y) for x, y in ((release, "old"), (_ROOT, "new")))
    header = ["", "0.2, s", "cold, s", "speed-up", "cached, s", "0.2's peak, MB", "peak, MB"]
    return (
        f"{table([*header, 'arena over that of 0.2'], rows)}\n\n{retrained}\n"
        f"`tedsl compile` of a cached ResNet-18 takes {now:.3g} s, and {before:.3g} s in 0.2."
    )
