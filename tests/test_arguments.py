"""Wrong arguments, which are refused early and by name."""

import itertools
import re

import keras
import numpy as np
import pytest
from helpers import Tape, assert_close, batches_of, counting, regression, two_layers, values

import kerasloop

X, Y = regression()
SETS = {"a": (X, Y), "b": (X, Y)}


class Repeating(keras.utils.PyDataset):
    def __init__(self, length):
        super().__init__()
        self.length = length

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        return X, Y


ENDLESS = Repeating(None)


@pytest.fixture(scope="module")
def model():
    return two_layers()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("epochs", -1),
        ("epochs", "3"),
        ("epochs", True),
        ("verbose", "loud"),
        ("callbacks", "bar"),
        ("validation_split", 1.5),
        ("validation_split", 0.999),
        ("shuffle", "yes"),
        ("class_weight", [1, 2]),
        ("class_weight", {"cat": 2}),
        ("initial_epoch", -2),
        ("steps_per_epoch", 0),
        ("validation_steps", -2),
        ("validation_batch_size", "big"),
        ("validation_freq", 0),
        ("max_steps", 0),
        ("max_time", float("nan")),
        ("max_time", "1h"),
        ("checkpoint", True),
        ("engine", "fast"),
        ("max_block_steps", 0),
        ("x", "data.csv"),
    ],
)
def test_a_wrong_argument_is_named_with_what_was_expected_and_what_came(model, name, value):
    before = values(model.weights)
    pattern = rf"`{name}` must be .+\. Received: {name}={re.escape(repr(value))}"
    with pytest.raises((TypeError, ValueError), match=pattern):
        model.fit_custom(**{"x": X, "y": Y, name: value})
    assert_close(values(model.weights), before, tolerance=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:5]}, r"the training data .* same number of rows.*\(24, 3\), \(5, 1\)"),
        ({"validation_data": {"bad": (X, Y[:5])}}, "the validation set 'bad' .* same number"),
        ({"x": X[:0], "y": Y[:0]}, "the training data: it is empty"),
        ({"x": iter([]), "y": None}, "the training data: it is empty"),
        ({"x": Repeating(0), "y": None}, "the training data: it is empty"),
        ({"validation_data": {"none": (X[:0], Y[:0])}}, "set 'none': it is empty"),
        ({"x": ENDLESS}, "`y` must be None"),
        ({"x": ENDLESS, "y": None}, "endless, so `steps_per_epoch`"),
        ({"x": itertools.cycle([(X, Y)]), "y": None}, "endless, so `steps_per_epoch`"),
        ({"validation_data": {"ever": ENDLESS}}, "`validation_steps` .* 'ever'"),
        ({"x": ENDLESS, "y": None, "validation_split": 0.2}, "`validation_split` needs arrays"),
        ({"validation_data": SETS, "validation_steps": {"c": 1}}, "steps.*'a', 'b'. Received: 'c'"),
        ({"validation_data": (X, Y), "validation_freq": {"a": 1}}, "`validation_freq` must name"),
        ({"validation_data": {"a": (X, Y), "b": X}}, "the sets 'a' and the arrays 'b'"),
        ({"validation_data": {3: (X, Y)}}, "printable strings"),
        ({"class_weight": {0: 1}, "sample_weight": Y}, "received both"),
        ({"x": batches_of(X, Y), "y": None}, "lambda: batches"),
        ({"x": batches_of(X, Y, 5), "y": None}, "lambda: batches"),
        ({"validation_data": batches_of(X, Y)}, "lambda: batches"),
        ({"x": lambda: (X, Y), "y": None}, "must return an iterator or a list of batches"),
        ({"x": np.array([1, "a"], object)}, "the training data: .* int, str"),
        ({"x": iter([1, 2]), "y": None}, "batch 0 of the training data has none"),
    ],
)
def test_wrong_data_is_refused_before_any_weight_moves(model, arguments, message):
    before = values(model.weights)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit_custom(**{"x": X, "y": Y, "verbose": 0, **arguments})
    assert_close(values(model.weights), before, tolerance=0)


def test_other_public_arguments():
    for make, name in [
        (lambda: kerasloop.mix_in(keras.Sequential), "model"),
        (lambda: kerasloop.Checkpoint("a", every_steps=0), "every_steps"),
        (lambda: kerasloop.Checkpoint("a", every_seconds=-1), "every_seconds"),
        (lambda: kerasloop.Checkpoint("a", keep=0), "keep"),
        (lambda: kerasloop.Checkpoint("a", replay=True), "replay"),
        (lambda: kerasloop.Checkpoint("gs://bucket/run"), "directory"),
        (lambda: kerasloop.Update("adamant"), "optimizer"),
        (lambda: kerasloop.Update("adam", every=0), "every"),
        (lambda: kerasloop.Update("adam", repeat=1.5), "repeat"),
        (lambda: kerasloop.Update("adam", loss=keras.losses.Huber()), "loss"),
        (lambda: kerasloop.callbacks.ForOptimizer("a", print), "callback"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"`{name}` must be .* Received"):
            make()
    with pytest.raises(ValueError, match=r"call `compile\(\)`"):
        kerasloop.mix_in(keras.Sequential()).fit_custom(X, Y)


def test_whole_numbers_as_people_compute_them():
    model = Tape()
    model.fit_custom(counting(), steps_per_epoch=np.ceil(2.5), epochs=np.int64(2), verbose=False)
    assert model.trained() == list(range(6))
