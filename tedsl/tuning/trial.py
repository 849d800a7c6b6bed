"""Runs one trial in a process of its own, so that a hang or a crash costs only that trial."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tedsl.backend.run.threads import get_num_threads
from tedsl.errors import CallError, TedslError
from tedsl.records.format import TIMED_OUT
from tedsl.support.files import scratch
from tedsl.target.host import host
from tedsl.tuning.answers import Reference
from tedsl.tuning.config import Choices, Knob

# The worker keeps its own time limit. This is for one that cannot, such as while it starts up.
_GRACE_SECONDS = 120
# The reference has no schedule, so it may take this many times a trial's limit.
REFERENCE_PATIENCE = 20
_START = """
import os, sys
os.environ["TEDSL_CACHE"] = "off"
folder, threads, *sys.path[:] = sys.argv[1:]
from tedsl.tuning.worker import main
main(folder, int(threads))
"""


@dataclass(frozen=True)
class Rival:
    """The fastest configuration so far, and its time on one kind of machine."""

    picks: Mapping[Knob, int]
    seconds: float
    machine: tuple[str, int]


@dataclass(frozen=True)
class Job:
    """With no `reference`, the job is to compute one from `inputs`, and not to time anything."""

    template: bytes
    target: str
    timeout: float
    picks: Mapping[Knob, int]
    inputs: Sequence[Any] | None = None
    reference: Reference | None = None
    rival: Rival | None = None


@dataclass
class Outcome:
    """How far a worker got. `fatal` is an error that every other trial would meet too."""

    cpu: str
    threads: int
    started: bool = False
    choices: Choices = ()
    operators: Mapping[str, str] = field(default_factory=dict)
    constant_weights: Mapping[str, bool] = field(default_factory=dict)
    workload: str | None = None
    reference: Reference | None = None
    seconds: float | None = None
    error: str | None = None
    fatal: TedslError | None = None

    def save(self, folder: str | Path) -> None:
        """Replaces the last report in one step, since the worker may die at any moment."""
        draft = Path(folder, "draft")
        draft.write_bytes(pickle.dumps(self))
        draft.replace(Path(folder, "outcome"))


def run_job(job: Job) -> Outcome:
    """What an executor runs. The process is a plain child, since Dask's workers may be daemons."""
    threads = get_num_threads()
    limit = job.timeout * (1 + REFERENCE_PATIENCE * (job.reference is None)) + _GRACE_SECONDS
    with scratch() as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        Outcome(host().model, threads).save(folder)
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        command = [sys.executable, "-c", _START, str(folder), str(threads), *paths]
        with Path(folder, "log").open("wb") as log:
            try:
                status = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=limit
                ).returncode
            except subprocess.TimeoutExpired:
                status = -signal.SIGALRM
        outcome: Outcome = pickle.loads(Path(folder, "outcome").read_bytes())
        printed = Path(folder, "log").read_text(errors="replace").strip().rpartition("\n")[2]
    if status == -signal.SIGINT:
        # The user's interrupt is no fault of this configuration, and must not be recorded as one.
        raise KeyboardInterrupt
    if not any((outcome.seconds, outcome.reference, outcome.error, outcome.fatal)):
        outcome.error = _cause(status, printed[:200])
    if not outcome.started:
        outcome.fatal = CallError(
            "a worker process cannot load the template",
            outcome.error or "",
            "wherever trials run, install tedsl's extra `tune` and whatever the template imports",
        )
    return outcome


def _cause(status: int, printed: str) -> str:
    if status == -signal.SIGALRM:
        return TIMED_OUT
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"crashed ({how}) {printed}".strip()
