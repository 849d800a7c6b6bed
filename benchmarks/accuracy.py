"""How near `explain`'s modelled times are to measured ones, nest by nest, on one thread."""

import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import tedsl
from benchmarks import comparisons, image_kernels, recurrences
from benchmarks.networks import Family, Network
from benchmarks.report import table
from tedsl import ops
from tedsl.frontend.model.explaining import studies_of
from tedsl.profiling.explaining import study_of
from tedsl.profiling.measuring import gigahertz, nest_times

KERNELS = (
    "declarations",
    "others",
    "float32",
    "direct",
    "spatial_pack",
    "products",
    "arguments",
    "int8",
    "bitserial",
)
NETWORKS = Network("resnet18"), Family("MobileNetV2"), Family("DistilBERT")
# A nest counts if it takes this share of its program, and is right if it is this near.
_SHARE, _NEAR = 0.02, 0.3


@dataclass(frozen=True)
class Outcome:
    """The seconds of each of a program's nests, and those that modelling it took."""

    name: str
    nests: list[str]
    modelled: np.ndarray
    measured: np.ndarray
    explaining: float = 0

    @property
    def names_the_slowest(self) -> bool:
        return bool(self.modelled.argmax() == self.measured.argmax())

    @property
    def errors(self) -> np.ndarray:
        counted = self.measured > _SHARE * self.measured.sum()
        return (self.modelled / self.measured)[counted] - 1


def _outcome(name: str, studies: list[Any], kernel: Any, arrays: list[Any]) -> Outcome:
    nests = [nest for study in studies for nest in study.nests]
    measured = np.min([[x.seconds for x in nest_times(kernel, arrays)] for _ in range(3)], axis=0)
    modelled = np.array([each.cycles for each in nests]) / gigahertz() / 1e9
    return Outcome(name, [each.nest.name for each in nests], modelled, measured)


def of_kernel(name: str, schedule: Any, args: list[Any], arrays: list[np.ndarray]) -> Outcome:
    gc.collect()
    start = time.perf_counter()
    tedsl.explain(schedule, args, inputs=arrays, measure=False)
    explaining = time.perf_counter() - start
    program = tedsl.lower(schedule, args)
    kernel = tedsl.build(program)
    found = _outcome(name, [study_of(program, {}, arrays)], kernel, [*arrays, kernel(*arrays)])
    return Outcome(name, found.nests, found.modelled, found.measured, explaining)


def of_network(job: Any) -> Outcome:
    path, feed = job.in_onnx()
    model = tedsl.compile_onnx(path, input_shapes={k: v.shape for k, v in feed.items()})
    studies = studies_of(model._network(model._only), model.target, feed)
    return _outcome(str(job), studies, model.kernel, [feed[x] for x in model.input_shapes])


def programs() -> Iterator[tuple[str, Any, list[Any], list[np.ndarray]]]:
    """Each kernel's name, its schedule, its arguments, and the arrays of its inputs."""
    for section in KERNELS:
        for job in comparisons.COMPARISONS[section]:
            inputs, output = job.declared()
            yield f"{section}: {job}", ops.schedule(output), [*inputs, output], [*inputs.values()]
    for each in image_kernels.KERNELS:
        yield each.name, *each.scheduled(tedsl.Target("llvm").vector_bytes), each.arrays()
    for name in recurrences.INPUTS:
        arrays, args = recurrences.Recurrence(name).declared()
        yield name, ops.schedule(args[-1]), args, arrays[:-1]


def _row(title: str, outcomes: list[Outcome]) -> list[object]:
    errors = np.abs(np.concatenate([each.errors for each in outcomes]))
    named, near = sum(each.names_the_slowest for each in outcomes), int((errors <= _NEAR).sum())
    slowest = max(each.explaining for each in outcomes)
    return [
        title,
        f"{named} of {len(outcomes)} ({named / len(outcomes):.0%})",
        f"{near} of {len(errors)} ({near / len(errors):.0%})",
        f"{np.median(errors):.0%}",
        f"{slowest:.2f}" if slowest else "",
    ]


def measure() -> str:
    tedsl.set_num_threads(1)
    kernels = [of_kernel(*each) for each in programs()]
    networks = [*map(of_network, NETWORKS)]
    rows = [_row("kernels", kernels), *(_row(each.name, [each]) for each in networks)]
    header = "slowest root stage named", "nests within 30%", "median error", "longest to model, s"
    return table(["", *header], [*rows, _row("**all**", kernels + networks)])
