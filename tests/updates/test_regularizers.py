"""The regularizers of an update's variables, beside values worked out on paper."""

import keras
import numpy as np
import pytest
from helpers import EAGER, ENGINES, assert_close, values
from keras import ops
from keras.optimizers import SGD

import kerasloop
from kerasloop import Update

X = np.ones((2, 1))


def with_weights_of_one(*names):
    """Each has the penalty 0.5, and so the gradient 1."""
    model = kerasloop.mix_in(keras.Model())
    for name in names:
        setattr(model, name, model.add_weight((), "ones", regularizer=keras.regularizers.L2(0.5)))
    return model


def flat(model):
    return 0 * sum(weight * 1 for weight in model.weights)


@pytest.mark.parametrize("how", [*ENGINES, "fit"])
@pytest.mark.parametrize("adds", [False, True])
def test_they_count_once_whether_or_not_the_loss_adds_them(how, adds):
    model = with_weights_of_one("w")
    update = Update(SGD(0.1), loss=lambda m, *_: flat(m) + (sum(m.losses) if adds else 0))
    model.compile({"w": update})
    train, options = (model.fit, {}) if how == "fit" else (model.fit_custom, {"engine": how})
    logs = train(X, validation_data=(X,), verbose=0, **options).history
    assert_close([values(model.weights), logs["loss"], logs["val_loss"]], [[0.9], [0.5], [0.405]])


def test_a_loss_that_only_logs_them_gets_their_value_and_still_trains_on_them():
    model = with_weights_of_one("w")
    model.compile({"w": Update(SGD(0.1), loss=lambda m, *_: {"w": flat(m), "l2": sum(m.losses)})})
    logs = model.fit_custom(X, **EAGER).history
    assert_close([values(model.weights), logs["l2"]], [[0.9], [0.5]])


@pytest.mark.parametrize("shares", [False, True])
def test_each_update_has_those_of_its_own_variables(shares):
    def one(model, *_):
        return flat(model)

    def other(model, *_):
        return flat(model) + ops.zeros(())

    model = with_weights_of_one("a", "b")
    model.compile(
        {"a": Update(SGD(0.1), loss=one), "b": Update(SGD(0.2), loss=one if shares else other)}
    )
    logs = model.fit_custom(X, **EAGER).history
    assert_close([values(model.weights), logs["loss"]], [[0.9, 0.8], [1]])
    assert_close(logs["a_loss"], [1 if shares else 0.5])
