"""Makes a case, and checks one: it must lower, verify after each pass, and agree with NumPy."""

import time

import numpy as np

import tedsl
from tedsl import te
from tests.fuzz import intrinsics
from tests.fuzz.programs import SIZES, random_program
from tests.fuzz.reference import Evaluator, table
from tests.fuzz.schedules import Scheduler
from tests.support import fenced
from tests.verifier import lower_verified


def _namespace(language):
    namespace = {"te": language, "table": table, "intrinsics": intrinsics}
    namespace["loops"] = lambda tensor: namespace["s"][tensor].leaf_iter_vars
    namespace["first"] = lambda result: result[0] if isinstance(result, tuple) else result
    return namespace


def random_case(random):
    """The script of a program and a legal schedule. A call that was refused is its last line."""
    program = random_program(random)
    lines, namespace = list(program.lines), _namespace(te)
    try:
        exec("\n".join(lines), namespace)
        Scheduler(random, program, namespace, lines).write()
    except tedsl.TedslError:
        pass
    return "\n".join(lines) + "\n"


def schedule_of(case):
    namespace = _namespace(te)
    exec(case, namespace)
    return namespace["s"], namespace["args"]


def check(case, target="llvm", seconds=None):
    """Raises unless the case is right for every size. `seconds` limits the CPU time of lowering."""
    schedule, args = schedule_of(case)
    started = time.process_time()
    program, verifying = lower_verified(schedule, args, target)
    spent = time.process_time() - started - verifying
    assert seconds is None or spent < seconds, f"lowering is slow: {spent:.1f} s"
    kernel = tedsl.build(program)
    for turn, sizes in enumerate(SIZES if "te.var" in case else SIZES[:2]):
        namespace = _namespace(Evaluator(sizes))
        with np.errstate(all="ignore"):
            exec(case.partition("s = te.create_schedule")[0], namespace)
        tedsl.set_num_threads([3, 1, 2][turn % 3])
        _compare(kernel, args, namespace["args"], at_start=turn % 2 == 1, sizes=sizes)


def _compare(kernel, args, expected, at_start, sizes):
    given, inputs = [], []
    for each in expected:
        if isinstance(each, int):
            given.append(each)
        else:
            start = each.array if each.is_input else np.full_like(each.array, 77, order="C")
            given.append(fenced(start, at_start))
        inputs += given[-1:] if getattr(each, "is_input", True) else []
    # Poisoned, so that reading what was never computed shows.
    size = -(-kernel.workspace_size(*inputs) // 64) * 64
    kernel(*given, workspace=fenced(np.full(size, 0x55, "uint8"), at_start))
    for argument, actual, wanted in zip(args, given, expected, strict=True):
        if not isinstance(wanted, int):
            message = f"wrong values in {argument.name} for {sizes}"
            np.testing.assert_array_equal(actual, wanted.array, message, strict=True)
