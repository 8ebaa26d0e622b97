"""The check of the validation sets before the first step."""

import random

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    EAGER,
    ENGINES,
    Calls,
    assert_close,
    only_on,
    portable,
    regression,
    seed_everything,
    two_layers,
)
from keras import layers, ops

import kerasloop

X, Y = regression()
WIDE = np.tile(Y, 2)


def refusal(model, *data, **options):
    calls = Calls()
    with pytest.raises(ValueError, match="The model cannot take the validation") as error:
        model.fit_custom(*data, callbacks=[calls], verbose=0, **options)
    assert int(model.optimizer.iterations) == 0
    assert [name for name, *_ in calls.calls if name.startswith("test")] == []
    return str(error.value)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_set_of_other_shapes_is_refused_by_name_and_the_model_stays_usable(engine):
    model, sets = two_layers(metrics=["mae"]), {"good": (X, Y), "bad": (X[:8, :2], Y[:8])}
    assert refusal(model, X, Y, validation_data=sets, engine=engine).startswith(
        "The model cannot take the validation set 'bad', whose batches are x: float32[8, 2], y: "
        "float32[8, 1]. Those of the training data are x: float32[24, 3], y: float32[24, 1].\n"
    )
    options = {"validation_data": (X, Y), "shuffle": False, "engine": engine, "verbose": 0}
    assert_close(*(one.fit_custom(X, Y, **options) for one in (model, two_layers(metrics=["mae"]))))


@pytest.mark.parametrize("held", [(X,), (X, np.tile(Y, 3)), (X, WIDE, X)])
def test_so_are_missing_targets_and_wrong_targets_or_weights(held):
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(2)]))
    model.compile("sgd", "mse")
    refusal(model, X, WIDE, validation_data=held)


@only_on("tensorflow", "jax")  # Only a trace takes zeros for any values.
def test_a_dataset_is_judged_by_its_spec_and_not_read():
    tf, opened = pytest.importorskip("tensorflow"), []
    specs = tf.TensorSpec((None, 5)), tf.TensorSpec((None, 1))
    lazy = tf.data.Dataset.from_generator(lambda: opened.append(1), output_signature=specs)
    assert "x: float32[24, 5], y: float32[24, 1]" in refusal(
        two_layers(), X, Y, validation_data=lazy
    )
    unbatched = tf.data.Dataset.from_tensor_slices((X, Y))
    refusal(two_layers(), X, Y, validation_data=unbatched)
    assert opened == []


class Noise(layers.Layer):
    """Draws from the global generators, in validation too."""

    def call(self, x):
        return x + keras.random.normal(()) * random.random() if BACKEND != "jax" else x

    def compute_output_shape(self, shape):
        return shape


def sequence_model():
    seed_everything()
    stack = [keras.Input((None, 1)), Noise(), layers.Dropout(0.2), layers.Dense(1)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("sgd", "mse", metrics=["mae"])
    return model


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_set_that_differs_and_suits_changes_no_number(engine):
    short, long, found = X[..., None], np.tile(X, 2)[..., None], []
    for held in [(long, long), lambda: [(long, long)]]:  # A function cannot be checked.
        model, options = sequence_model(), {"shuffle": False, "engine": engine, "verbose": 0}
        found += [[model.fit_custom(short, short, validation_data=held, **options), model]]
    assert_close(*found, tolerance=0)


def test_a_length_that_is_not_known_is_not_held_against_a_dataset():
    tf, long = pytest.importorskip("tensorflow"), np.tile(X, 2)[..., None]
    specs = tf.TensorSpec((None, None, 1)), tf.TensorSpec((None, 6, 1))
    held = tf.data.Dataset.from_generator(lambda: [(long, long)], output_signature=specs)
    history = sequence_model().fit_custom(X[..., None], X[..., None], validation_data=held, **EAGER)
    assert "val_loss" in history.history


def test_python_that_refuses_zeros_or_keeps_what_it_sees_is_no_obstacle():
    def picky(y, y_pred):
        if not ops.any(y != 0):
            raise ValueError("All targets are 0.")
        return (y - y_pred) ** 2

    @portable
    def test_step(_, data):
        seen.append(float(ops.sum(data[1])))
        return {}

    seen, ones = [], np.ones((4, 2), "float32")
    if BACKEND != "jax":  # Keras traces a loss there to build it.
        two_layers(loss=picky).fit_custom(X, Y, validation_data=(X[:4], ones), **EAGER)
    model = two_layers()
    vars(model)["test_step"] = test_step.__get__(model)
    model.fit_custom(X, Y, validation_data=(X[:4], ones), **EAGER)
    assert seen == [8]
