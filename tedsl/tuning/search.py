"""`autotune`: searches a template's configurations, and builds the fastest that is right."""

import math
import numbers
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from tedsl.driver.units import BuiltKernel, build
from tedsl.errors import CallError
from tedsl.records.format import Record, fastest_first
from tedsl.records.ledger import Ledger
from tedsl.support.files import as_path
from tedsl.target.target import Target, as_target
from tedsl.tuning.config import Config, Template, instantiate
from tedsl.tuning.trial import Job


@dataclass(frozen=True)
class Tuned:
    """The fastest configuration. `trials` are the records of all that it was compared with."""

    config: dict[str, Any]
    seconds: float
    kernel: BuiltKernel
    trials: Sequence[Record] = field(repr=False)


def autotune(
    template: Template,
    target: str | Target | None = None,
    trials: int = 64,
    records: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    *,
    inputs: Sequence[Any] | None = None,
    timeout: float = 20,
    in_flight: int = 8,
    progress: bool = True,
) -> Tuned:
    """Searches the knobs of `template(cfg)`, and of its operators, for the fastest right kernel.

    `trials` counts those already in `records`, a JSON Lines file. Each has `timeout` seconds, and
    up to `in_flight` are with the `executor` at once. `inputs` replace the random ones.
    """
    try:
        from tqdm import tqdm

        from tedsl.tuning.campaign import Campaign, choices_of
        from tedsl.tuning.transport import pickled
    except ImportError as missing:
        raise CallError(
            f"autotune needs the package `{missing.name}`",
            'in a clone of tedsl: pip install ".[tune]"',
        ) from None
    _check_options(template, trials, executor, seed, inputs, timeout, in_flight)
    machine = as_target(target)
    ledger = Ledger(None if records is None else as_path(records))
    job = Job(pickled(template), machine.canonical, float(timeout), {}, inputs)
    search = Campaign(job, executor, int(in_flight) if executor else 1, ledger, int(seed))
    with tqdm(
        total=trials, desc="tuning", unit="trial", leave=False, disable=None if progress else True
    ) as bar:
        search.begin(trials)

        def show() -> None:
            if ranked := fastest_first(search.history):
                bar.set_postfix_str(f"best {(ranked[0].seconds or 0) * 1e3:.4g} ms", refresh=False)
            bar.update(min(search.spent, trials) - bar.n)

        search.explore(trials, show)
        best = search.winner()
    config = Config(dict(choices_of(best)))
    kernel = build(*instantiate(template, config, machine), machine)
    return Tuned(config.values, best.seconds or 0, kernel, tuple(search.history))


def _check_options(
    template: Any, trials: Any, executor: Any, seed: Any, inputs: Any, timeout: Any, in_flight: Any
) -> None:
    def is_count(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and int(value) > 0

    is_time = isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf
    is_executor = executor is None or isinstance(executor, Executor)
    for name, value, is_valid, remedy in [
        ("template", template, callable(template), "a function from cfg to (schedule, args)"),
        ("trials", trials, is_count(trials), "1 or more"),
        ("executor", executor, is_executor, "an Executor, such as client.get_executor()"),
        ("seed", seed, isinstance(seed, numbers.Integral), "an integer"),
        ("inputs", inputs, isinstance(inputs, list | tuple | None), "a list, a value an input"),
        ("timeout", timeout, is_time, "a positive number of seconds"),
        ("in_flight", in_flight, is_count(in_flight), "1 or more"),
    ]:
        if not is_valid:
            raise CallError(f"cannot tune with {name}={value!r:.60}", f"give {remedy}")
