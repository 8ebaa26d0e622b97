"""The plain attributes of callbacks and of the model come back."""

import collections

import keras
import numpy as np
import pytest
import runs
from helpers import EAGER, ROOT, regression, two_layers

X, Y = regression(12)


class Decaying(keras.callbacks.Callback):
    n = 0

    def __init__(self, start=0.01):
        super().__init__()
        self.start = start

    def on_epoch_end(self, epoch, logs=None):
        self.n += 1
        self.model.optimizer.learning_rate = self.start / self.n


def train(folder, callback, **options):
    """An epoch has 3 batches."""
    model = two_layers()
    history = model.fit_custom(X, Y, 4, callbacks=[callback], checkpoint=folder, **options, **EAGER)
    return runs.outcome(model, history)


@pytest.mark.parametrize("first", [{"epochs": 2}, {"max_steps": 2}, {"max_steps": 4}])
@pytest.mark.parametrize("is_same", [False, True], ids=["a new callback", "the same one"])
def test_a_count_goes_on(tmp_path, first, is_same):
    train(tmp_path, callback := Decaying(), **first)
    resumed = train(tmp_path, callback if is_same else Decaying(), epochs=4)
    assert resumed == train(None, Decaying(), epochs=4)


def test_what_the_run_never_changed_is_left_to_the_script(tmp_path):
    train(tmp_path, Decaying(0.01), epochs=2)
    train(tmp_path, edited := Decaying(0.5), epochs=3)
    assert (edited.n, edited.start) == (3, 0.5)


class Hoarding(keras.callbacks.CSVLogger):
    def __init__(self, folder, shared):
        super().__init__(folder / "log.csv")
        self.shared, self.sums, self.text = shared, np.zeros(2), ""
        self.mixed = {"path": ROOT, "recent": collections.deque(maxlen=2)}
        self.variables = [keras.Variable(0.0)]

    def on_train_begin(self, logs=None):
        super().on_train_begin(logs)
        self.total = self.params["epochs"]

    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)
        self.shared.append(epoch)
        self.sums += epoch
        self.text += str(epoch)
        self.mixed["recent"].append(epoch)
        self.variables[0].assign_add(1)


def test_containers_and_arrays_are_filled_in_place_and_other_objects_are_left_alone(tmp_path):
    train(tmp_path, Hoarding(tmp_path, []), epochs=3)
    callback = Hoarding(tmp_path, shared := [])
    sums, (variable,) = callback.sums, callback.variables
    train(tmp_path, callback, epochs=4)
    assert (shared, sums.tolist(), callback.text) == ([0, 1, 2, 3], [6, 6], "0123")
    assert callback.mixed == {"path": ROOT, "recent": collections.deque([2, 3])}
    assert (callback.total, callback.variables[0] is variable) == (4, True)
    assert [line[0] for line in (tmp_path / "log.csv").read_text().splitlines()] == list("e0123")


def test_a_plain_number_of_the_model_comes_back(tmp_path):
    runs.annealed(tmp_path, max_steps=4)
    assert runs.annealed(tmp_path, epochs=3) == runs.annealed(None, epochs=3)
