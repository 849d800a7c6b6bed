import ctypes
import json
import os
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.records.format import read_records
from tedsl.tuning.config import Knob
from tedsl.tuning.space import Space
from tests.support import AARCH64, ARMV7


def doubling(factors=(4, 8), fault=lambda cfg: 0.0):
    def template(cfg):
        x, offset = te.placeholder((100,), name="x"), fault(cfg) or 0.0
        y = te.compute((100,), lambda i: x[i] * 2.0 + offset, name="y")
        s = te.create_schedule(y.op)
        s[y].vectorize(s[y].split(y.op.axis[0], cfg.choice("factor", factors))[1])
        return s, [x, y]

    return template


def tune(template, **options):
    return tedsl.autotune(template, progress=False, **options)


@pytest.mark.slow
def test_a_run_begins_with_the_default_and_resumes_past_a_torn_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    path, template = tmp_path / "records.jsonl", doubling((4, 8, 16))
    tedsl.autotune(template, trials=2, records=path)
    assert "/2 [" in capsys.readouterr().err
    first, second = path.read_text().splitlines()
    assert json.loads(first)["config"] == {"factor": 4}
    path.write_text(f"{first}\n{second[:50]}")
    with pytest.warns(UserWarning, match="line 2 of"):
        best, kept = tune(template, trials=64, records=path), read_records(path)
    assert path.read_text().startswith(f"{first}\n{second[:50]}\n")
    assert sorted(each.config["factor"] for each in kept) == [4, 8, 16]
    fastest = min(kept, key=lambda each: each.seconds)
    assert (best.config, best.seconds) == (fastest.config, fastest.seconds)
    np.testing.assert_array_equal(best.kernel(np.arange(100, dtype="float32")), range(0, 200, 2))


def test_a_templates_name_stays_the_same_from_release_to_release():
    (trial,) = tune(doubling(), trials=1).trials
    assert trial.workload == "y-3aba559f3d545a10"


@pytest.mark.slow
def test_a_refused_wrong_or_crashing_candidate_costs_one_trial():
    def fault(cfg):
        kind = cfg.choice("fault", ["refused", "none", "wrong", "crash"])
        if kind == "refused":
            te.create_schedule([te.compute((1,), lambda i: 0.0).op])[te.placeholder((1,))]
        if kind == "crash":
            ctypes.string_at(0)
        return 0.01 * (kind == "wrong" and cfg.choice("only when wrong", [True]))

    best = tune(doubling([8], fault), seed=1)
    errors = {each.config["fault"]: each.error for each in best.trials}
    assert best.config == {"fault": "none", "factor": 8}
    assert len(best.trials) == 4
    assert errors["refused"].startswith("ScheduleError")
    assert errors["wrong"].startswith("wrong answer: argument 1 has")
    assert errors["crash"].startswith("crashed (Segmentation fault")


@pytest.mark.slow
def test_a_hanging_candidate_costs_one_trial():
    best = tune(doubling([8], lambda cfg: time.sleep(cfg.choice("sleep", [0, 1000]))), timeout=5)
    assert [each.error for each in best.trials] == [None, "timed out"]


@pytest.mark.slow
def test_a_trial_that_timed_out_is_retried_with_more_time_and_only_then(tmp_path):
    path = tmp_path / "records.jsonl"
    tune(doubling(), trials=1, records=path)
    first = json.loads(path.read_text())
    late = first | {"config": {"factor": 8}, "seconds": None, "error": "timed out"}
    path.write_text(f"{json.dumps(first)}\n{json.dumps(late)}\n")
    assert [each.error for each in tune(doubling(), records=path).trials] == [None, "timed out"]
    best = tune(doubling(), trials=2, records=path, timeout=60)
    assert [(each.config["factor"], each.error) for each in best.trials] == [(4, None), (8, None)]
    assert len(read_records(path)) == 3


