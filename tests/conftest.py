import gc
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tedsl
from tedsl.driver.cache import memo
from tedsl.lower import pipeline
from tedsl.lower.pipeline import lower_nests
from tedsl.target.host import host
from tedsl.target.systems import LINUX
from tests.verifier import verifying

# Child processes inherit it. The tests of the cache turn it on for themselves.
os.environ["TEDSL_CACHE"] = "off"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite the expected listings")


def pytest_collection_finish():
    """The tests and their modules last to the end, so no search for garbage need visit them."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and host().system is not LINUX:
        pytest.skip("needs Linux's /proc or its C library")
    for marker in item.iter_markers("needs"):
        missing = [name for name in marker.args if shutil.which(name) is None]
        if missing:
            report = pytest.fail if os.environ.get("TEDSL_NO_SKIPS") else pytest.skip
            report(f"needs {', '.join(missing)} on PATH")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Nothing emulates x86, so on ARM a test goes only as far as its first x86 call."""
    try:
        return (yield)
    except tedsl.TargetError as error:
        if "cannot run" in str(error) and "it is for x86_64, and this CPU is" in str(error):
            pytest.skip("calls an x86 kernel")
        raise


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    """Whatever a test lowers is verified after each pass."""

    def lower_verifying(program, *observe, **options):
        return lower_nests(program, verifying(*observe), **options)

    monkeypatch.setattr(pipeline, "lower_nests", lower_verifying)
    # A test may change a limit or a pass, which no key would show.
    memo.REMEMBERED.clear()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """`threads(n)` sets the thread count for the rest of the test."""
    before = tedsl.get_num_threads()
    yield tedsl.set_num_threads
    tedsl.set_num_threads(before)
