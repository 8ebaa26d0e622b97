"""Speed with what people really use: a live bar, validation and callbacks."""

import contextlib
import fcntl
import os
import pathlib
import pty
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterator

import keras
from measuring import Ratio, in_turns, row, table
from rows import ROWS, check_sides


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


def measure_callbacks(rounds: int) -> None:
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
    table("tabular", "`fit_custom`")
    row("live bar, two sets, four callbacks", Ratio.of(seconds["fit"], seconds["fit_custom"]))