@pytest.mark.slow
def test_two_tuners_on_one_file_share_the_trials_out(tmp_path):
    path = tmp_path / "records.jsonl"
    (tmp_path / ".records.jsonl.of_a_run.claim").write_text("left by a tuner that was killed")
    with ThreadPoolExecutor(2) as pool:
        template = doubling((2, 4, 8, 16))
        results = list(pool.map(lambda _: tune(template, trials=3, records=path), range(2)))
    factors = [each.config["factor"] for each in read_records(path)]
    assert len(factors) == len(set(factors)) == 3
    assert results[0].config == results[1].config
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_an_operator_finds_the_knobs_that_were_tuned_for_it(tmp_path, rng):
    weights, path = rng.normal(size=(16, 12)).astype("float32"), tmp_path / "records.jsonl"
    x = te.placeholder((24, 16), name="x")
    shifted = te.compute(x.shape, lambda i, j: x[i, j] + 1.0, name="shifted")

    def template(cfg):
        y = ops.matmul(shifted, te.constant(weights, "w"))
        return ops.schedule(y), [x, y]

    listing = lambda: str(tedsl.lower(*template(None)))
    best, default = tune(template, trials=2, records=path), listing()
    array = rng.random((24, 16), "float32")
    np.testing.assert_allclose(best.kernel(array), (array + 1) @ weights, atol=1e-4)
    lines = [json.loads(each) for each in path.read_text().splitlines()]
    assert "matmul.tile" in best.config
    assert lines[0]["config"] == {name: options[0] for name, options in lines[0]["knobs"]}
    for winner in (0, 1):
        timed = (line | {"seconds": 1 + (at != winner)} for at, line in enumerate(lines))
        path.write_text("\n".join(map(json.dumps, timed)))
        with tedsl.use_records(path):
            assert (listing() == default) == (winner == 0)
        assert listing() == default


@pytest.mark.slow
def test_a_plain_declaration_has_knobs_of_its_own(tmp_path, rng):
    def template(cfg):
        a, b, k = te.placeholder((48, 40)), te.placeholder((56, 40)), te.reduce_axis((0, 40))
        c = te.compute((48, 56), lambda i, j: te.max(a[i, k] + b[j, k], axis=k))
        return ops.schedule(c), [a, b, c]

    best = tune(template, trials=3, records=tmp_path / "records.jsonl")
    default, *others = (each.config for each in best.trials)
    assert "sum.tile" in default
    assert len(others) == 2
    assert default not in others
    a, b = rng.random((48, 40), "float32"), rng.random((56, 40), "float32")
    np.testing.assert_array_equal(best.kernel(a, b), (a[:, None] + b).max(-1))


class Misreporting(Executor):
    """Runs jobs here, and passes the outcome of the one with this number through `change`."""

    def __init__(self, number, change):
        self.count, self.number, self.change = 0, number, change

    def submit(self, function, *args):
        future, outcome = Future(), function(*args)
        self.count += 1
        future.set_result(self.change(outcome) if self.count == self.number else outcome)
        return future


def hiccup():
    """Reports the first timing as ten times too long, as a busy machine might."""
    return Misreporting(2, lambda outcome: replace(outcome, seconds=10 * outcome.seconds))


@pytest.mark.slow
def test_a_slower_candidate_does_not_win_because_the_default_was_timed_badly():
    def template(cfg):
        x = te.placeholder((4096,), name="x")
        y = te.compute(x.shape, lambda i: x[i] * 2.0, name="y")
        s = te.create_schedule(y.op)
        s[y].vectorize(s[y].split(y.op.axis[0], cfg.choice("lanes", [16, 2]))[1])
        return s, [x, y]

    assert tune(template, executor=hiccup()).config == {"lanes": 16}


def rack():
    """Reports the second trial as from another, much faster, CPU."""
    return Misreporting(3, lambda outcome: replace(outcome, cpu="Z80", seconds=1e-12))


@pytest.mark.slow
def test_timings_from_another_cpu_are_kept_but_never_compared_or_resumed_from(tmp_path):
    path = tmp_path / "records.jsonl"
    best = tune(doubling(), trials=2, records=path, executor=rack())
    assert best.config == {"factor": 4}
    assert [each.cpu == "Z80" for each in read_records(path)] == [False, True]
    best = tune(doubling(), trials=2, records=path)
    assert [each.config["factor"] for each in best.trials] == [4, 8]
    assert best.seconds > 1e-12
    assert len(read_records(path)) == 3


@pytest.mark.slow
def test_a_recorded_winner_that_has_become_wrong_is_passed_over(tmp_path):
    path = tmp_path / "records.jsonl"
    template = lambda error: doubling([8], lambda cfg: error * cfg.choice("variant", [0, 1]))
    tune(template(0.0), records=path)
    lines = [json.loads(each) for each in path.read_text().splitlines()]
    path.write_text(
        "\n".join(json.dumps(each | {"seconds": 2 - at}) for at, each in enumerate(lines))
    )
    assert tune(template(0.0), records=path).config["variant"] == 1
    assert tune(template(1.0), records=path).config["variant"] == 0
    assert len(read_records(path)) == 2


