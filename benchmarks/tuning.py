"""What 64 trials of tuning add to the default schedules of the plain declarations."""

import statistics

import tedsl
from benchmarks.declarations import SAMPLE, Declaration


def gain(job: Declaration) -> float:
    """The default's time over the tuned one's, timed afresh and in turns, not as the search saw."""

    def template(config: object) -> tuple[tedsl.te.Schedule, list[tedsl.te.Tensor]]:
        inputs, output = job.declared()
        return tedsl.ops.schedule(output), [*inputs, output]

    kernels = (
        tedsl.build(*template(None)),
        tedsl.autotune(template, trials=64, progress=False).kernel,
    )
    arrays = [*job.arrays(), kernels[0](*job.arrays())]
    timers = [each.time_evaluator(number=1, repeat=15) for each in kernels]
    rounds = [[timer(*arrays).median for timer in timers] for _ in range(9)]
    return statistics.median(default / best for default, best in rounds)


def main() -> None:
    tedsl.set_num_threads(1)
    gains = []
    for name in SAMPLE:
        gains.append(gain(Declaration(name)))
        print(f"{name}: 64 trials give {gains[-1]:.2f}x the default, on one thread", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(gains):.2f}x")
