"""The inside of a trial's process: declare, build, check the answer, and only then time."""

import hashlib
import json
import pickle
import resource
import signal
from pathlib import Path
from typing import Any

from tedsl.backend.run.threads import set_num_threads
from tedsl.driver.kernel import Kernel
from tedsl.driver.units import build
from tedsl.errors import TargetError, TedslError
from tedsl.lower.listing import signature
from tedsl.lower.pipeline import lower
from tedsl.schedule.handles import Schedule, current_state
from tedsl.schedule.printing.sketch import Sketcher
from tedsl.schedule.sets import sessions
from tedsl.target import Target
from tedsl.tuning.answers import mistake, reference
from tedsl.tuning.config import Config, instantiate
from tedsl.tuning.trial import REFERENCE_PATIENCE, Job, Outcome

# A candidate's time is its best repeat. Repeats last this long, and together about that long.
_REPEAT_SECONDS, _TIMING_SECONDS = 0.005, 0.15
# A machine's speed drifts, so a candidate within this factor of the best is timed against it, in
# turns. To take its place it must win all the turns but one, and by this margin.
_CONTENDER, _TURNS, _MARGIN = 1.3, 7, 0.01


def main(folder: str, threads: int) -> None:
    job: Job = pickle.loads(Path(folder, "job").read_bytes())
    outcome: Outcome = pickle.loads(Path(folder, "outcome").read_bytes())
    template, target = pickle.loads(job.template), Target(job.target)
    set_num_threads(threads)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    outcome.started = True
    outcome.save(folder)
    # The signals' own actions end the process even inside machine code, where Python's could not.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, job.timeout)

    def report(config: Config) -> None:
        outcome.choices, outcome.operators = config.choices, config.operators
        outcome.constant_weights = config.constant_weights
        outcome.save(folder)

    try:
        config = Config(job.picks, report)
        schedule, args = instantiate(template, config, target)
        report(config)
        if target.is_foreign:
            outcome.fatal = TargetError(
                f"cannot tune for `{target}` on this CPU, {outcome.cpu}",
                "tune on that machine, or pass an executor whose workers run on it",
            )
        elif job.reference is None:
            outcome.workload = _workload(config, schedule, args, target)
            outcome.save(folder)
            signal.setitimer(signal.ITIMER_REAL, job.timeout * REFERENCE_PATIENCE)
            try:
                outcome.reference = reference(args, job.inputs, target)
            except TedslError as error:
                outcome.fatal = error
        else:
            kernel = build(schedule, args, target)
            outcome.error = mistake(kernel, job.reference)
            if outcome.error is None:
                arguments, rival = list(job.reference.values), job.rival
                seconds = _seconds(kernel, arguments, _TIMING_SECONDS)
                is_here = rival is not None and rival.machine == (outcome.cpu, outcome.threads)
                if rival is not None and is_here and seconds < _CONTENDER * rival.seconds:
                    signal.setitimer(signal.ITIMER_REAL, 2 * job.timeout)
                    other = build(*instantiate(template, Config(rival.picks), target), target)
                    seconds = rival.seconds * _relative_time(kernel, other, arguments)
                outcome.seconds = seconds
    except Exception as error:
        outcome.error = f"{type(error).__name__}: {error}"
    outcome.save(folder)


def _workload(config: Config, schedule: Schedule, args: list[Any], target: Target) -> str:
    """Names a template by what it does in this configuration, not by where it was written.

    Searches resume by this name, so it leaves out the passes, which change between releases.
    """
    program = lower(schedule, args, target=target)
    with sessions.session():
        sketcher = Sketcher()
        sections = [signature("", program.interface, sketcher.names)]
        sections += sketcher.declared(current_state(schedule))
    knobs = [(knob.name, knob.options, position) for knob, position in config.choices]
    text = json.dumps([knobs, [section.lines for section in sections]])
    digest = hashlib.sha256(text.encode()).hexdigest()
    names = config.operators or [each.name for each in program.interface.outputs]
    return f"{'+'.join(names)}-{digest[:16]}"


def _seconds(kernel: Kernel, arguments: list[Any], patience: float) -> float:
    once = max(kernel.time_evaluator(number=1)(*arguments).min, 1e-7)
    number = max(1, round(_REPEAT_SECONDS / once))
    repeat = max(1, round(patience / (once * number)))
    return kernel.time_evaluator(number=number, repeat=repeat)(*arguments).min


def _relative_time(kernel: Kernel, rival: Kernel, arguments: list[Any]) -> float:
    """A kernel's time over its rival's, in turns. It is below 1 only if the kernel clearly wins."""
    turn = lambda each: _seconds(each, arguments, 2 * _REPEAT_SECONDS)
    ratios = sorted(turn(kernel) / turn(rival) for _ in range(_TURNS))
    wins = ratios[-2] < 1 and ratios[_TURNS // 2] < 1 - _MARGIN
    return ratios[_TURNS // 2] if wins else max(ratios[_TURNS // 2], 1 + _MARGIN)
