"""What 64 trials of tuning add to the default schedules of the plain declarations."""

import statistics

import tedsl
from benchmarks.declarations import SAMPLE, Declaration
from benchmarks.harness import in_turns
from benchmarks.report import table


def gain(job: Declaration) -> tuple[int, float]:
    """The trials made, and the default's time over the winner's, timed afresh and in turns."""

    def template(config: object) -> tuple[tedsl.te.Schedule, list[tedsl.te.Tensor]]:
        inputs, output = job.declared()
        return tedsl.ops.schedule(output), [*inputs, output]

    default, best = tedsl.build(*template(None)), tedsl.autotune(template, trials=64)
    arrays = [*job.arrays(), default(*job.arrays())]
    before, after = in_turns(lambda: default(*arrays), lambda: best.kernel(*arrays), rounds=40)
    return len(best.trials), before / after


def measure() -> str:
    tedsl.set_num_threads(1)
    found = {name: gain(Declaration(name)) for name in SAMPLE}
    rows = [[name, trials, f"{ratio:.2f}x"] for name, (trials, ratio) in found.items()]
    mean = statistics.geometric_mean(ratio for _, ratio in found.values())
    return table(["", "trials", "gain"], [*rows, ["geometric mean", "", f"**{mean:.2f}x**"]])
