"""Each row, warm, beside default and tuned `fit`."""

import sys
from typing import Any

import keras
import numpy as np
from measuring import Ratio, in_turns, row, table
from rows import ROWS, Row, Trainer, check_sides

IS_TORCH = keras.config.backend() == "torch"


def measure(names: list[str], rounds: int, batches: int | None, engine: str) -> None:
    engines = [engine, *["compile"] * (IS_TORCH and engine == "auto")]
    columns = ["`fit_custom`", "engine", *(f'`engine="{one}"`' for one in engines[1:])]
    table("row", "`fit`, ms a step", "tuned `fit`", "its flags", *columns)
    for name in names:
        if IS_TORCH:  # It compiles one function only eight times.
            sys.modules["torch"].compiler.reset()
        flags = best_flags(ROWS[name], batches)
        sides = {"fit": ROWS[name].trainer("fit", batches)}
        sides["tuned"] = ROWS[name].trainer("fit", batches, flags)
        sides |= {one: ROWS[name].trainer("fit_custom", batches, engine=one) for one in engines}
        seconds = in_turns(sides, rounds, Trainer.time_steps)
        check_sides(name, sides)
        tuned, ours, *others = (Ratio.of(seconds["fit"], seconds[s]) for s in ["tuned", *engines])
        step_ms = 1000 * np.median(seconds["fit"]) * (rounds + 1) / sides["fit"].steps
        ran = sides[engine].model.history.engine
        row(name, f"{step_ms:.3g}", tuned, described(flags), ours, ran, *others)


def best_flags(measured: Row, batches: int | None) -> dict[str, Any]:
    """Tries each in turns. The winner is timed anew, so that luck in the trial does not count."""
    tunings, stride = measured.tunings(), max(measured.strides)
    batches = batches or min(measured.workload.batches, 10 * stride if stride == 50 else 20)
    trainers = {str(flags): measured.trainer("fit", batches, flags) for flags in tunings}
    seconds = in_turns(trainers, 2, Trainer.time_steps)
    return min(tunings, key=lambda flags: min(seconds[str(flags)]))


def described(flags: dict[str, Any]) -> str:
    stride = flags["steps_per_execution"]
    words = ["jit"] * (flags["jit_compile"] is True) + [f"{stride} steps"] * (stride > 1)
    return ", ".join(words) or "none"
