"""Measures `evaluate_custom` beside `evaluate`, on the backend that Keras uses."""

import argparse
import time

import keras
import models
import numpy as np
from measuring import Ratio, in_turns, row, table

WORKLOADS = {"tabular": models.TABULAR, "mlp": models.MLP, "cnn": models.CNN}


class Stopwatch(keras.callbacks.Callback):
    """Times the steps of each evaluation, and leaves out any wait after the last."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_test_begin(self, logs: object = None) -> None:
        self.started = time.perf_counter()

    def on_test_end(self, logs: dict[str, float]) -> None:
        self.seconds.append(time.perf_counter() - self.started)
        self.loss = logs["loss"]


def measure(name: str, rounds: int) -> None:
    workload, theirs, ours = WORKLOADS[name], Stopwatch(), Stopwatch()
    plain, mixed = workload.model(mixed=False), workload.model(mixed=True)
    arguments = *workload.data(), workload.batch_size, 0
    calls = {
        "evaluate": lambda: plain.evaluate(*arguments, callbacks=[theirs]),
        "evaluate_custom": lambda: mixed.evaluate_custom(*arguments, callbacks=[ours]),
    }
    in_turns(calls, rounds)
    np.testing.assert_allclose(ours.loss, theirs.loss, rtol=1e-5)
    row(name, Ratio.of(theirs.seconds[1:], ours.seconds[1:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    table("row", "`evaluate_custom`")
    for name in WORKLOADS:
        measure(name, rounds)
