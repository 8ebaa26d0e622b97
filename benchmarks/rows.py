"""The rows of the speed table: a model, and a way to feed it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import models
import numpy as np
from measuring import IS_TENSORFLOW, FitStopwatch, Stopwatch, check_same_work, timed_steps

Feeding = Callable[[np.ndarray, np.ndarray, int], dict[str, Any]]


def arrays(x: np.ndarray, y: np.ndarray, size: int) -> dict[str, Any]:
    return {"x": x, "y": y, "batch_size": size}


def generator(x: np.ndarray, y: np.ndarray, size: int) -> dict[str, Any]:
    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in itertools.cycle(range(0, len(x), size)):
            yield x[start : start + size], y[start : start + size]

    return {"x": batches(), "steps_per_epoch": len(x) // size, "shuffle": False}


def pipeline(x: np.ndarray, y: np.ndarray, size: int) -> dict[str, Any]:
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((x, y))
    return {"x": rows.shuffle(1024).batch(size).prefetch(tf.data.AUTOTUNE), "shuffle": False}


def with_batch_callback(x: np.ndarray, y: np.ndarray, size: int) -> dict[str, Any]:
    losses = []
    read = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    return arrays(x, y, size) | {"callbacks": [read]}


@dataclasses.dataclass(frozen=True)
class Row:
    workload: models.Workload
    feeding: Feeding = arrays
    strides: tuple[int, ...] = (1, 50)  # The values of `steps_per_execution` to try.
    calls: int = 1

    def tunings(self) -> list[dict[str, Any]]:
        """Returns each choice of the flags that `compile` offers for speed, the default first."""
        compiles = ["auto"] if keras.config.backend() == "jax" else [False, True]
        pairs = itertools.product(compiles, self.strides)
        return [{"jit_compile": jit, "steps_per_execution": stride} for jit, stride in pairs]

    def trainer(
        self, side: str, batches: int | None = None, flags: Any = None, **more: Any
    ) -> "Trainer":
        model = self.workload.model(side == "fit_custom", **(flags or {}))
        x, y = self.workload.data(batches)
        return Trainer(
            model, lambda: self.feeding(x, y, self.workload.batch_size) | more, self.calls
        )


@dataclasses.dataclass
class Trainer:
    model: keras.Model
    arguments: Callable[[], dict[str, Any]]
    calls: int = 1

    def __call__(self, callbacks: Sequence[keras.callbacks.Callback] = (), **more: Any) -> None:
        fit = getattr(self.model, "fit_custom", self.model.fit)
        for _ in range(self.calls):
            arguments = {"verbose": 0, **self.arguments(), **more}
            fit(callbacks=[*arguments.pop("callbacks", []), *callbacks], **arguments)

    def time_steps(self) -> float:
        return timed_steps(self, Stopwatch if hasattr(self.model, "fit_custom") else FitStopwatch)

    @property
    def steps(self) -> int:
        return int(self.model.optimizer.iterations)

    @property
    def loss(self) -> float:
        return self.model.history.history["loss"][-1]


def check_sides(name: str, sides: dict[str, Trainer]) -> None:
    check_same_work(name, [s.steps for s in sides.values()], [s.loss for s in sides.values()])


ROWS = {
    "tabular": Row(models.TABULAR),
    "mlp": Row(models.MLP),
    "transformer": Row(models.TRANSFORMER),
    "resnet": Row(models.RESNET, strides=(1, 10)),
    "cnn": Row(models.CNN, strides=(1, 10)),
    "lstm": Row(models.LSTM),
    "wide": Row(models.WIDE),
    "generator": Row(models.TABULAR, generator),
    "tf.data": Row(models.TABULAR, pipeline),
    "batch-callback": Row(models.TABULAR, with_batch_callback, strides=(1,)),
    "one-batch": Row(dataclasses.replace(models.TABULAR, batches=1), strides=(1,), calls=20),
}
if not IS_TENSORFLOW:
    del ROWS["tf.data"]
