"""How much of a slow source a resume at epoch 100 reads again, and whether it is exact."""

import shutil
import tempfile
import time
from collections.abc import Callable

import keras
import models
import numpy as np
import tensorflow as tf
from measuring import row, table

import kerasloop

EPOCHS, BATCHES, SECONDS_A_BATCH = 100, 120, 0.001
X, Y = (array[: 32 * BATCHES] for array in models.TABULAR.data(BATCHES))
reads = 0


def load(index: int) -> tuple[np.ndarray, np.ndarray]:
    global reads
    reads += 1
    time.sleep(SECONDS_A_BATCH)
    return X[32 * index : 32 * index + 32], Y[32 * index : 32 * index + 32]


class Slow(keras.utils.PyDataset):
    def __len__(self) -> int:
        return BATCHES

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return load(index)


def pipeline() -> tf.data.Dataset:
    def loaded(index: tf.Tensor) -> tuple[tf.Tensor, ...]:
        parts = tf.numpy_function(load, [index], [X.dtype, Y.dtype])
        return tuple(map(tf.ensure_shape, parts, [X[:32].shape, Y[:32].shape]))

    return tf.data.Dataset.range(BATCHES).shuffle(BATCHES).map(loaded).prefetch(2)


def generator_function() -> Callable:
    rng = np.random.default_rng(0)

    def batches():
        yield from map(load, rng.permutation(BATCHES))

    return batches


def train(make: Callable, epochs: int, checkpoint: kerasloop.Checkpoint | None) -> tuple:
    """Returns the weights, and the batches and seconds before the call's first epoch."""
    global reads
    keras.utils.set_random_seed(0)
    model, before, reads = models.TABULAR.model(mixed=True), [], 0
    note = keras.callbacks.LambdaCallback(lambda *_: before.append((reads, time.perf_counter())))
    started = time.perf_counter()
    model.fit_custom(make(), epochs=epochs, checkpoint=checkpoint, callbacks=[note], verbose=0)
    return model.get_weights(), before[0][0], before[0][1] - started


def measure() -> None:
    table(f"{BATCHES} batches a pass", "`replay`", "batches read", "seconds", "the same bits")
    sources = {"`PyDataset`": Slow, "shuffled `tf.data`": pipeline}
    for name, make in (sources | {"generator function": generator_function}).items():
        unbroken, *_ = train(make, EPOCHS + 1, None)
        with tempfile.TemporaryDirectory() as folder:
            train(make, EPOCHS, kerasloop.Checkpoint(f"{folder}/auto"))
            shutil.copytree(f"{folder}/auto", f"{folder}/all")
            for replay in ("auto", "all"):
                checkpoint = kerasloop.Checkpoint(f"{folder}/{replay}", replay=replay)
                weights, count, seconds = train(make, EPOCHS + 1, checkpoint)
                is_same = all(map(np.array_equal, weights, unbroken))
                row(name, f'`"{replay}"`', count, f"{seconds:.1f}", "yes" if is_same else "no")
