"""Ctrl-C stops whatever tedsl is doing."""

import os
import signal
import threading
import time

import numpy as np
import pytest

from tedsl import te
from tedsl.backend.compile import compiler
from tedsl.support.interrupts import interruptible
from tests.driver.test_calls import declare_stencil
from tests.driver.test_emulation import with_function
from tests.support import ARMV7, build_default


@pytest.fixture(autouse=True)
def usual_handler():
    """A job in the background of a shell starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_soon():
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()


def test_one_that_strikes_in_a_finaliser_is_raised_again():
    class Slow:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    finished = False
    with pytest.raises(KeyboardInterrupt), interruptible():
        Slow()
        for _ in range(2000):
            time.sleep(0.01)
        finished = True
    assert not finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_one_that_a_library_turns_into_another_error_is_still_an_interrupt():
    with pytest.raises(KeyboardInterrupt), interruptible():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError from None


@pytest.mark.parametrize("step", ["optimise", "emit"])
def test_one_is_heard_while_llvm_works_on_a_single_kernel(step, monkeypatch, tmp_path):
    monkeypatch.setenv("TEDSL_CACHE", str(tmp_path))
    real, heard = getattr(compiler, step), threading.Event()

    def deaf(*arguments, **named):
        """Like native code, it runs no handler on its own thread."""
        assert threading.current_thread() is not threading.main_thread()
        press_soon()
        heard.wait()
        return real(*arguments, **named)

    monkeypatch.setattr(compiler, step, deaf)
    A = te.placeholder((len(step), 7919))
    try:
        with pytest.raises(KeyboardInterrupt):
            build_default(A, te.compute(A.shape, lambda i, j: A[i, j] + 1))
    finally:
        monkeypatch.undo()
        heard.set()
        for each in threading.enumerate():
            if each.name == "tedsl":
                each.join()


def test_a_build_does_without_threads_where_none_can_start(monkeypatch, tmp_path):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setenv("TEDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    A = te.placeholder((7907,))
    f = build_default(A, te.compute(A.shape, lambda i: A[i] + 1))
    assert (f(np.ones(7907, "float32")) == 2).all()


@pytest.mark.slow
def test_a_profile_stops():
    f, a = build_default(*declare_stencil()), np.ones((300, 300), "float32")
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            press_soon()
            f.profile(a, repeat=10**6)


def test_an_endless_loop_in_the_emulator_stops():
    body = "br label %loop\nloop:\n%x = load volatile i32, ptr %a\n%go = icmp ne i32 %x, 0\n"
    f = with_function(ARMV7, body + "br i1 %go, label %loop, label %done\ndone:")
    f(np.zeros(4, "int32"))
    with pytest.raises(KeyboardInterrupt):
        press_soon()
        f(np.ones(4, "int32"))
