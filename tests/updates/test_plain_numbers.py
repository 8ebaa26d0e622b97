"""Python numbers on a model with an `Update` loss."""

import keras
import numpy as np
import pytest
from helpers import BLOCKWISE, EAGER, ENGINES, assert_close, only_on, values
from keras.optimizers import SGD

import kerasloop
from kerasloop import Update

X = np.ones((2, 1))


class Weighted(kerasloop.CustomFitModel, keras.Model):
    beta = 0.0

    def __init__(self, loss="falling"):
        super().__init__()
        self.w, self.factors, self.step = self.add_weight((), "zeros"), {"w": 1.0}, 0
        self.compile({"w": Update(SGD(1.0), loss=loss)})

    def falling(self, data, training):
        vars(self).setdefault("calls", set()).add(object())
        return -self.beta * self.factors["w"] * self.w

    def counting(self, data, training):
        self.step += 1
        return -self.step * self.w


def each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: action(epoch))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_number_that_a_callback_sets_takes_effect(engine):
    model, options = Weighted(), {"engine": engine, "verbose": 0}
    raiser = each_epoch(lambda epoch: setattr(model, "beta", epoch / 2))
    history = model.fit_custom(X, None, 1, 3, callbacks=[raiser], validation_data=(X,), **options)
    assert_close([values(model.weights), history.history["val_loss"]], [[3], [0, -0.5, -3]])
    model.factors["w"] = 2.0
    model.fit_custom(X, batch_size=1, **options)
    assert values(model.weights) == [7]


@only_on("tensorflow", "jax")
def test_a_number_that_stays_causes_no_trace():
    model = Weighted()
    model.fit_custom(X, verbose=0)
    calls = len(model.calls)
    same = each_epoch(lambda _: setattr(model, "beta", 0.0))
    for count in (1, 0):  # The first time, the class's number becomes the model's own.
        model.fit_custom(X, epochs=3, callbacks=[same], verbose=0)
        assert len(model.calls) - calls <= count
        calls = len(model.calls)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("how", [*BLOCKWISE, "fit"])
def test_a_loss_that_changes_one_under_a_trace_is_refused(how):
    model = Weighted("counting")
    train, options = (model.fit, {}) if how == "fit" else (model.fit_custom, {"engine": how})
    with pytest.raises(ValueError, match=r"plain number `step`.*`keras.Variable`"):
        train(X, verbose=0, **options)


def test_without_a_trace_it_counts_the_steps_also_across_a_resume(tmp_path):
    for epochs in (1, 2):
        model = Weighted("counting")
        model.fit_custom(X, batch_size=1, epochs=epochs, checkpoint=tmp_path, **EAGER)
    assert (model.step, values(model.weights)) == (4, [1 + 2 + 3 + 4])
