"""A new model's first call, with tracing and compiling counted."""

import functools

import keras
import models
import numpy as np
import psutil
from measuring import Ratio, row, table, timed
from rows import ROWS, Trainer, check_sides

import kerasloop

SIDES = ("fit", "fit_custom")


def measure(names: list[str], rounds: int) -> None:
    for side in SIDES:  # What a process does only once should count against neither.
        ROWS["one-batch"].trainer(side)()
    table("row, cold", "steps", "`fit`, seconds", "`fit_custom`")
    for name in names:
        seconds: dict[str, list[float]] = {side: [] for side in SIDES}
        for _ in range(rounds):
            sides = {side: ROWS[name].trainer(side) for side in SIDES}
            for side, trainer in sides.items():
                seconds[side].append(timed(trainer))
        check_sides(name, sides)
        row(
            name,
            sides["fit"].steps,
            f"{np.median(seconds['fit']):.1f}",
            Ratio.of(*seconds.values()),
        )


def measure_lengths(rounds: int) -> None:
    rng = np.random.default_rng(0)
    batches = [
        (rng.normal(size=(16, n, 8)).astype("float32"), np.arange(16) % 10) for n in range(5, 55)
    ]
    workload = models.Workload((None, 8), models.recurrent(keras.layers.GRU, 32), 200, 16)
    traces = []

    class Counting(keras.Model):
        def train_step(self, data):
            traces.append(type(self))
            return super().train_step(data)

    def trainer(side: str) -> Trainer:
        plain = workload.model(mixed=False)
        model = Counting(plain.input, plain.output)
        model = kerasloop.mix_in(model) if side == "fit_custom" else model
        model.compile("adam", plain.loss)
        return Trainer(model, lambda: {"x": (batch for batch in batches * 4), "shuffle": False})

    seconds: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds):
        traces.clear()
        sides = {side: trainer(side) for side in SIDES}
        for state in ("cold", "warm"):
            for side in SIDES:
                seconds.setdefault((state, side), []).append(timed(sides[side]))
    check_sides("lengths", sides)
    table("50 sequence lengths", "traces", "cold", "warm")
    ratios = [Ratio.of(*(seconds[state, side] for side in SIDES)) for state in ("cold", "warm")]
    row("GRU 32, 200 steps", traces.count(type(sides["fit_custom"].model)), *ratios)


def measure_sizes(rounds: int) -> None:
    """Each call has one row more than the last, and so a last batch of a new size."""
    x, y = models.TABULAR.data(4)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    grown: dict[str, float] = {}  # From the first round, since later ones reuse what it frees.
    for side in SIDES:
        ROWS["one-batch"].trainer(side)()
    for _ in range(rounds):
        sides = {side: ROWS["tabular"].trainer(side) for side in SIDES}
        for side, trainer in sides.items():
            before = psutil.Process().memory_info().rss
            calls = (functools.partial(trainer, x=x[:n], y=y[:n]) for n in range(101, 121))
            seconds[side].append(sum(map(timed, calls)))
            grown.setdefault(side, (psutil.Process().memory_info().rss - before) / 2**20)
        check_sides("sizes", sides)
    table("20 calls on 101 to 120 rows", "`fit`, seconds", "`fit_custom`", "MiB more, each")
    more = " and ".join(f"{mebibytes:.0f}" for mebibytes in grown.values())
    row("tabular", f"{np.median(seconds['fit']):.1f}", Ratio.of(*seconds.values()), more)
