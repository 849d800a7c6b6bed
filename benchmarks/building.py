"""How long a build takes in a fresh process: cold, from the cache, and with tedsl 0.1."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import families, models
from benchmarks.report import table

_ROOT = Path(__file__).parents[1]
_RELEASE = "5e1eab7"
# Importing is timed in `call_overhead`, so each program's own imports come first.
_SCRIPT = """
import resource, time, tedsl
{imports}
start = time.perf_counter()
memory = {build}.memory
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, peak * 1024, memory.workspace_bytes, memory.lower_bound_bytes)
"""
_SPATIAL_PACK = {
    "imports": "from tedsl import build; from examples.spatial_pack_conv import spatial_pack",
    "build": "build(*spatial_pack(2, 2, 8))",
}


def _network(path: Path) -> dict[str, str]:
    return {"imports": "from tedsl import compile_onnx", "build": f"compile_onnx({str(path)!r})"}


def _run(program: dict[str, str], tree: str | Path, cache: str) -> list[float]:
    # A direct child would inherit this process's peak memory.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", _SCRIPT.format(**program)]
    settings = {"TEDSL_CACHE": cache}
    printed = subprocess.check_output(command, cwd=tree, env=os.environ | settings, text=True)
    return [*map(float, printed.split())]


def _row(name: str, program: dict[str, str], release: str, repeat: int) -> list[str]:
    turns = [(_run(program, release, "off"), _run(program, _ROOT, "off")) for _ in range(repeat)]
    (before, *_), (cold, peak, arena, least) = map(min, zip(*turns, strict=True))
    # Unless another section has built it, the first of these fills the cache.
    warm = min(_run(program, _ROOT, os.environ["TEDSL_CACHE"])[0] for _ in range(2))
    times = (f"{each:.3g} | {before / each:.1f}x" for each in (cold, warm))
    memory = f"{peak / 1e6:.0f}", f"{arena:,.0f}", f"{arena / least - 1:.1%}"
    return [name, f"{before:.3g}", *times, *memory]


def measure() -> str:
    programs = [
        ("spatial-pack convolution", _SPATIAL_PACK, 5),
        ("ResNet-18", _network(models.resnet_onnx("resnet18")), 1),
        ("DenseNet-121", _network(families.FAMILIES["DenseNet-121"]()[0]), 1),
    ]
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        rows = [_row(name, program, release, repeat) for name, program, repeat in programs]
    header = ["", "tedsl 0.1, s", "cold, s", "speed-up", "cached, s", "speed-up"]
    return table([*header, "peak memory, MB", "arena, bytes", "over its lower bound"], rows)
