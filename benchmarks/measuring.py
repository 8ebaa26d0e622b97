"""Timing in turns, since the speed of a shared machine drifts."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras

IS_TENSORFLOW = keras.config.backend() == "tensorflow"


@dataclasses.dataclass
class Ratio:
    """How many times faster, over the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, slow: list[float], fast: list[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(slow, fast, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        digits = 1 if self.median >= 10 else 2
        return f"{self.median:.{digits}f} ({self.low:.{digits}f}-{self.high:.{digits}f})"


class Stopwatch(keras.callbacks.Callback):
    """The time from the first step to the last. A batch hook would cut `fit_custom`'s blocks."""

    started: float | None = None

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.started = self.started or time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.ended = time.perf_counter()  # The logs are numbers by now, so the device is done.


class FitStopwatch(keras.callbacks.Callback):
    """The same for `fit`, whose epoch also makes iterators before and after its steps."""

    async_safe = True  # Otherwise `fit` would wait for the device at each step.
    started: float | None = None

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self.started = self.started or time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.ended = time.perf_counter()


@contextlib.contextmanager
def without_idle_waits() -> Iterator[None]:
    """Keeps each `tf.data` iterator alive, since to free one is to wait for its autotuner."""
    if not IS_TENSORFLOW:
        yield
        return
    import tensorflow as tf

    kept, make = [], tf.data.Dataset.__iter__

    def make_and_keep(dataset: tf.data.Dataset) -> tf.data.Iterator:
        kept.append(make(dataset))
        return kept[-1]

    with mock.patch.object(tf.data.Dataset, "__iter__", make_and_keep):
        yield
    kept.clear()


def timed(call: Callable[[], Any]) -> float:
    """Returns the seconds of a whole call, with any compiling, validation and saving."""
    with without_idle_waits():
        started = time.perf_counter()
        call()
        return time.perf_counter() - started


def timed_steps(train: Callable[..., Any], stopwatch: type = Stopwatch) -> float:
    """Returns the seconds from the first step of `train(callbacks=...)` to the last."""
    watch = stopwatch()
    with without_idle_waits():
        train(callbacks=[watch])
    return watch.ended - watch.started


def in_turns(
    calls: dict[str, Callable[..., Any]], rounds: int, timer: Callable[[Any], float] = timed
) -> dict[str, list[float]]:
    """Warms each call up once, and returns its seconds in each round."""
    seconds = [{name: timer(call) for name, call in calls.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in seconds[1:]] for name in calls}


def table(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def check_same_work(name: str, steps: list[int], losses: list[float]) -> None:
    """Orders of data and dropout masks differ, so the losses need only be alike."""
    if len(set(steps)) != 1 or not max(losses) - min(losses) <= 0.05 + 0.15 * max(losses):
        raise SystemExit(f"{name}: the sides made {steps} steps and reached the losses {losses}.")
