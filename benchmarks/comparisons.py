"""The sections that time tedsl against its peers, on one thread and on all the cores."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import declarations, families, jobs, ordering, sequences, speech, written
from benchmarks.harness import Bench, Result
from benchmarks.networks import Family, Network
from benchmarks.report import table

_LAYERS = jobs.RESNET18_LAYERS
COMPARISONS: dict[str, Sequence[Any]] = {
    "declarations": [*map(declarations.Declaration, declarations.SAMPLE)],
    "others": [*map(declarations.Declaration, declarations.OTHERS)],
    "written": written.KERNELS,
    "narrow": written.NARROW,
    "float32": [jobs.Convolution(*each) for each in _LAYERS],
    "direct": [jobs.Convolution(*each, "direct") for each in _LAYERS[1:8:3]],
    "spatial_pack": [jobs.Convolution(*_LAYERS[0], "spatial_pack")],
    "products": [jobs.Product(*each) for each in jobs.PRODUCTS],
    "arguments": [jobs.Product(*each, False) for each in jobs.PRODUCTS],
    "int8": [jobs.QuantisedConvolution(*each) for each in _LAYERS],
    "bitserial": [jobs.BitSerialConvolution(*_LAYERS[1])],
    "networks": [Network("resnet18"), Network("resnet50")],
    "families": [*map(Family, families.FAMILIES)],
    "quantised": [Family(each, quantised=True) for each in families.INT8],
    "sequences": [*map(sequences.Sequence, sequences.SOURCES)],
    "speech": [*map(speech.Speech, speech.VOICES)],
    "ordering": [*map(ordering.SmallModel, ordering.MODELS)],
}

# A section's results, by the number of threads.
Results = Mapping[int, Sequence[Result]]


def compare(section: str, benches: Sequence[Bench]) -> Results:
    """The first bench builds each job cold. The others find it in the cache."""
    by_job = [[each.compare(job) for each in benches] for job in COMPARISONS[section]]
    return {each.threads: [row[at] for row in by_job] for at, each in enumerate(benches)}


def _mean_speedup(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(each.speedup for each in results)


def _cells(result: Result) -> dict[str, str]:
    own = result.seconds["tedsl"]
    cells = {"ms": f"{own * 1e3:.0f}" if own >= 1 else f"{own * 1e3:.3g}"}
    cells |= {"fastest peer": result.fastest_peer()[0], "speed-up": f"{result.speedup:.2f}x"}
    if "limit" in result.seconds:
        cells["of limit"] = f"{result.seconds['limit'] / own:.0%}"
    if "tedsl_float32" in result.seconds:
        cells["over our float32"] = f"{result.seconds['tedsl_float32'] / own:.2f}x"
    return cells


def tabulated(section: str, results: Results) -> str:
    work, columns = COMPARISONS[section], list(_cells(results[1][0]))
    rows = [
        [
            job,
            *(cell for each in results.values() for cell in _cells(each[at]).values()),
            f"{results[1][at].preparation['tedsl']:.1f}",
        ]
        for at, job in enumerate(work)
    ]
    if len(work) > 1:
        means = (
            f"**{_mean_speedup(each):.2f}x**" if column == "speed-up" else ""
            for each in results.values()
            for column in columns
        )
        rows.append(["geometric mean", *means, ""])
    names = (f"{column} ({threads}T)" for threads in results for column in columns)
    return table(["", *names, "build, s"], rows)
