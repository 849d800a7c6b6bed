"""Says where a network's time goes, layer by layer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tedsl.driver.kernel import Kernel
from tedsl.errors import BoundsError
from tedsl.frontend.onnx.network import Network
from tedsl.ir.printer import printable
from tedsl.lower.interface import make_interface
from tedsl.lower.work import Owner
from tedsl.profiling.explaining import lower_to_study
from tedsl.profiling.measuring import nest_times
from tedsl.profiling.modelling import Machine
from tedsl.profiling.report import Report
from tedsl.profiling.sizes import completed, sample_array
from tedsl.profiling.summing import Study, report_of
from tedsl.schedule.handles import current_state
from tedsl.support.garbage import fewer_collections
from tedsl.target import Target

_LENGTH = 128


def _layer(owner: Owner) -> str:
    return printable(owner if isinstance(owner, str) else owner.origin or owner.name)


def studies_of(network: Network, target: Target, inputs: Mapping[str, Any]) -> list[Study]:
    """One for each unit, at the sizes of these inputs."""
    named = {
        size: length
        for name, shape in network.shapes.items()
        for size, length in zip(shape, np.shape(inputs[name]), strict=True)
    }
    machine, studies = Machine.of(target), []
    for unit in network.graph.units:
        state = current_state(network.schedule()[unit])
        # The kernel leaves out a branch that no call could get through.
        with suppress(BoundsError):
            interface = make_interface(state, unit.arguments, None)
            program = lower_to_study(state, interface, target, is_run=False)
            given = {x: named[x.name] for x in interface.sizes if x.name in named}
            studies.append(Study(program, completed(program, given), machine, _layer))
    return studies


def explain_network(
    network: Network, target: Target, inputs: Mapping[str, Any], kernel: Kernel | None
) -> Report:
    """Measured, if there is a `kernel` and this machine can run it."""
    with fewer_collections():
        studies, notes, times = studies_of(network, target, inputs), [], None
        if kernel is not None and not target.is_foreign:
            times = nest_times(kernel, [inputs[name] for name in network.shapes])
        elif any(each not in network.graph.steps for each in network.graph.units):
            notes.append("Each branch, and the body of each loop, is counted once.")
        given = {size for shape in network.shapes.values() for size in shape}
        if any(each.name not in given for study in studies for each in study.sizes):
            notes.append("Some sizes come from data, and are assumed in the counts.")
        return report_of(studies, Machine.of(target), times, notes)


def sample_inputs(network: Network) -> dict[str, np.ndarray]:
    """A free first dimension is taken for a batch of one, and any other for a length."""
    lengths = {size: 1 for shape in network.shapes.values() for size in shape[:1] if shape[1:]}
    random = np.random.default_rng(0)
    return {
        tensor.name: sample_array(
            [lengths.get(x, _LENGTH) if isinstance(x, str) else x for x in shape],
            str(tensor.dtype),
            random,
        )
        for tensor, shape in zip(network.inputs, network.shapes.values(), strict=True)
    }
