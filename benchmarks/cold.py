"""A new model's first call, with tracing and compiling counted."""

import numpy as np
from measuring import Ratio, row, table, timed
from rows import ROWS, check_sides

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