@pytest.mark.slow
def test_trials_run_on_the_workers_of_a_dask_cluster(tmp_path):
    from distributed import Client, LocalCluster

    def note_parent(cfg):
        (tmp_path / f"{os.getppid()}.parent").touch()

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.run(os.getpid).values())
        best = tune(doubling((2, 4, 8, 16), note_parent), executor=client.get_executor())
    assert sorted(each.config["factor"] for each in best.trials) == [2, 4, 8, 16]
    assert all(each.seconds for each in best.trials)
    parents = {int(each.stem) for each in tmp_path.glob("*.parent")} - {os.getppid()}
    assert parents
    assert parents <= workers


@pytest.mark.slow
def test_symbolic_shapes_and_scalars_are_tuned_on_the_inputs_given():
    def template(cfg):
        x, scale = te.placeholder((te.var("n"),), name="x"), te.var("scale", "float32")
        y = te.compute(x.shape, lambda i: x[i] * scale, name="y")
        return te.create_schedule(y.op), [y, x, scale]

    with pytest.raises(tedsl.CallError, match=r"(?s)`x`.*inputs="):
        tune(template)
    best = tune(template, inputs=[np.ones(50, "float32"), 3.0])
    np.testing.assert_array_equal(best.kernel(np.ones(2, "float32"), 5.0), [5, 5])


@pytest.mark.slow
def test_made_up_inputs_stay_in_the_domain_of_a_gather_and_a_logarithm():
    def template(cfg):
        x, at = te.placeholder((4,), name="x"), te.placeholder((64,), "int32", name="at")
        scale = cfg.choice("scale", [1.0, 2.0])
        y = te.compute((), lambda: te.log(x[at[9]]) * scale, name="y")
        return te.create_schedule(y.op), [x, at, y]

    assert [each.error is None for each in tune(template).trials] == [True, False]


@pytest.mark.slow
def test_what_no_trial_could_survive_is_an_error():
    with pytest.raises(tedsl.ScheduleError, match=r"(?s)no configuration.*ZeroDivisionError"):
        tune(lambda cfg: 1 / 0)
    with pytest.raises(tedsl.ScheduleError, match=r"return \(schedule, args\)"):
        tune(lambda cfg: None)
    with pytest.raises(tedsl.ScheduleError, match="cannot choose 'factor' from"):
        tune(doubling([]))
    with pytest.raises(tedsl.TargetError, match="cannot tune for"):
        tune(doubling(), target=AARCH64 if tedsl.Target(AARCH64).is_foreign else ARMV7)


@pytest.mark.parametrize(
    "options",
    [{"trials": 0}, {"timeout": -1}, {"executor": "tcp://x"}, {"seed": None}, {"records": "/"}],
)
def test_meaningless_options_are_refused(options):
    with pytest.raises(tedsl.CallError):
        tune(doubling(), **options)


def test_a_template_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(tedsl.CallError, match="cannot be sent to a worker"):
        tune(lambda cfg: lock)


def explored(cost, trials, seed=0, in_flight=1):
    """Searches with no workers. `cost(choose)` asks for knobs by name and count."""
    space, seen = Space(seed), []
    while len(seen) < trials and (batch := [p for _ in range(in_flight) if (p := space.propose())]):
        for branch, picks in batch:
            choices = []

            def choose(name, count):
                knob = Knob(name, tuple(map(str, range(count))))
                choices.append((knob, picks.get(knob, 0)))
                return choices[-1][1]

            seconds = cost(choose)
            space.release(branch)
            space.learn(choices, seconds)
            seen.append((tuple(position for _, position in choices), seconds))
    return seen


@pytest.mark.parametrize("in_flight", [1, 5])
def test_a_small_conditional_space_is_covered_once_and_the_search_stops(in_flight):
    def cost(choose):
        count = choose("algorithm", 3) * 3
        return None if not count else 1.0 + choose("tile", count) + choose("unroll", 2)

    configurations = [each for each, _ in explored(cost, 100, in_flight=in_flight)]
    assert configurations[0] == (0,)
    assert len(configurations) == len(set(configurations)) == 1 + 3 * 2 + 6 * 2


def test_the_search_first_varies_one_knob_at_a_time_in_the_order_of_its_options():
    cost = lambda choose: 2.0 - (choose("a", 3) == 1) + choose("b", 3)
    tried = [each for each, _ in explored(cost, 5)]
    assert tried == [(0, 0), (1, 0), (1, 1), (2, 0), (1, 2)]


def test_the_search_moves_towards_what_is_fast():
    cost = lambda choose: 1.0 + sum(choose(name, 6) != 3 for name in "abcd")
    seconds = [each for _, each in explored(cost, 64)]
    # Drawn at random, the mean would be 4.33 with a standard error of 0.13.
    assert np.mean(seconds[32:]) < 3.7
