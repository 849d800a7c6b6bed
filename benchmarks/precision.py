"""The model families with `precision="bfloat16"`, beside OpenVINO in bfloat16, on one thread."""

import statistics

import numpy as np

from benchmarks import families
from benchmarks.harness import in_turns
from benchmarks.networks import compiled
from benchmarks.peers import with_onnxruntime, with_openvino
from benchmarks.report import table


def compared(name: str) -> tuple[list[float], list[float]]:
    """Seconds, and the distance from onnxruntime's float32: ours, then OpenVINO's."""
    path, feed = families.FAMILIES[name]()
    exact = with_onnxruntime(1, str(path), feed)()
    runs = compiled(1, str(path), feed, precision="bfloat16"), with_openvino(1, path, feed, "bf16")
    errors = [np.linalg.norm(run() - exact) / np.linalg.norm(exact) for run in runs]
    return in_turns(*runs, rounds=4), errors


def measure() -> str:
    rows, ratios = [], []
    for name in families.FAMILIES:
        (ours, theirs), errors = compared(name)
        ratios.append(theirs / ours)
        rows.append(
            [name, f"{ours * 1e3:.3g}", f"{ratios[-1]:.2f}x", *map("{:.2%}".format, errors)]
        )
    rows.append(["geometric mean", "", f"**{statistics.geometric_mean(ratios):.2f}x**", "", ""])
    return table(["", "ms", "speed-up", "our error", "OpenVINO's error"], rows)
