"""A few graphs of the differential fuzzer, and that it can tell a wrong answer."""

import numpy as np
import pytest

from tests.frontend.fuzz.compare import check, mismatches


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(x, marks=pytest.mark.slow) for x in range(20, 40))]
)
def test_a_random_graph_matches_the_reference(seed):
    assert check(seed)["results"] > 0


def test_only_rounding_errors_are_allowed():
    exact = np.float32([1, 1, 1, np.inf, np.nan, 1])
    noisy = [exact + np.float32([1e-6, 1e-6, 1e-6, 0, 0, np.nan])]
    actual = np.float32([1 + 2e-6, 1.0001, np.nan, np.nan, 0, 5])
    assert mismatches(actual, exact, noisy).tolist() == [False, True, True, True, True, False]
