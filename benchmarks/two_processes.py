"""Two processes on JAX or PyTorch: the speed of `fit_custom` beside `fit`, and what a step sends.

The bytes are all that cross the loopback interface, so let nothing else use it. On Linux:

    unshare -rn sh -c 'ip link set lo up && KERAS_BACKEND=torch python benchmarks/two_processes.py'
"""

import contextlib
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import psutil
from measuring import Ratio, Stopwatch, in_turns, row, table, timed_steps

import kerasloop

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
import two_workers

INPUTS, ROWS, STEPS, ROUNDS = 784, 32, 200, 9  # The rows are one worker's, in a batch.
IS_TORCH = keras.config.backend() == "torch"
CASES = {
    "arrays": {},
    "a generator": {"is_stream": True},
    "arrays, accumulating 4": {"accumulation": 4},
    "arrays, 2,048 units": {"units": 2048},
}


def trainer(
    method: str, units: int = 128, accumulation: Any = None, is_stream: bool = False
) -> Any:
    """Returns a call that makes `STEPS` steps on this worker's own share."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(units, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((INPUTS,)), *stack])
    model = model if method == "fit" else kerasloop.mix_in(model)
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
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


class Traffic(Stopwatch):
    """The bytes and the collective operations of an epoch."""

    def __init__(self, collectives: Any) -> None:
        super().__init__()
        self._collectives = collectives

    def _counts(self) -> np.ndarray:
        counters = psutil.net_io_counters(pernic=True).items()
        sent = sum(one.bytes_sent for name, one in counters if name.startswith("lo"))
        return np.array([sent, self._collectives()])

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._before = self._counts()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.bytes, self.collectives = (self._counts() - self._before) / STEPS


@contextlib.contextmanager
def counting_collectives() -> Iterator[Any]:
    """On JAX, it counts those that Python starts, and adds those in the last compiled step."""
    if IS_TORCH:
        import torch

        yield torch.distributed.group.WORLD._get_sequence_number_for_group
        return
    import jax
    from jax.experimental import multihost_utils

    gather, texts = mock.Mock(wraps=multihost_utils.process_allgather), []
    compile_ = jax.stages.Lowered.compile

    def noting(lowered: Any) -> Any:
        texts.append((compiled := compile_(lowered)).as_text())
        return compiled

    def count() -> int:
        in_step = re.findall(r" (?:all-\w+|collective-permute)\(", "".join(texts[-1:]))
        return gather.call_count + len(in_step) * STEPS

    with (
        mock.patch.object(multihost_utils, "process_allgather", gather),
        mock.patch.object(jax.stages.Lowered, "compile", noting),
    ):
        yield count


def work() -> None:
    scope, is_chief = two_workers.join()
    with scope, contextlib.redirect_stdout(sys.stdout if is_chief else None):
        keras.distribution.distribution().auto_shard_dataset = False
        table("source", "times as fast as `fit`", "bytes", "`fit`'s", "collectives", "`fit`'s")
        for name, options in CASES.items():
            calls = {method: trainer(method, **options) for method in ("fit_custom", "fit")}
            counted = {}
            for method, train in calls.items():
                with counting_collectives() as collectives:
                    train([counter := Traffic(collectives)])
                counted[method] = counter
            ours, theirs = counted.values()
            seconds = in_turns(calls, ROUNDS, timed_steps)
            ratio = Ratio.of(seconds["fit"], seconds["fit_custom"])
            of_fit = f"{theirs.collectives:.2f}" if IS_TORCH else ""  # JAX compiles it unseen.
            sent = f"{ours.bytes:,.0f}", f"{theirs.bytes:,.0f}"
            row(name, ratio, *sent, f"{ours.collectives:.2f}", of_fit)


if __name__ == "__main__":
    sys.exit(work() if two_workers.RANK in os.environ else two_workers.launch(seconds=1800))
