"""What an image costs in a batch of eight, against a batch of one."""

import statistics

from benchmarks.harness import in_turns
from benchmarks.jobs import RESNET18_LAYERS, Convolution
from benchmarks.report import table
from benchmarks.scheduling import prepared
from tedsl import ops, te


def ratio(job: Convolution) -> float:
    weight = te.constant(job.arrays()[1])
    layer = lambda x: ops.conv2d(x, weight, stride=job.stride, padding=job.kernel // 2)
    one, eight = in_turns(*(prepared(layer, [(n, *job.shapes[0][1:])]) for n in (1, 8)))
    return eight / 8 / one


def measure() -> str:
    ratios = {job: ratio(job) for job in (Convolution(*each) for each in RESNET18_LAYERS)}
    rows = [[job, f"{each:.2f}"] for job, each in ratios.items()]
    mean = statistics.geometric_mean(ratios.values())
    return table(["", "time for an image"], [*rows, ["geometric mean", f"**{mean:.2f}**"]])
