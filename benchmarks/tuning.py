"""What 64 trials of tuning add to the default schedules."""

import tempfile
from pathlib import Path

import tedsl
from benchmarks.jobs import RESNET18_LAYERS, Convolution


def gain(job: Convolution) -> float:
    """The default's time over the tuned one's, timed afresh and in turns, not as the search saw."""

    def template(config: object) -> tuple[tedsl.te.Schedule, list[tedsl.te.Tensor]]:
        x, y = job.declare()
        return tedsl.ops.schedule(y), [x, y]

    with tempfile.TemporaryDirectory() as folder:
        tuned = tedsl.autotune(template, trials=64, records=Path(folder, "records.jsonl")).kernel
    timers = [
        each.time_evaluator(number=1, repeat=30) for each in (tedsl.build(*template(None)), tuned)
    ]
    rounds = [[timer(job.arrays()[0]).median for timer in timers] for _ in range(7)]
    default, best = map(min, zip(*rounds, strict=True))
    return default / best


def main() -> None:
    tedsl.set_num_threads(1)
    for layer in RESNET18_LAYERS[1::4]:
        job = Convolution(*layer)
        print(f"{job}: 64 trials give {gain(job):.2f}x the default, on one thread", flush=True)
