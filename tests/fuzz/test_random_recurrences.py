"""A recurrence is right under every call that is accepted, and each refusal has a real witness."""

import collections

import pytest

from tedsl.autoschedule import cells, recurrences
from tedsl.schedule.analysis import dependences
from tests.fuzz.recurrences import check_recurrence
from tests.support import AARCH64

pytestmark = [pytest.mark.usefixtures("threads"), pytest.mark.filterwarnings("ignore")]


def test_random_calls_are_refused_or_agree_with_python():
    tally = collections.Counter()
    for seed in range(30):
        check_recurrence(seed, AARCH64 if seed % 10 == 0 else "llvm", tally)
    assert tally["right"] > 20
    assert all(tally[each] for each in ("witnesses", "skew", "compute_with", "vectorize"))


def test_automatic_schedules_agree_with_python(monkeypatch):
    # So that these small programs get the plans of large ones.
    for name, value in {
        "_THREADING_WORK": 16,
        "_DIAGONAL": 3,
        "_WAVE_TILE": 4,
        "_CHAINS": 2,
    }.items():
        monkeypatch.setattr(recurrences, name, value)
    monkeypatch.setattr(cells, "_STEP_WORK", 16)
    for seed in range(40, 52):
        check_recurrence(seed, automatic=True)


def test_a_compiler_that_checks_no_order_is_caught(monkeypatch):
    monkeypatch.setattr(dependences.Writes, "may_follow", lambda self, site: [])
    with pytest.raises(AssertionError, match="wrong values"):
        for seed in range(40):
            check_recurrence(seed)
