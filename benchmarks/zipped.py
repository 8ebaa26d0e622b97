"""Measures a `Zip` of arrays beside the same rows as one source, on the backend that Keras uses."""

import argparse
import dataclasses
import functools
from typing import Any

import keras
import models
import numpy as np
from keras import ops
from measuring import Ratio, check_same_work, in_turns, row, table, timed_steps

import kerasloop

EPOCHS = 3


def loss(model: keras.Model, data: dict[str, Any], training: bool) -> Any:
    x, y = data["labelled"]
    return model.compute_loss(x, y, model(x)) + 1e-3 * ops.mean(model(data["unlabelled"]) ** 2)


def measure(workload: models.Workload, labelled: int | None, rounds: int) -> Ratio:
    x, y = workload.data()
    rows = np.resize(np.arange(labelled or len(x)), len(x))
    sources = {
        "one": {"labelled": (x[rows], y[rows]), "unlabelled": x},
        "zip": kerasloop.Zip({"labelled": (x[:labelled], y[:labelled]), "unlabelled": x}),
    }
    sides = {name: workload.model(mixed=True) for name in sources}
    calls = {}
    for name, model in sides.items():
        model.compile({"default": kerasloop.Update("adam", loss=loss)}, model.loss)
        calls[name] = functools.partial(model.fit_custom, sources[name], epochs=EPOCHS, verbose=0)
    seconds = in_turns(calls, rounds, timed_steps)
    steps = [int(model.optimizer.iterations) for model in sides.values()]
    check_same_work("zip", steps, [model.history.history["loss"][-1] for model in sides.values()])
    return Ratio.of(seconds["zip"], seconds["one"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=1800, help="in an epoch")
    rounds, batches = vars(parser.parse_args()).values()
    workloads = [dataclasses.replace(one, batches=batches) for one in (models.TABULAR, models.MLP)]
    table("labelled rows", "tabular", "mlp")
    for labelled in (None, 64, 1000, 50):
        row(labelled or "all", *(measure(one, labelled, rounds) for one in workloads))
