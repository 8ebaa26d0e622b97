"""Speed with what people really use: validation and callbacks, evaluation, the step record."""

import contextlib
import fcntl
import functools
import os
import pathlib
import pty
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterator

import keras
import numpy as np
from measuring import Ratio, in_turns, row, table
from rows import ROWS, Trainer, check_sides


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """Sends the output to a real terminal that nobody looks at."""
    controller, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(["cat"], stdin=controller, **quiet),
        open(device, "w", encoding="utf-8") as screen,
        contextlib.redirect_stdout(screen),
    ):
        yield
    os.close(controller)


def with_callbacks(rounds: int) -> Ratio:
    x, y = ROWS["tabular"].workload.data(400)
    sets = {"a": (x[:6400], y[:6400]), "b": (x[6400:], y[6400:])}
    sides = {side: ROWS["tabular"].trainer(side) for side in ("fit", "fit_custom")}

    def equipped(side: str, folder: pathlib.Path) -> None:
        callbacks = [
            keras.callbacks.EarlyStopping(patience=9),
            keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.TerminateOnNaN(),
        ]
        data = sets if side == "fit_custom" else (x, y)  # `fit` gets the same rows as one set.
        sides[side](verbose=1, callbacks=callbacks, validation_data=data)

    with tempfile.TemporaryDirectory() as directory, terminal():
        calls = {side: lambda side=side: equipped(side, pathlib.Path(directory)) for side in sides}
        seconds = in_turns(calls, rounds)
    check_sides("callbacks", sides)
    return Ratio.of(seconds["fit"], seconds["fit_custom"])


def evaluating(rounds: int) -> Ratio:
    workload, losses = ROWS["tabular"].workload, []
    plain, mixed = workload.model(mixed=False), workload.model(mixed=True)
    arguments = *workload.data(), workload.batch_size, 0
    calls = {
        "evaluate": lambda: losses.append(plain.evaluate(*arguments)[0]),
        "evaluate_custom": lambda: losses.append(mixed.evaluate_custom(*arguments)["loss"]),
    }
    seconds = in_turns(calls, rounds)
    np.testing.assert_allclose(losses, losses[0], rtol=1e-5)
    return Ratio.of(*seconds.values())


def recording(rounds: int) -> Ratio:
    trainer = functools.partial(ROWS["tabular"].trainer, "fit_custom", epochs=3)
    sides = {"without": trainer(), "with": trainer(record_steps="layers")}
    seconds = in_turns(sides, rounds, Trainer.time_steps)
    check_sides("record", sides)
    return Ratio.of(seconds["without"], seconds["with"])


def measure(rounds: int) -> None:
    table("tabular", "times faster")
    row("a live bar, validation and four callbacks, beside `fit`", with_callbacks(rounds))
    row("`evaluate_custom`, beside `evaluate`", evaluating(rounds))
    row('`record_steps="layers"`, beside no record', recording(rounds))
