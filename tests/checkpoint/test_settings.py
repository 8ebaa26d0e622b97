"""A script that is edited between a run and its resume."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    EAGER,
    Kill,
    assert_close,
    needs_keras,
    raising,
    regression,
    two_layers,
    user_warnings,
)
from keras import metrics
from keras.optimizers import SGD, Adam

from kerasloop import Checkpoint, Update

X, Y = regression(8)


def train(model, folder, epochs, x=X, y=Y, **options):
    with user_warnings() as warned:
        history = model.fit_custom(x, y, epochs=epochs, checkpoint=folder, **EAGER | options)
    return history.history, warned


def rates(model, folder, epochs, *callbacks, key="learning_rate"):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    history, warned = train(model, folder, epochs, callbacks=[halving, *callbacks])
    assert warned == []
    return history[key]


def test_an_edited_rate_is_taken_once_and_otherwise_the_saved_one_goes_on(tmp_path):
    for epochs, rate in enumerate([0.1, 0.1, 0.001, 0.001, 0.1], start=1):
        found = rates(two_layers(optimizer=SGD(rate)), tmp_path, epochs)
    assert_close(found, [0.05, 0.025, 0.0005, 0.00025, 0.05], tolerance=1e-7)


def scaled(rate):
    return keras.optimizers.LossScaleOptimizer(SGD(rate))


def mapped(rate):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(SGD(rate)))


def grouped(rate):
    return {"body": "adam", "head": SGD(rate)}


@pytest.mark.parametrize("make", [scaled, grouped, pytest.param(mapped, marks=needs_keras("3.15"))])
def test_the_rate_of_an_inner_optimizer_is_taken_and_the_call_says_so(tmp_path, capsys, make):
    kernels = []
    for epochs, rate in [(1, 0.1), (2, 0.0)]:
        model = two_layers(optimizer=make(rate))
        train(model, tmp_path, epochs, verbose=2)
        kernels.append(model.weights[2].numpy())
    assert_close(*kernels, tolerance=0)
    assert capsys.readouterr().out.count("is now 0, as the script says") == 1


def test_a_rate_that_a_callback_left_on_the_same_model_is_no_edit(tmp_path):
    model = two_layers(optimizer=SGD(0.8))
    rates(model, tmp_path, 1)
    with pytest.raises(Kill):  # With a rate that was lowered after the last save.
        rates(model, tmp_path, 3, raising(Kill, 2))
    rates(model, tmp_path, 3)
    assert_close(rates(two_layers(optimizer=SGD(0.8)), tmp_path, 4), [0.4, 0.2, 0.1, 0.05])
    model.optimizer.learning_rate = 0.02
    assert_close(rates(model, tmp_path, 5)[-1], 0.01)


def weighted(factor):
    return lambda y, y_pred: factor * (y_pred - y) ** 2


def every(steps):
    return {"default": Update("sgd", every=steps)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({"optimizer": Adam}, {"optimizer": lambda: Adam(beta_1=0.5)}, "was 0.9 and is now 0.5"),
        ({}, {"optimizer": lambda: SGD(clipnorm=1.0, weight_decay=0.1)}, "`clipnorm`"),
        ({"optimizer": lambda: every(1)}, {"optimizer": lambda: every(2)}, "`every`"),
        ({}, {"loss": "mae"}, "was mean_squared_error and is now mean_absolute_error"),
        ({"loss": keras.losses.Huber(1.0)}, {"loss": keras.losses.Huber(2.0)}, "delta: 2.0"),
        ({"loss": weighted(1)}, {"loss": weighted(2)}, "the loss was"),
        ({"loss": lambda a, b: a - b}, {"loss": lambda a, b: b - a}, "the loss was"),
        ({}, {"loss_weights": [2.0]}, "`loss_weights`"),
        ({}, {"loss": "mean_squared_error"}, None),
        ({"loss": weighted(2)}, {"loss": weighted(2)}, None),
        ({"loss": keras.losses.Huber(2.0)}, {"loss": keras.losses.Huber(2.0)}, None),
    ],
)
def test_another_option_or_loss_gets_one_warning(tmp_path, before, after, words):
    found = []
    for epochs, options in enumerate([before, after, after], start=1):
        model = two_layers(**options | {"optimizer": options.get("optimizer", SGD)()})
        found.append([words in text for text in train(model, tmp_path, epochs)[1]])
    assert found == [[], [True] if words else [], []]


def with_one_change(array):
    changed = array.copy()
    changed[len(array) * 2 // 3] += 1
    return changed


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": with_one_change(Y)}, "the training data has other contents"),
        ({"x": pd.DataFrame(with_one_change(X))}, "the training data has other contents"),
        ({"sample_weight": np.arange(8.0)}, "the training data has other contents"),
        ({"validation_data": {"a": (X, -Y)}}, "the validation set 'a' has other contents"),
        ({"x": pd.DataFrame(X.astype("float64"))}, None),
    ],
)
def test_arrays_with_other_contents_get_one_warning(tmp_path, changes, words):
    options = {"validation_data": {"a": (X, Y)}}
    train(two_layers(), tmp_path, 1, **options)
    _, warned = train(two_layers(), tmp_path, 2, **options | changes)
    assert [words in text for text in warned] == ([True] if words else [])


def numbered_by_keras():
    return [metrics.MeanMetricWrapper(keras.losses.huber), metrics.RootMeanSquaredError(name=None)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: ["mae", "mape"], lambda: ["mape", "mae"]),
        (lambda: ["mape", "msle", "mae"], lambda: ["mae"]),
        (numbered_by_keras, numbered_by_keras),
    ],
)
def test_metrics_are_matched_by_name_inside_an_epoch(tmp_path, before, after):
    def call(listed, checkpoint, *callbacks):
        model = two_layers(metrics=listed(), weighted_metrics=["mse"])
        history, _ = train(model, checkpoint, 1, batch_size=2, callbacks=callbacks)
        return [history[key] for key in sorted(history)]

    with pytest.raises(Kill):
        call(before, Checkpoint(tmp_path, every_steps=2), raising(Kill, 3))
    assert call(after, tmp_path) == call(after, None)
