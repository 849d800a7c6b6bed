"""What is known of a template's configurations, and which to try next.

Templates run only in worker processes, so the space is learnt from trials. It is a tree: each node
is the knob that the template asks for after the choices above it. Optuna says where to look, and
the tree moves that to the nearest place not yet tried, so that no trial is a repeat.
"""

import math
import random
from collections.abc import Iterator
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
        self._random = random.Random(seed)
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32))
        with _quietly():
            self._study = optuna.create_study(sampler=sampler)

    def propose(self) -> tuple[Branch, dict[Knob, int]] | None:
        """A branch that is neither tried nor taken, and a pick for each knob that may be met.

        The defaults come first: with no picks, every knob takes its first option.
        """
        if not self._is_open(()):
            return None
        picks = self._sample() if self._tried or self._taken else {}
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
        branch = tuple(position for _, position in choices)
        for depth, (knob, _) in enumerate(choices):
            self._knobs[branch[:depth]] = knob
        self._tried.add(branch)
        trial = optuna.trial.create_trial(
            params={repr(knob): position for knob, position in choices},
            distributions={repr(knob): _distribution(knob) for knob, _ in choices},
            value=math.inf if seconds is None else seconds,
        )
        self._study.add_trial(trial)

    def _sample(self) -> dict[Knob, int]:
        knobs = dict.fromkeys(self._knobs.values())
        trial = self._study.ask({repr(knob): _distribution(knob) for knob in knobs})
        params = trial.params
        # The study hears of results through `learn`, with just the knobs that were really met.
        with _quietly():
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return {knob: params[repr(knob)] for knob in knobs}

    def _is_open(self, branch: Branch) -> bool:
        if branch in self._taken:
            return False
        if (knob := self._knobs.get(branch)) is None:
            return branch not in self._tried
        return any(self._is_open((*branch, at)) for at in range(len(knob.options)))


def _distribution(knob: Knob) -> optuna.distributions.CategoricalDistribution:
    return optuna.distributions.CategoricalDistribution(range(len(knob.options)))
