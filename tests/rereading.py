"""Sources that count how much of them a resume reads again."""

import keras
import numpy as np
from helpers import EAGER, Tape, numbered, user_warnings

ROWS = np.arange(10.0)[:, None]


class Reads:
    """Counts the batches that are read, each of which takes `seconds`."""

    def __init__(self, clock, seconds):
        self.clock, self.seconds, self.count = clock, seconds, 0

    def __call__(self, value):
        self.count += 1
        self.clock.sleep(self.seconds)
        return value


class Augmenting(keras.utils.PyDataset):
    def __init__(self, read):
        super().__init__()
        self.read, self.order = read, np.arange(5)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.read(numbered(100 * self.order[index] + np.random.randint(100)))

    def on_epoch_end(self):
        self.order = np.random.permutation(5)


def train(make, read, checkpoint, **options):
    keras.utils.set_random_seed(0)
    model, read.count = Tape(), 0
    with user_warnings() as warned:
        history = model.fit_custom(make(read), checkpoint=checkpoint, **EAGER | options)
    return model.trained(), history.history, warned
