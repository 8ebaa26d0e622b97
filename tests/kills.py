"""Kills a run that saves at every step, again and again, and then lets it finish.

Its model has 20 MB that are trained, 20 MB that are frozen, and 20 MB that a callback changes.
"""

import argparse
import collections
import contextlib
import multiprocessing
import pathlib
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import keras
import numpy as np

import kerasloop

STEPS_PER_KILL = 5


class Drift(keras.callbacks.Callback):
    """Changes a frozen weight at every other step, so that shared files come and go."""

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if batch % 2:
            kernel = self.model.layers[1].kernel
            kernel.assign(kernel * 0.999)


def train(steps: int, checkpoint: kerasloop.Checkpoint | None, *callbacks: object) -> keras.Model:
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(2200, "relu", trainable=index in (0, 3)) for index in range(4)]
    model = keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dropout(0.2)])
    kerasloop.mix_in(model).compile("sgd", "mse")
    x, callbacks = np.random.normal(size=(40, 8)), [Drift(), *callbacks]
    model.fit_custom(
        x, x[:, :1], 4, max_steps=steps, checkpoint=checkpoint, callbacks=callbacks, verbose=0
    )
    return model


def telling(tell: Callable[[int], None]) -> keras.callbacks.Callback:
    """Tells before each step how many have been made."""
    callback = keras.callbacks.Callback()
    callback.on_train_batch_begin = lambda *_, **__: tell(int(callback.model.optimizer.iterations))
    return callback


def train_until_killed(folder: pathlib.Path, steps: int, pipe: Connection) -> None:
    """Sends its warnings, and before each step the number of steps that are made."""
    warnings.showwarning = lambda message, *_: pipe.send(str(message))
    train(steps, kerasloop.Checkpoint(folder, every_steps=1, keep=1), telling(pipe.send))


def activity(folder: pathlib.Path) -> str:
    """Returns what the files show of the save in progress."""
    saves, shared = sorted(folder.glob("kerasloop-0*")), list(folder.glob("kerasloop-frozen-*"))
    if not (saves[-1] / "manifest.json").exists() or (saves[-1] / "unfinished").exists():
        return "writing a checkpoint"
    if len(saves) > 1:
        return "removing an old one"
    return "writing or removing a shared file" if len(shared) > 2 else "between saves"


def survive(folder: pathlib.Path, count: int) -> dict[str, object]:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["kerasloop"])  # Importing takes longer than all the rest.
    steps, rng = STEPS_PER_KILL * count + 10, random.Random(0)
    kills = unreadable = made = saved = 0
    activities = collections.Counter[str]()
    for number in range(count):
        pipe, childs_end = processes.Pipe(duplex=False)
        child = processes.Process(target=train_until_killed, args=(folder, steps, childs_end))
        child.start()
        childs_end.close()
        moments = []
        with pipe, contextlib.suppress(EOFError):
            while True:
                if isinstance(told := pipe.recv(), str):
                    unreadable += "damaged" in told
                    continue
                unreadable += told < saved  # The resume went back too far.
                made = told
                moments.append(time.monotonic())
                if len(moments) == 3:  # The last two are one step and its save apart.
                    pause = rng.uniform(0, 1.5) * (moments[2] - moments[1])
                    time.sleep(pause if number % 3 else 0)
                    # A removal is so brief that every third kill waits for one.
                    while not (number % 3 or pipe.poll() or "old one" in activity(folder)):
                        time.sleep(0.0005)
                    child.kill()
        child.join()
        kills += child.exitcode == -signal.SIGKILL
        activities[activity(folder)] += 1
        # A save begins once the one before it is whole, so only the last step's may be missing.
        newest = max(kerasloop.Checkpoint(folder).steps(), default=0)
        unreadable, saved = unreadable + (newest < max(saved, made - 1)), newest
    print(f"The kills came while: {dict(activities)}")
    resumed_at = []
    resumed = train(steps, kerasloop.Checkpoint(folder), telling(resumed_at.append))
    unbroken = train(steps, None)
    unreadable += resumed_at[0] < saved
    same = all(map(np.array_equal, resumed.get_weights(), unbroken.get_weights()))
    return {"kills": kills, "unreadable": unreadable, "same_weights": same}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    count = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as directory:
        result = survive(pathlib.Path(directory), count)
    print(result)
    sys.exit(result != {"kills": count, "unreadable": 0, "same_weights": True})
