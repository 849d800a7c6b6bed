"""No legal schedule is refused, and none changes the answer."""

import platform
import random
from pathlib import Path

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from tedsl.lower.generation import generate
from tests.fuzz.careless import CarelessScheduler
from tests.fuzz.check import check, random_case
from tests.fuzz.schedules import Scheduler
from tests.support import AARCH64, ARMV7, AVX512

FINDINGS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.parent.name == "slow"))
    for path in sorted(Path(__file__).parent.glob("findings/**/*.txt"))
]
PRIMITIVES = """split tile fuse reorder vectorize unroll parallel tensorize compute_at
    compute_inline compute_root prefetch storage_align transform_layout rolling_buffer cache_read
    cache_write rfactor skew specialize reshape reshape_read merge split_phases hoist split_terms"""

ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
pytestmark = pytest.mark.usefixtures("threads")


def check_seed(seed, target="llvm", scheduler=Scheduler):
    case = random_case(random.Random(seed), scheduler)
    try:
        check(case, target)
    except Exception as error:
        error.add_note(case)
        raise


@pytest.mark.slow
@settings(max_examples=120)
@given(st.randoms(use_true_random=False))
def test_a_random_schedule_agrees_with_numpy(choices):
    case = random_case(choices)
    note(case)
    check(case)


@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        ("llvm", range(60)),
        pytest.param("llvm -mtriple=x86_64-linux-gnu", range(60, 70), marks=ON_X86),
        (AVX512, range(90, 100)),
        (ARMV7, range(70, 80)),
        (AARCH64, range(80, 90)),
    ],
    ids=["host", "x86-64", "avx512", "armv7", "aarch64"],
)
def test_seeded_schedules_agree_with_numpy_on_each_target(target, seeds):
    for seed in seeds:
        check_seed(seed, target)


@pytest.mark.parametrize("first", [0, 20])
def test_a_careless_schedule_is_refused_or_agrees_with_numpy(first):
    for seed in range(first, first + 20):
        check_seed(seed, scheduler=CarelessScheduler)


@pytest.mark.parametrize("path", FINDINGS)
def test_finding(path):
    check(path.read_text())


def test_the_generator_uses_every_primitive():
    text = "".join(random_case(random.Random(seed)) for seed in range(250))
    assert [name for name in PRIMITIVES.split() if f".{name}(" not in text] == []


def test_a_compiler_that_skips_initial_values_is_caught(monkeypatch):
    def own(self, depth, scope):
        return self.steps(self.code.main, depth, scope)

    monkeypatch.setattr(generate.Generator, "_own", own)
    with pytest.raises(AssertionError):
        for seed in range(20):
            check(random_case(random.Random(seed)))
