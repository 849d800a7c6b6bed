"""`python -m benchmarks [section ...]` measures, and rewrites the tables of docs/performance.md."""

import argparse
import importlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tedsl
from benchmarks import chart, comparisons
from benchmarks.harness import bench
from benchmarks.report import PAGE, publish, published_means
from tedsl.target.host import usable_cpus

# Sections that are a module, whose `measure` returns their text.
MODULES = (
    "scheduling",
    "spellings",
    "free_sizes",
    "batches",
    "images",
    "recurrences",
    "polybench",
    "precision",
    "generation",
    "training",
    "deploying",
    "arm_cycles",
    "arm_instructions",
    "arm_bitserial",
    "call_overhead",
    "building",
    "scaling",
    "tuning",
    "accuracy",
)
CHARTED = {
    "declarations": "plain declarations",
    "others": "other plain declarations",
    "written": "kernels that people write",
    "float32": "ResNet-18's convolutions, float32",
    "int8": "ResNet-18's convolutions, int8",
    "products": "matrix products",
    "networks": "ResNet-18 and ResNet-50",
    "families": "model families",
    "quantised": "quantised models",
}


@contextmanager
def empty_cache() -> Iterator[None]:
    """So that a section's first build of everything is cold, whichever sections came before."""
    with tempfile.TemporaryDirectory() as os.environ["TEDSL_CACHE"]:
        yield


def run_comparisons(sections: list[str]) -> None:
    for name in sections:
        with empty_cache(), ExitStack() as stack:
            benches = [stack.enter_context(bench(each)) for each in sorted({1, usable_cpus()})]
            publish(name, comparisons.tabulated(name, comparisons.compare(name, benches)))
    if CHARTED.keys() & sections:
        means = {label: published_means(name) for name, label in CHARTED.items()}
        counts = sorted(set.intersection(*map(set, means.values())))
        speedups = {count: {label: x[count] for label, x in means.items()} for count in counts}
        chart.draw(speedups, tedsl.Target("llvm").mcpu, PAGE.with_name("speed.png"))


def main() -> None:
    sections = [*comparisons.COMPARISONS, *MODULES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(sections))
    chosen = parser.parse_args().sections or sections
    if unknown := set(chosen) - set(sections):
        parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(sections)}")
    run_comparisons([each for each in chosen if each in comparisons.COMPARISONS])
    for name in (each for each in chosen if each in MODULES):
        with empty_cache():
            publish(name, importlib.import_module(f"benchmarks.{name}").measure())


if __name__ == "__main__":
    main()
