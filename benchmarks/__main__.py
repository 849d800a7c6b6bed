"""`python -m benchmarks [section ...]` prints the tables of docs/performance.md."""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import declarations, families, jobs
from benchmarks.harness import Result, bench
from benchmarks.networks import Family, Network, compilation
from tedsl.target.host import usable_cpus

THREADS = sorted({1, usable_cpus()})
LAYERS = jobs.RESNET18_LAYERS
NETWORKS = [Network("resnet18"), Network("resnet50"), Network("resnet18", quantised=True)]
# Sections that compare with peers: a title, and the jobs.
COMPARISONS: dict[str, tuple[str, Sequence[Any]]] = {
    "declarations": ("plain declarations", [*map(declarations.Declaration, declarations.SAMPLE)]),
    "others": ("other plain declarations", [*map(declarations.Declaration, declarations.OTHERS)]),
    "spatial_pack": ("first layer, spatial pack", [jobs.Convolution(*LAYERS[0], "spatial_pack")]),
    "float32": ("ResNet-18's convolutions, float32", [jobs.Convolution(*each) for each in LAYERS]),
    "direct": ("3x3 layers, direct", [jobs.Convolution(*each, "direct") for each in LAYERS[1:8:3]]),
    "products": ("matrix products", [jobs.Product(*each) for each in jobs.PRODUCTS]),
    "arguments": (
        "matrix products of two arguments",
        [jobs.Product(*each, False) for each in jobs.PRODUCTS],
    ),
    "int8": (
        "ResNet-18's convolutions, int8",
        [jobs.QuantisedConvolution(*each) for each in LAYERS],
    ),
    "bitserial": ("1-bit convolution, against float32", [jobs.BitSerialConvolution(*LAYERS[1])]),
    "networks": ("networks", NETWORKS),
    "families": ("model families", [*map(Family, families.FAMILIES)]),
    "quantised": ("quantised models", [Family(each, quantised=True) for each in families.INT8]),
}
CHARTED = (
    "declarations",
    "others",
    "float32",
    "int8",
    "products",
    "bitserial",
    "families",
    "networks",
)
# Sections that are a module with a `main`.
MODULES = (
    "scheduling",
    "images",
    "recurrences",
    "call_overhead",
    "scaling",
    "arm_instructions",
    "arm_cycles",
    "arm_bitserial",
    "tuning",
)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def mean_speedup(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(each.speedup for each in results)


def print_comparison(title: str, work: Sequence[Any], results: dict[int, list[Result]]) -> None:
    has_limit = "limit" in work[0].sides
    columns = ["ms", "fastest peer", "speed-up", *["of limit"] * has_limit]
    names = [f"{column} ({threads}T)" for threads in THREADS for column in columns]
    header(title, "", *names, "build, s")
    for at, job in enumerate(work):
        cells = []
        for result in (results[threads][at] for threads in THREADS):
            cells += [
                f"{result.seconds['tedsl'] * 1e3:.3g}",
                result.fastest_peer()[0],
                f"{result.speedup:.2f}x",
            ]
            cells += [f"{result.of_limit:.0%}"] if has_limit else []
        row(job, *cells, f"{results[1][at].preparation['tedsl']:.1f}")
    if len(work) > 1 and not isinstance(work[0], Network):
        means = (
            ["", "", f"**{mean_speedup(each):.2f}x**", *[""] * has_limit]
            for each in results.values()
        )
        row("geometric mean", *(cell for cells in means for cell in cells), "")


def print_compilation() -> None:
    header("compiling", "", "seconds", "peak memory, MB", "arena, bytes", "over its lower bound")
    for network in NETWORKS:
        cost = compilation(network)
        excess = cost.arena_bytes / cost.lower_bound_bytes - 1
        row(
            network,
            f"{cost.seconds:.1f}",
            cost.peak_bytes // 10**6,
            f"{cost.arena_bytes:,}",
            f"{excess:.1%}",
        )


def print_imports() -> None:
    header("importing", "", "seconds")

    def seconds(code: str) -> float:
        return min(
            timeit.repeat(
                lambda: subprocess.run([sys.executable, "-c", code], check=True), number=1
            )
        )

    for code in ("import tedsl", "from tedsl import te, ops, build"):
        row(f"`{code}`", f"{seconds(code) - seconds('pass'):.2f}")


def main() -> None:
    sections = [*COMPARISONS, "compiling", "importing", *MODULES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(sections))
    chosen = parser.parse_args().sections or sections
    if unknown := set(chosen) - set(sections):
        parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(sections)}")
    compared = {name: COMPARISONS[name] for name in chosen if name in COMPARISONS}
    results: dict[str, dict[int, list[Result]]] = {name: {} for name in compared}
    # The builds for one thread are cold, and are timed. Those for more find them in the cache.
    with tempfile.TemporaryDirectory() as os.environ["TEDSL_CACHE"]:
        for name, (title, work) in compared.items():
            for threads in THREADS:
                with bench(threads) as sides:
                    results[name][threads] = [sides.compare(job) for job in work]
            print_comparison(title, work, results[name])
    os.environ["TEDSL_CACHE"] = "off"
    if all(name in results for name in CHARTED):
        draw_chart(results)
    if "compiling" in chosen:
        print_compilation()
    if "importing" in chosen:
        print_imports()
    for name in MODULES:
        if name in chosen:
            print(f"\n### {name}\n", flush=True)
            importlib.import_module(f"benchmarks.{name}").main()


def draw_chart(results: dict[str, dict[int, list[Result]]]) -> None:
    import tedsl
    from benchmarks.chart import draw

    speedups = {
        threads: {
            COMPARISONS[name][0]: mean_speedup(results[name][threads]) for name in CHARTED[:-1]
        }
        | {
            str(job): each.speedup
            for job, each in zip(NETWORKS, results["networks"][threads], strict=True)
        }
        for threads in THREADS
    }
    draw(speedups, tedsl.Target("llvm").mcpu, Path(__file__).parents[1] / "docs" / "speed.png")


if __name__ == "__main__":
    main()
