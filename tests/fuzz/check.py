"""Makes a case, and checks one: it must lower, verify after each pass, and agree with NumPy."""

import math
import time

import numpy as np
import pytest

import tedsl
from tedsl import te
from tedsl.profiling.explaining import study_of
from tedsl.profiling.summing import report_of
from tests.fuzz import intrinsics
from tests.fuzz.programs import SIZES, random_program
from tests.fuzz.reference import Evaluator, table
from tests.fuzz.schedules import Scheduler
from tests.support import fenced, runnable
from tests.verifier import lower_verified


def _namespace(language):
    namespace = {"te": language, "table": table, "intrinsics": intrinsics, "math": math}
    namespace |= {"donate": {}, "may_refuse": False}
    namespace["loops"] = lambda tensor: namespace["s"][tensor].leaf_iter_vars
    namespace["first"] = lambda result: result[0] if isinstance(result, tuple) else result
    return namespace


def random_case(random, scheduler=Scheduler):
    """The script of a program and a legal schedule. A call that was refused is its last line."""
    program = random_program(random)
    lines, namespace = list(program.lines), _namespace(te)
    try:
        exec("\n".join(lines), namespace)
        scheduler(random, program, namespace, lines).write()
    except tedsl.TedslError:
        pass
    return "\n".join(lines) + "\n"


def names_after(case):
    namespace = _namespace(te)
    exec(case, namespace)
    return namespace


def schedule_of(case):
    names = names_after(case)
    return names["s"], names["args"]


def check(case, target="llvm", seconds=None):
    """Raises unless the case is right for every size. `seconds` limits the CPU time of lowering."""
    names = names_after(case)
    args, donate = names["args"], names["donate"]
    started = time.process_time()
    try:
        program, verifying = lower_verified(names["s"], args, target, donate=donate)
    except (tedsl.ScheduleError, tedsl.IntrinsicError, tedsl.LimitError):
        if names["may_refuse"]:
            return
        raise
    spent = time.process_time() - started - verifying
    assert seconds is None or spent < seconds, f"lowering is slow: {spent:.1f} s"
    kernel = runnable(program)
    for turn, sizes in enumerate(SIZES if "te.var" in case else SIZES[:2]):
        namespace = _namespace(Evaluator(sizes))
        with np.errstate(all="ignore"):
            exec(case.partition("s = te.create_schedule")[0], namespace)
        tedsl.set_num_threads([3, 1, 2][turn % 3])
        _compare(kernel, args, donate, namespace["args"], at_start=turn % 2 == 1, sizes=sizes)
    _check_model(program)


def _check_model(program):
    study = study_of(program, {})
    report = report_of([study], study.machine)
    assert 0 <= report.limit <= report.seconds < math.inf and str(report)
    assert report.seconds == pytest.approx(study.seconds)
    assert all(0 <= x.live <= x.operations * (1 + 1e-9) for x in study.work.values())


def _compare(kernel, args, donate, expected, at_start, sizes):
    given, inputs = [], []
    for each in expected:
        if isinstance(each, int):
            given.append(each)
        else:
            start = each.array if each.is_input else np.full_like(each.array, 77, order="C")
            given.append(fenced(start, at_start))
        inputs += given[-1:] if getattr(each, "is_input", True) else []
    shared = {args.index(output): args.index(source) for output, source in donate.items()}
    given = [given[shared.get(at, at)] for at in range(len(given))]
    # Poisoned, so that reading what was never computed shows.
    size = -(-kernel.workspace_size(*inputs) // 64) * 64
    kernel(*given, workspace=fenced(np.full(size, 0x55, "uint8"), at_start))
    for argument, actual, wanted in zip(args, given, expected, strict=True):
        if not isinstance(wanted, int) and argument not in set(donate.values()):
            message = f"wrong values in {argument.name} for {sizes}"
            np.testing.assert_array_equal(actual, wanted.array, message, strict=True)
