"""Measures the steps of `fit_custom` beside those of `fit`, on the backend that Keras uses.

It needs no TensorFlow. Ratios are times faster than default `fit`.
"""

import argparse
import collections
import functools
import importlib.metadata
import time
from collections.abc import Callable
from typing import Any

import keras
import models
import numpy as np
from measuring import Ratio, check_same_work, row, table, timed

IS_JAX = keras.config.backend() == "jax"
WORKLOADS = {
    "tabular": models.TABULAR,
    "mlp": models.MLP,
    "attention": models.ATTENTION,
    "lstm-32": models.LSTM_32,
    "cnn": models.CNN,
    "wide": models.WIDE,
}


class Stopwatch(keras.callbacks.Callback):
    """Times an epoch from before its first step until the last one's logs have arrived."""

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.loss = float(logs["loss"])
        self.seconds = time.perf_counter() - self.started


def bare_loop(workload: models.Workload) -> Callable[[], Any]:
    """Returns the least that JAX can do: Keras's step, scanned over batches on the device."""
    import jax

    model, size = workload.model(mixed=False), workload.batch_size
    model.fit(*workload.data(1), size, verbose=0)
    weights = model.trainable_variables, model.non_trainable_variables
    groups = [*weights, model.optimizer.variables, model.metrics_variables]
    state = [[variable.value for variable in group] for group in groups]
    batches = jax.device_put([rows.reshape(-1, size, *rows.shape[1:]) for rows in workload.data()])

    def step(state: list[Any], batch: list[Any]) -> tuple[list[Any], None]:
        return list(map(list, model.train_step(state, tuple(batch))[1])), None

    scan = jax.jit(functools.partial(jax.lax.scan, step))
    return lambda: jax.block_until_ready(scan(state, batches))


def measure(name: str, rounds: int) -> None:
    workload = WORKLOADS[name]
    sides = {
        "fit": workload.model(mixed=False),
        "tuned": workload.model(mixed=False, steps_per_execution=50),
        "fit_custom": workload.model(mixed=True),
    }
    data, watches = workload.data(), {side: Stopwatch() for side in sides}
    bare = bare_loop(workload) if IS_JAX else None
    seconds = collections.defaultdict(list)
    for _ in range(rounds + 1):
        for side, model in sides.items():
            fit = model.fit_custom if side == "fit_custom" else model.fit
            fit(*data, workload.batch_size, callbacks=[watches[side]], verbose=0)
            seconds[side].append(watches[side].seconds)
        if bare:
            seconds["bare"].append(timed(bare))
    steps = [int(model.optimizer.iterations) for model in sides.values()]
    check_same_work(name, steps, [watch.loss for watch in watches.values()])
    default, *others = (turns[1:] for turns in seconds.values())  # The first turn warms up.
    step_ms = 1000 * np.median(default) / workload.batches
    row(name, f"{step_ms:.2f}", *(Ratio.of(default, other) for other in others))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments, backend = parser.parse_args(), keras.config.backend()
    print(f"Keras {keras.__version__}, {backend} {importlib.metadata.version(backend)}")
    table("row", "`fit`, ms a step", "tuned `fit`", "`fit_custom`", *["bare loop"] * IS_JAX)
    for name in arguments.rows:
        measure(name, arguments.rounds)
