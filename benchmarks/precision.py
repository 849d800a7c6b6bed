"""The model families with `precision="bfloat16"`, beside OpenVINO in bfloat16."""

import statistics

import numpy as np

from benchmarks import families
from benchmarks.harness import in_turns
from benchmarks.networks import compiled
from benchmarks.peers import with_onnxruntime, with_openvino
from benchmarks.report import table


def compared(name: str) -> tuple[list[list[float]], list[float]]:
    """Seconds on one thread and two, and the distance from float32: ours, then OpenVINO's."""
    path, feed = families.FAMILIES[name]()
    exact, times = with_onnxruntime(1, str(path), feed)(), []
    for threads in (1, 2):
        ours = compiled(threads, str(path), feed, precision="bfloat16")
        runs = ours, with_openvino(threads, path, feed, "bf16")
        errors = [np.linalg.norm(run() - exact) / np.linalg.norm(exact) for run in runs]
        times.append(in_turns(*runs, rounds=4))
    return times, errors


def measure() -> str:
    rows, ratios = [], []
    for name in families.FAMILIES:
        times, errors = compared(name)
        ratios.append([theirs / ours for ours, theirs in times])
        cells = (
            x for ours, theirs in times for x in (f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}x")
        )
        rows.append([name, *cells, *map("{:.2%}".format, errors)])
    means = (f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*ratios, strict=True))
    rows.append(["geometric mean", *(x for mean in means for x in ("", mean)), "", ""])
    timed = [f"{what} ({threads}T)" for threads in (1, 2) for what in ("ms", "speed-up")]
    return table(["", *timed, "our error", "OpenVINO's error"], rows)
