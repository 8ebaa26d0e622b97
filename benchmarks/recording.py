"""Measures what `record_steps` costs in time, in memory and at each save."""

import argparse
import functools
import statistics
import tempfile
import time
import tracemalloc

import keras
import models
from measuring import Ratio, check_same_work, in_turns, row, table, timed_steps

import kerasloop

MODES = (False, True, "layers")


def time_ratios(workload: models.Workload, epochs: int, rounds: int) -> list[Ratio]:
    data, sides = workload.data(), {mode: workload.model(mixed=True) for mode in MODES}
    options = {"batch_size": workload.batch_size, "epochs": epochs, "verbose": 0}
    calls = {
        mode: functools.partial(model.fit_custom, *data, record_steps=mode, **options)
        for mode, model in sides.items()
    }
    seconds = in_turns(calls, rounds, timed_steps)
    steps = [int(model.optimizer.iterations) for model in sides.values()]
    check_same_work("record", steps, [m.history.history["loss"][-1] for m in sides.values()])
    return [Ratio.of(seconds[mode], seconds[False]) for mode in MODES[1:]]


class SaveTimes(keras.callbacks.Callback):
    """Notes the time spent on saving between the ends of two epochs."""

    def on_train_begin(self, logs: object = None) -> None:
        self.seconds, self.before = [], 0.0

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        so_far = self.model.history.seconds["saving"]
        self.seconds.append(so_far - self.before)
        self.before = so_far


def long_run(steps: int, mode: bool) -> list[str]:
    """Saves 100 times. A second call, which resumes, shows the memory that the record needs."""
    model, data, times = models.TABULAR.model(mixed=True), models.TABULAR.data(), SaveTimes()
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps_per_epoch": steps // 100, "verbose": 0, "record_steps": mode}
        fit = functools.partial(model.fit_custom, *data, checkpoint=folder, **options)
        started = time.perf_counter()
        parts = fit(epochs=100, callbacks=[times]).seconds
        share = sum(parts.values()) / (time.perf_counter() - started)
        tracemalloc.start()
        fit(epochs=101)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    early, late = (statistics.median(some) for some in (times.seconds[2:22], times.seconds[-20:]))
    return [f"{1e3 * early:.1f}", f"{1e3 * late:.1f}", f"{peak / 1e6:.0f}", f"{share:.2%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=5, help="of the tabular model")
    parser.add_argument("--steps", type=int, default=1_000_000, help="of the long run, or 0")
    rounds, epochs, steps = vars(parser.parse_args()).values()
    print(f"kerasloop {kerasloop.__version__} on {keras.config.backend()}")
    table("time beside no record", "`True`", '`"layers"`')
    row("tabular", *time_ratios(models.TABULAR, epochs, rounds))
    row("transformer", *time_ratios(models.TRANSFORMER, 1, rounds))
    if steps:
        table("`record_steps`", "early save, ms", "late save, ms", "peak, MB", "sum of `seconds`")
        for mode in (False, True):
            row(mode, *long_run(steps, mode))
