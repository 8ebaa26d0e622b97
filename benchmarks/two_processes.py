"""Two processes on JAX or PyTorch: the speed of `fit_custom` beside `fit`."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from measuring import Ratio, in_turns, row, table, timed_steps

import kerasloop

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
import two_workers

INPUTS, ROWS, STEPS, ROUNDS = 784, 32, 200, 9  # The rows are one worker's, in a batch.


def trainer(method: str, is_stream: bool) -> Any:
    """Returns a call that makes `STEPS` steps on this worker's own share."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((INPUTS,)), *stack])
    model = model if method == "fit" else kerasloop.mix_in(model)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    rng = np.random.default_rng(int(os.environ[two_workers.RANK]))
    x, y = rng.random((STEPS * ROWS, INPUTS), "float32"), rng.integers(10, size=STEPS * ROWS)

    def batches() -> Iterator[Any]:
        while True:
            yield from zip(np.split(x, STEPS), np.split(y, STEPS), strict=True)

    def train(callbacks: Any = None) -> None:
        data = {"x": batches()} if is_stream else {"x": x, "y": y, "batch_size": ROWS}
        options = {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0}
        getattr(model, method)(**data, **options, callbacks=callbacks)

    return train


def work() -> None:
    scope, is_chief = two_workers.join()
    with scope, contextlib.redirect_stdout(sys.stdout if is_chief else None):
        keras.distribution.distribution().auto_shard_dataset = False
        table("source", "times as fast as `fit`")
        for name, is_stream in {"arrays": False, "a generator": True}.items():
            calls = {method: trainer(method, is_stream) for method in ("fit", "fit_custom")}
            row(name, Ratio.of(*in_turns(calls, ROUNDS, timed_steps).values()))


if __name__ == "__main__":
    sys.exit(work() if two_workers.RANK in os.environ else two_workers.launch(seconds=1800))
