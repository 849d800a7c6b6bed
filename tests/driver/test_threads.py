import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tedsl
from tedsl import te


def build_parallel(offset=1.0, columns=3000):
    """It has an arena, and scratch for each worker in a parallel producer of a parallel loop."""
    x = te.placeholder((te.var("n"), columns), name="x")
    n = x.shape[0]
    whole = te.compute(x.shape, lambda i, j: x[i, j] + offset, name="whole")
    row = te.compute(x.shape, lambda i, j: whole[n - 1 - i, j] * 2.0, name="row")
    out = te.compute(x.shape, lambda i, j: row[i, j] - row[i, columns - 1 - j] * 2.0, name="out")
    s = te.create_schedule(out.op)
    s[row].compute_at(s[out], out.op.axis[0])
    for stage, axis in ((whole, 0), (row, 1), (out, 0)):
        s[stage].parallel(stage.op.axis[axis])
    return tedsl.build(s, [x, out])


def check(f, seed=0, rows=37, offset=1.0, columns=3000):
    x = np.random.default_rng(seed).integers(0, 999, (rows, columns)).astype("float32")
    row = (x[::-1] + offset) * 2
    np.testing.assert_array_equal(f(x), row - row[:, ::-1] * 2)


def run_alone(script, timeout=60, **environment):
    """Runs a script in a process of its own, and returns what it printed."""
    prelude = "import time\nfrom tests.driver.test_threads import *\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def together(count, work):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda at: (barrier.wait(), work(at)), range(count)))


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_any_number_of_threads_covers_any_number_of_iterations(threads):
    f = build_parallel()
    for count in (1, 2, 3, 8, 2):
        threads(count)
        for rows in (0, 1, 2, 7, 100):
            check(f, rows=rows)


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_concurrent_callers_never_share_scratch_from_the_first_call_on(threads):
    threads(3)
    f = build_parallel()
    together(8, lambda at: [check(f, seed=at) for _ in range(20)])


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_threads_build_at_once():
    together(8, lambda at: check(build_parallel(offset=float(at)), offset=float(at)))


def test_a_failed_check_on_any_worker_reaches_the_caller_and_the_pool_goes_on(threads):
    threads(4)
    table, at = te.placeholder((5,), name="table"), te.placeholder((50_000,), "int32", name="at")
    out = te.compute(at.shape, lambda i: table[at[i]])
    s = te.create_schedule(out.op)
    s[out].parallel(out.op.axis[0])
    f, values = tedsl.build(s, [table, at, out]), np.arange(5, dtype="float32")
    for position in (0, 25_000, 49_999):
        indices = np.arange(50_000, dtype="int32") % 5
        np.testing.assert_array_equal(f(values, indices), indices)
        indices[position] = -7
        with pytest.raises(tedsl.BoundsError, match="the index was -7"):
            f(values, indices)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None])
def test_a_meaningless_thread_count_is_refused(count):
    with pytest.raises(tedsl.CallError, match="1 or more"):
        tedsl.set_num_threads(count)


@pytest.mark.linux
def test_the_environment_sets_the_size_of_a_pool_that_sleeps_when_idle():
    script = """
        tasks = lambda: set(Path("/proc/self/task").iterdir())
        state = lambda task: (task / "stat").read_text().rpartition(")")[2].split()[0]
        f, before = build_parallel(), tasks()
        check(f)
        workers = tasks() - before
        while not all(state(each) == "S" for each in workers):
            time.sleep(0.01)
        statistics = [(each / "stat").read_text() for each in workers]
        time.sleep(0.2)
        print(len(workers), statistics == [(each / "stat").read_text() for each in workers])
        check(f)
    """
    assert run_alone(script, TEDSL_NUM_THREADS="5") == "4 True"


@pytest.mark.linux
def test_a_child_forked_in_the_middle_of_a_call_has_a_pool_and_the_process_exits_cleanly():
    script = """
        f = build_parallel()
        def call_for_ever(x=np.ones((200, 3000), "float32")):
            while True:
                f(x)
        threading.Thread(target=call_for_ever, daemon=True).start()
        for seed in range(10):
            if (child := os.fork()) == 0:
                check(f, seed)
                os._exit(len(os.listdir("/proc/self/task")))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="")
        check(f)
    """
    assert run_alone(script, TEDSL_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1") == "3" * 10


def test_a_child_forked_while_another_thread_builds_can_build():
    script = """
        import signal
        def build_for_ever():
            for offset in range(10**6):
                build_parallel(float(offset))
        threading.Thread(target=build_for_ever, daemon=True).start()
        for turn in range(8):
            time.sleep(0.013 * turn)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                check(build_parallel())
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="", flush=True)
        os._exit(0)
    """
    assert run_alone(script, timeout=300) == "0" * 8


def test_scratch_in_a_long_loop_and_a_large_intermediate_leave_a_small_stack_alone():
    script = """
        x = te.placeholder((1_000_000, 16), name="x")
        large = te.compute(x.shape, lambda i, j: x[i, j] + 1.0)
        row = te.compute(x.shape, lambda i, j: large[999_999 - i, j] * 2.0)
        out = te.compute((1_000_000,), lambda i: row[i, 0] + row[i, 15])
        s = te.create_schedule(out.op)
        s[row].compute_at(s[out], out.op.axis[0])
        f, wide = tedsl.build(s, [x, out]), build_parallel(columns=200_000)
        def work():
            check(wide, rows=3, columns=200_000)
            print(f.memory.workspace_bytes, set(f(np.ones(x.shape, "float32")).tolist()))
        threading.stack_size(256 * 1024)
        threading.Thread(target=work).start()
    """
    assert run_alone(script) == "64000000 {8.0}"


@pytest.mark.slow
@pytest.mark.linux
def test_two_thousand_dropped_kernels_leave_little_behind():
    script = """
        import gc
        def resident(kernels):
            for at in kernels:
                x = te.placeholder((4,))
                y = te.compute((4,), lambda i: x[i] + float(at))
                f = tedsl.build(te.create_schedule(y.op), [x, y])
                assert f(np.zeros(4, "float32"))[3] == at
            gc.collect()
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        before = resident(range(200))
        print((resident(range(200, 2000)) - before) // 1800)
    """
    assert int(run_alone(script, timeout=600)) < 6 * 1024
