"""Holds the benchmarks' schedules to their work, lanes and threads, by counts and not by times."""

import pytest

import tedsl
from benchmarks import declarations, jobs
from tedsl import ops
from tedsl.lower.work import StageWork
from tedsl.profiling.explaining import study_of

TARGETS = (
    "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=4",
    "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -num-cores=4",
)
JOBS = [
    *map(declarations.Declaration, declarations.SAMPLE | declarations.OTHERS),
    jobs.Convolution(*jobs.RESNET18_LAYERS[0]),
    jobs.Convolution(*jobs.RESNET18_LAYERS[4]),
    jobs.QuantisedConvolution(*jobs.RESNET18_LAYERS[5]),
    jobs.Product(*jobs.PRODUCTS[0]),
]


@pytest.mark.parametrize("target", TARGETS, ids=["x86", "arm"])
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_benchmark_does_little_extra_work_in_live_lanes_on_threads(job, target):
    with tedsl.Target(target):
        inputs, output = job.declared()
        study = study_of(tedsl.lower(ops.schedule(output), [*inputs, output]), {})
    work = StageWork(*map(sum, zip(StageWork(0, 0, 0), *study.work.values(), strict=True)))
    assert work.operations <= 1.5 * work.needed and work.live >= 0.9 * work.operations

    blocks = [pair for nest in study.nests for part in nest.parts.values() for pair in part.blocks]
    total = sum(cycles for cycles, _ in blocks)
    assert sum(cycles for cycles, each in blocks if each.core.is_scalar) < 0.1 * total
    is_shared = lambda block: any(x.statement.kind == "parallel" for x in block.loops)
    assert sum(cycles for cycles, each in blocks if is_shared(each.block)) > 0.8 * total
