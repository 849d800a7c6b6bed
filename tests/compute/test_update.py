"""`te.update`, and the same thing spelt with a condition."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import ops, te

SCHEDULERS = [te.create_schedule, ops.schedule]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("is_donated", [False, True])
def test_a_box_of_any_size_is_replaced_and_can_be_read(rng, scheduler, is_donated):
    rows, row = te.var("rows"), te.var("row")
    base, new = te.placeholder((3, 40, 20), name="base"), te.placeholder((3, rows, 5), name="new")
    column = te.placeholder((), "int64", name="column")
    updated = te.update(base, new * 2, (0, row, column))
    total = updated[:, :30].sum(1)
    args = [base, new, row, column, updated, total]
    kernel = tedsl.build(
        scheduler([updated, total]), args, donate={updated: base} if is_donated else None
    )
    for count, first, start in [(1, 0, 0), (7, 33, 15), (0, 40, 3), (40, 0, 9)]:
        old, box = (rng.integers(0, 9, x).astype("float32") for x in ((3, 40, 20), (3, count, 5)))
        expected = old.copy()
        expected[:, first : first + count, start : start + 5] = box * 2
        results = kernel(old, box, first, np.array(start))
        assert_array_equal(results[0], expected)
        assert_array_equal(results[1], expected[:, :30].sum(1))
    for first, start in [(-1, 0), (39, 0), (0, 16), (0, -1), (0, 2**63 - 1)]:
        old = np.zeros((3, 40, 20), "float32")
        with pytest.raises(tedsl.BoundsError, match="outside the shape"):
            kernel(old, np.ones((3, 2, 5), "float32"), first, np.array(start))
        assert not old.any()


def by_update(cache, new, at):
    return te.update(cache, new[None], (at[0], 0))


def by_condition(cache, new, at):
    return te.compute(cache.shape, lambda t, d: te.if_then_else(t == at[0], new[d], cache[t, d]))


@pytest.mark.linux
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("declare", [by_update, by_condition])
def test_only_the_box_of_a_donated_tensor_is_touched(scheduler, declare):
    """Pages of a fresh mapping become resident only when they are used."""
    shape = 512, mmap.PAGESIZE // 4
    inputs = te.placeholder(shape), te.placeholder(shape[1:]), te.placeholder((1,), "int32")
    updated = declare(*inputs)
    kernel = tedsl.build(scheduler(updated), [*inputs, updated], donate={updated: inputs[0]})
    cache = np.frombuffer(mmap.mmap(-1, 512 * mmap.PAGESIZE), "float32").reshape(shape)
    kernel(cache, np.ones(shape[1], "float32"), np.array([300], "int32"))
    resident = np.zeros(512, "uint8")
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (cache, resident))
    ctypes.CDLL(None).mincore(next(pointers), ctypes.c_size_t(cache.nbytes), next(pointers))
    assert np.flatnonzero(resident & 1).tolist() == [300]
    assert cache.sum(1).nonzero()[0].tolist() == [300]


def test_a_box_that_can_never_fit_is_refused():
    base = te.placeholder((4, 4))
    with pytest.raises(tedsl.BoundsError, match="may start from 0 to 2"):
        te.update(base, base[:2], (3, 0))
    for value, at in [(base[0], (0, 0)), (base, (0,)), (base.astype("int32"), (0, 0))]:
        with pytest.raises(tedsl.DeclarationError):
            te.update(base, value, at)


def test_no_temporary_is_placed_in_a_cache_that_waits_for_its_update(rng):
    x, at = te.placeholder((1, 64), name="x"), te.size_var("at")
    cache = te.placeholder((8, 64), name="cache")
    row = te.exp(x)[:, ::-1] + te.exp(x)
    new = te.update(cache, row, (at, 0))
    kernel = tedsl.build(te.create_schedule(new.op), [x, cache, at, new], donate={new: cache})
    given, store = rng.random((1, 64), "float32"), rng.random((8, 64), "float32")
    expected = store.copy()
    expected[5] = np.exp(given)[0, ::-1] + np.exp(given)[0]
    np.testing.assert_allclose(kernel(given, store, 5), expected, rtol=1e-6)
