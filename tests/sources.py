"""Sources of each kind, whose batches hold their own index."""

import functools
import importlib.util

import keras
import numpy as np
import pytest
from helpers import counting, numbered


class Numbered(keras.utils.PyDataset):
    def __init__(self, length, **options):
        super().__init__(**options)
        self.length, self.events = length, []

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        return numbered(index)

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


class Iterable:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return counting(self.length)


def arrays(length):
    return np.repeat(np.arange(length, dtype="float32"), 2)[:, None]


@functools.cache
def dataset(length):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((arrays(length), arrays(length))).batch(2)


SOURCES = {
    "arrays": arrays,
    "pydataset": Numbered,
    "iterable": Iterable,
    "function": lambda length: lambda: counting(length),
    "generator": counting,
    "map": lambda length: map(numbered, range(length)),
}
if importlib.util.find_spec("tensorflow"):
    SOURCES["dataset"] = dataset
    SOURCES["filtered"] = functools.cache(lambda n: dataset(n).filter(lambda x, y: True))
ONE_SHOT = ("generator", "map")


class StopAt(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.left = step

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        self.model.stop_training = self.left <= 0
