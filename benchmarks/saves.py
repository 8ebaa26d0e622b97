"""What a save costs, and whether a save or a resume takes longer late in a run."""

import functools
import pathlib
import random
import shutil
import statistics
import tempfile
import time
import warnings

import keras
import models
from measuring import Ratio, in_turns, row, table

import kerasloop

SAVES = 10
MORE_LOGS = 8  # Beside the loss and the accuracy.


class Cycling:
    """A source with a state of its own."""

    def __init__(self, x, y) -> None:
        self.x, self.y, self.start = x, y, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.start = (self.start + 32) % len(self.x)
        return self.x[self.start : self.start + 32], self.y[self.start : self.start + 32]

    def state_dict(self) -> dict[str, int]:
        return {"start": self.start}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.start = state["start"]


def save_cost(workload: models.Workload, folder: pathlib.Path, rounds: int) -> tuple[str, Ratio]:
    """A save costs what it adds to a run that saves at every step."""
    model, (x, y) = workload.model(mixed=True), workload.data(SAVES)
    train = functools.partial(model.fit_custom, x[: SAVES * 2], y[: SAVES * 2], 2, verbose=0)
    path = folder / "model.weights.h5"

    def saving() -> None:
        shutil.rmtree(folder / "run", ignore_errors=True)
        train(checkpoint=kerasloop.Checkpoint(folder / "run"), steps_per_epoch=1, epochs=SAVES)

    calls = {
        "plain": lambda: train(steps_per_epoch=1, epochs=SAVES),
        "saving": saving,
        "weights": lambda: [model.save_weights(path) for _ in range(SAVES)],
    }
    seconds = in_turns(calls, rounds)
    added = [a - b for a, b in zip(seconds["saving"], seconds["plain"], strict=True)]
    return f"{path.stat().st_size / 1e6:.1f} MB", Ratio.of(added, seconds["weights"])


class EpochGaps(keras.callbacks.Callback):
    """Times what lies between an epoch's last step and the next epoch: its hooks and its save."""

    def on_train_begin(self, logs=None) -> None:
        self.seconds, self.ended = [], None

    def on_train_batch_end(self, batch, logs=None) -> None:
        self.ended = time.perf_counter()

    def on_epoch_begin(self, epoch, logs=None) -> None:
        if self.ended:
            self.seconds.append(time.perf_counter() - self.ended)

    def on_epoch_end(self, epoch, logs=None) -> None:
        logs.update({f"log_{index}": random.random() for index in range(MORE_LOGS)})

    def state_dict(self) -> None:
        """Keeps the times out of the checkpoint."""

    def load_state_dict(self, state: None) -> None:
        pass


def history_cost(folder: pathlib.Path, rounds: int) -> Ratio:
    """Compares the saves of two runs, each resumed from its first so many epochs."""
    model, (x, y) = models.TABULAR.model(mixed=True), models.TABULAR.data()

    def train(run: pathlib.Path, epochs: int) -> float:
        gaps, logger = EpochGaps(), keras.callbacks.CSVLogger(run / "log.csv")
        options = {"callbacks": [gaps, logger], "checkpoint": run, "verbose": 0}
        model.fit_custom(x[:32], y[:32], epochs=epochs, **options)
        return statistics.mean(gaps.seconds[1:])  # A call's first save encodes the whole history.

    seconds: dict[int, list[float]] = {10_000: [], 10: []}
    for epochs in seconds:
        train(folder / f"history-{epochs}", epochs)
    for _ in range(rounds):
        for epochs, found in seconds.items():
            shutil.rmtree(folder / "copy", ignore_errors=True)
            shutil.copytree(folder / f"history-{epochs}", folder / "copy")
            found.append(train(folder / "copy", epochs + SAVES + 2))
    return Ratio.of(*seconds.values())


def resume_cost(kind: str, folder: pathlib.Path, rounds: int) -> Ratio:
    model, (x, y) = models.TABULAR.model(mixed=True), models.TABULAR.data()

    def train(steps: int) -> None:
        data = (x, y, 32) if kind == "arrays" else (Cycling(x, y),)
        options = {"steps_per_epoch": 100_000, "checkpoint": folder / f"{kind}-{steps}"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This call trains nothing")
            model.fit_custom(*data, max_steps=steps, verbose=0, **options)

    # The warm-up makes each run. Later calls restore it, data position included, and end.
    calls = {steps: functools.partial(train, steps) for steps in (100_000, 100)}
    return Ratio.of(*in_turns(calls, rounds).values())


def measure(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        folder = pathlib.Path(directory)
        table("a save", "size", "times as long as `save_weights`")
        for name, workload in [("tabular", models.TABULAR), ("wide", models.WIDE)]:
            row(name, *save_cost(workload, folder, rounds))
        table("a resume at step 100,000", "times as long as at step 100")
        for kind in ("arrays", "a source with `state_dict`"):
            row(kind, resume_cost(kind, folder, 3 * rounds))


def measure_history(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        table("a save with 10,000 epochs of history", "times as long as with 10")
        row("ten logs and a `CSVLogger`", history_cost(pathlib.Path(directory), 3 * rounds))
