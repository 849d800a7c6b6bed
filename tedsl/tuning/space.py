"""What is known of a template's configurations, and which to try next.

Templates run only in worker processes, so the space is learnt from trials. It is a tree: each node
is the knob that the template asks for after the choices above it. Options come best first, as the
scheduler's model ranks them, so the search first varies one knob at a time from the fastest so far:
each knob's second option, then each one's third. After that Optuna says where to look. The tree
moves a proposal to the nearest place not yet tried, so that no trial is a repeat.
"""

import math
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import optuna

from tedsl.tuning.config import Choices, Knob

# The positions of the options taken from the root.
Branch = tuple[int, ...]


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Space:
    def __init__(self, seed: int) -> None:
        self._knobs: dict[Branch, Knob] = {}
        self._tried: set[Branch] = set()
        # Branches that a trial is now on its way down.
        self._taken: set[Branch] = set()
        self._elsewhere: set[Branch] = set()
        self._again: dict[Branch, dict[Knob, int]] = {}
        self._best: tuple[float, dict[Knob, int]] = math.inf, {}
        self._varied: set[tuple[Knob, int]] = set()
        self._random = random.Random(seed)
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32))
        with _quietly():
            self._study = optuna.create_study(sampler=sampler)

    def propose(self, elsewhere: Collection[Branch] = ()) -> tuple[Branch, dict[Knob, int]] | None:
        """A branch that is neither tried nor taken, and a pick for each knob that may be met.

        `elsewhere` are those that other tuners have taken. The defaults come first: with no picks,
        every knob takes its first option. Then come those to be tried again.
        """
        self._elsewhere = set(elsewhere)
        if not self._is_open(()):
            return None
        if (again := next(filter(self._is_free, self._again), None)) is not None:
            self._taken.add(again)
            return again, self._again[again]
        picks = (
            self._neighbour() or self._sample() if self._tried or self._taken or elsewhere else {}
        )
        branch: Branch = ()
        while (knob := self._knobs.get(branch)) is not None:
            free = [at for at in range(len(knob.options)) if self._is_open((*branch, at))]
            if picks.setdefault(knob, 0) not in free:
                picks[knob] = self._random.choice(free)
            branch = (*branch, picks[knob])
        self._taken.add(branch)
        return branch, picks

    def release(self, branch: Branch) -> None:
        self._taken.discard(branch)

    def learn(self, choices: Choices, seconds: float | None) -> None:
        """Notes a trial's time, or None if it failed."""
        branch = self._chart(choices)
        self._tried.add(branch)
        self._again.pop(branch, None)
        self._varied.update(choices)
        if seconds is not None and seconds < self._best[0]:
            self._best = seconds, dict(choices)
        trial = optuna.trial.create_trial(
            params={repr(knob): position for knob, position in choices},
            distributions={repr(knob): _distribution(knob) for knob, _ in choices},
            value=math.inf if seconds is None else seconds,
        )
        self._study.add_trial(trial)

    def retry(self, choices: Choices) -> None:
        """Notes a trial that deserves another attempt, unless it has had one."""
        if (branch := self._chart(choices)) not in self._tried:
            self._again[branch] = dict(choices)

    def _chart(self, choices: Choices) -> Branch:
        branch = tuple(position for _, position in choices)
        for depth, (knob, _) in enumerate(choices):
            self._knobs[branch[:depth]] = knob
        return branch

    def _is_free(self, branch: Branch) -> bool:
        return all(self._is_open(branch[:depth]) for depth in range(len(branch) + 1))

    def _neighbour(self) -> dict[Knob, int]:
        """The fastest picks with one option that no trial has had, if there is such an option."""
        best = self._best[1]
        options = ((knob, at) for knob in best for at in range(len(knob.options)))
        untried = [each for each in options if each not in self._varied]
        if not untried:
            return {}
        self._varied.add(change := min(untried, key=lambda each: each[1]))
        return best | dict([change])

    def _sample(self) -> dict[Knob, int]:
        knobs = dict.fromkeys(self._knobs.values())
        trial = self._study.ask({repr(knob): _distribution(knob) for knob in knobs})
        params = trial.params
        # The study hears of results through `learn`, with just the knobs that were really met.
        with _quietly():
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return {knob: params[repr(knob)] for knob in knobs}

    def _is_open(self, branch: Branch) -> bool:
        if branch in self._taken or branch in self._elsewhere:
            return False
        if (knob := self._knobs.get(branch)) is None:
            return branch not in self._tried
        return any(self._is_open((*branch, at)) for at in range(len(knob.options)))


def _distribution(knob: Knob) -> optuna.distributions.CategoricalDistribution:
    return optuna.distributions.CategoricalDistribution(range(len(knob.options)))
