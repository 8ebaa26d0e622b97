"""Kills a run that saves a 20 MB model at every step, again and again, and then lets it finish."""

import argparse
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


def telling(tell: Callable[[int], None]) -> keras.callbacks.Callback:
    """Tells before each step how many have been made."""
    callback = keras.callbacks.Callback()
    callback.on_train_batch_begin = lambda *_, **__: tell(int(callback.model.optimizer.iterations))
    return callback


def train_until_killed(folder: pathlib.Path, steps: int, pipe: Connection) -> None:
    """Sends its warnings, and before each step the number of steps that are made and saved."""
    warnings.showwarning = lambda message, *_: pipe.send(str(message))
    train(steps, kerasloop.Checkpoint(folder, every_steps=1, keep=1), telling(pipe.send))


def survive(folder: pathlib.Path, count: int) -> dict[str, object]:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["kerasloop"])  # Importing takes longer than all the rest.
    steps, rng = STEPS_PER_KILL * count + 10, random.Random(0)
    kills = in_a_write = unreadable = saved = 0
    for _ in range(count):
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
                unreadable += told < saved  # A save that had ended is gone.
                saved = told
                moments.append(time.monotonic())
                if len(moments) == 3:  # The last two are one step and its save apart.
                    time.sleep(rng.uniform(0, 1.5) * (moments[2] - moments[1]))
                    child.kill()
        child.join()
        kills += child.exitcode == -signal.SIGKILL
        in_a_write += len(list(folder.glob("kerasloop-0*"))) > 1
    print(f"{in_a_write} of the kills came while files were being written or removed.")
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
