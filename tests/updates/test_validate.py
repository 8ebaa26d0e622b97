"""Updates whose loss is left out of `test_step`."""

import keras
import numpy as np
import pytest
from helpers import EAGER, ENGINES, FIT_ENGINE, Calls, assert_close, regression, user_warnings
from keras import layers, ops
from keras.optimizers import SGD

import kerasloop
from kerasloop import Update

X, Y = regression(8)
TRAINING = {"labelled": (X, Y), "unlabelled": -X}  # No validation set looks like this.


class Semi(kerasloop.CustomFitModel, keras.Model):
    """It is built by its first step. Its `projector` serves training alone."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.projector = layers.Dense(2), layers.Dense(1), layers.Dense(1)
        self.mae = keras.metrics.Mean(name="mae")  # Named like a compiled metric.

    def call(self, x):
        return self.head(self.body(x))

    def unsupervised(self, data, training):
        self.mae.update_state(7.0)
        loss = ops.mean(self.projector(self.body(data["unlabelled"])) ** 2)
        return {"default": loss + 0 * ops.mean(self(data["labelled"][0])), "extra": 3}

    def supervised(self, data, training):
        x, y = data["labelled"] if training else data
        return ops.mean((self(x) - y) ** 2)


def semi(**options):
    model = Semi()
    model.compile({"default": Update(SGD(0.01), loss="unsupervised", validate=False)}, **options)
    return model


def errors(model):
    error = model.predict_on_batch(X) - Y
    return np.mean(error**2), np.mean(abs(error))


@pytest.mark.parametrize("how", [*ENGINES, "fit"])
def test_with_no_loss_left_validation_uses_the_compiled_loss_and_metrics(how):
    model, calls = semi(loss="mse", metrics=["mae", "mse"]), Calls()
    train, engine = (model.fit, {}) if how == "fit" else (model.fit_custom, {"engine": how})
    with user_warnings() as warned:
        logs = train(
            TRAINING, epochs=2, validation_data=(X, Y), callbacks=[calls], verbose=0, **engine
        ).history
    mse, mae = errors(model)
    expected = {"loss": mse, "mae": mae, "mse": mse}
    trained = {"loss": logs["default_loss"][1], "mae": 7, "extra": 3}
    trained["default_loss"] = trained["loss"]
    last = {key: values[1] for key, values in logs.items()}
    assert_close(last, trained | {f"val_{key}": value for key, value in expected.items()})
    assert_close(calls.of("train_batch_end")[-1][1], trained)
    assert_close(calls.of("test_batch_end")[-1][1], expected)
    assert_close(model.evaluate(X, Y, return_dict=True, verbose=0), expected)
    assert_close(model.test_on_batch(X, Y, return_dict=True), expected)
    assert warned == []


@pytest.mark.parametrize("method", ["evaluate", "evaluate_custom"])
def test_the_other_losses_are_validated_even_before_any_training(method):
    model = Semi()
    hidden = Update(SGD(0.01), loss="unsupervised", validate=False)
    model.compile({"default": hidden, "head": Update(SGD(0.01), loss="supervised")})
    options = {"verbose": 0} | ({"return_dict": True} if method == "evaluate" else {})
    found = getattr(model, method)(X, Y, **options)
    assert_close(found, dict.fromkeys(["loss", "head_loss"], errors(model)[0]))
    logs = model.fit_custom(TRAINING, validation_data=(X, Y), engine=FIT_ENGINE, verbose=0).history
    assert_close(logs["loss"], [logs["default_loss"][0] + logs["head_loss"][0]])
    found = {key[4:]: value for key, (value,) in logs.items() if key.startswith("val_")}
    assert_close(found, dict.fromkeys(["loss", "head_loss"], errors(model)[0]))


def test_a_compiled_loss_may_be_left_out_too():
    def size(model, data, training):
        return ops.mean(model(data[0]) ** 2)

    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(1, name="head")]))
    updates = {"head": Update("sgd", validate=False), "size": Update("sgd", "head", size)}
    model.compile(updates, "mse", metrics=["mae"])
    logs = model.fit_custom(X, Y, validation_data=(X, Y), **EAGER).history
    assert sorted(logs) == ["loss", "mae", "size_loss", "val_loss", "val_size_loss"]
    assert_close(logs["val_loss"], [np.mean(model.predict_on_batch(X) ** 2)])


def test_compiled_metrics_need_no_compiled_loss():
    model = semi(metrics=["mse"])
    logs = model.fit_custom(TRAINING, validation_data=(X, Y), verbose=0).history
    assert_close({k: v for k, v in logs.items() if "val" in k}, {"val_mse": [errors(model)[0]]})


def test_a_test_step_of_the_users_logs_nothing_of_training():
    class Own(Semi):
        def test_step(self, *arguments):
            return keras.Model.test_step(self, *arguments)

    model = Own()
    model.compile({"default": Update(SGD(0.01), loss="unsupervised", validate=False)}, "mse")
    logs = model.fit_custom(TRAINING, validation_data=(X, Y), verbose=0).history
    assert not {"val_default_loss", "val_extra"} & logs.keys()
    assert_close(logs["val_loss"], [errors(model)[0]])


def test_having_nothing_to_validate_is_an_error_before_training():
    model = semi()
    with pytest.raises(ValueError, match="every update has `validate=False`"):
        model.fit_custom(TRAINING, validation_data=(X, Y))
    assert int(model.optimizer.iterations) == 0
    with pytest.raises(ValueError, match="every update has `validate=False`"):
        model.evaluate(X, Y, verbose=0)


def test_an_edit_of_it_is_noticed_at_a_resume(tmp_path):
    model = semi()
    model.fit_custom(TRAINING, checkpoint=tmp_path, **EAGER)
    model.compile({"default": Update(SGD(0.01), loss="unsupervised")})
    with pytest.warns(
        UserWarning, match="`validate` of the update 'default' was False .* now True"
    ):
        model.fit_custom(TRAINING, epochs=2, checkpoint=tmp_path, **EAGER)


def test_a_callback_that_evaluates_changes_no_log():
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = semi(loss="mse", metrics=["mse"])
        for callback in callbacks:
            callback.on_train_batch_end = lambda *_, **__: model.evaluate_custom(X, Y, verbose=0)
        return model.fit_custom(TRAINING, batch_size=4, callbacks=list(callbacks), verbose=0)

    assert_close(train(keras.callbacks.Callback()), train())
