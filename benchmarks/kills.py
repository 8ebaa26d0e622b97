"""Kills a run that saves a 20 MB model at every step, again and again, and then lets it finish."""

import argparse
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

import keras
import numpy as np

import kerasloop

STEPS_PER_KILL = 4


def train(steps: int, checkpoint: kerasloop.Checkpoint | None, *callbacks: object) -> keras.Model:
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(2200, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(2200)]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((8,)), *stack]))
    model.compile("sgd", "mse")
    x = np.random.normal(size=(40, 8))
    model.fit_custom(
        x, x[:, :1], 4, max_steps=steps, checkpoint=checkpoint, callbacks=callbacks, verbose=0
    )
    return model


def survive(folder: pathlib.Path, count: int) -> dict[str, object]:
    steps, rng = STEPS_PER_KILL * count + 10, random.Random(0)
    kills = unreadable = 0
    for _ in range(count):
        command = [sys.executable, __file__, "--child", str(folder), "--steps", str(steps)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, **pipes) as child:
            moments = []
            for line in child.stdout:
                unreadable += "damaged" in line
                moments += [time.monotonic()] * (line == "step\n")
                if len(moments) == 2:  # One step and its save apart.
                    time.sleep(rng.uniform(0, 2) * (moments[1] - moments[0]))
                    break
            child.kill()
        kills += child.returncode == -9
    unreadable += not is_whole(folder)
    resumed, unbroken = train(steps, kerasloop.Checkpoint(folder)), train(steps, None)
    same = all(map(np.array_equal, resumed.get_weights(), unbroken.get_weights()))
    return {"kills": kills, "unreadable": unreadable, "same_weights": same}


def is_whole(folder: pathlib.Path) -> bool:
    newest = max(folder.glob("kerasloop-0*"))
    try:
        train(1, None).load_weights(newest / "model.weights.h5")
    except (OSError, ValueError):
        return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        tell = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: os.write(1, b"step\n")
        )
        train(arguments.steps, kerasloop.Checkpoint(arguments.child, every_steps=1, keep=1), tell)
    else:
        with tempfile.TemporaryDirectory() as directory:
            result = survive(pathlib.Path(directory), arguments.kills)
        print(result)
        sys.exit(result != {"kills": arguments.kills, "unreadable": 0, "same_weights": True})
