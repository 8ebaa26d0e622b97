"""The warning for the first loss that is not finite."""

import keras
import numpy as np
import pytest
from helpers import (
    AUTO_ENGINE,
    EAGER,
    ENGINES,
    Tape,
    after_step,
    numbered,
    regression,
    two_layers,
    user_warnings,
)
from keras import layers, ops

import kerasloop

X, Y = regression(40)


def warning_of(model, *data, **options):
    with user_warnings() as warned:
        model.fit_custom(*data, **{"batch_size": 4, "shuffle": False, "verbose": 0} | options)
    (warning,) = warned
    return warning


@pytest.mark.parametrize("engine", ENGINES)
def test_a_bad_batch_is_named_once_with_its_input(engine):
    x = X.copy()
    x[30, 2] = x[35, 0] = np.nan
    assert warning_of(two_layers(), x, Y, epochs=2, engine=engine) == (
        "The loss is not finite at batch 7 of epoch 1. That batch holds NaN in x at [2, 2]."
    )


def test_each_bad_array_of_a_nested_batch_is_named():
    inputs = {name: keras.Input((3,), name=name) for name in ("width", "age")}
    model = kerasloop.mix_in(keras.Model(inputs, layers.Dense(1)(layers.add([*inputs.values()]))))
    model.compile("sgd", "mse")
    age, y = X.copy(), Y.copy()
    age[5, 1], y[6] = -np.inf, np.nan
    warning = warning_of(model, {"width": X, "age": age}, y, max_steps=2, **EAGER)
    assert warning.endswith("holds infinity in x['age'] at [1, 1], and NaN in y at [2, 0].")


def test_with_sound_data_the_loss_itself_is_suspected():
    model = two_layers(loss=lambda y, y_pred: ops.log(y_pred + 100 + y))
    y = Y.copy()
    y[1] = -1000
    warning = warning_of(model, X, y, max_steps=1, **EAGER)
    assert "That batch is finite. Look for a rate that is too high, or for a log" in warning


def test_one_bad_loss_inside_a_block_is_seen_in_a_later_epoch():
    batches = (numbered(np.inf if index == 25 else index) for index in range(40))
    warning = warning_of(Tape(), batches, steps_per_epoch=20, epochs=2, engine=AUTO_ENGINE)
    assert warning.startswith("The loss is not finite at batch 5 of epoch 2. That batch holds inf")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("logs_of", "warnings"),
    [
        pytest.param(lambda loss: {}, 0, id="nothing"),
        pytest.param(lambda loss: {"error": loss}, 0, id="another key"),
        pytest.param(lambda loss: {"loss": ops.cast(loss > 0, "int32")}, 0, id="integer"),
        pytest.param(lambda loss: {"loss": ops.cast(loss, "bfloat16")}, 1, id="bfloat16"),
        pytest.param(lambda loss: {"loss": ops.stack([loss, loss])}, 1, id="vector"),
    ],
)
def test_a_step_may_log_its_loss_in_any_form_or_not_at_all(logs_of, warnings, engine):
    class Logging(Tape):
        def step(self, data):
            return logs_of(super().step(data)["loss"])

    model, batches = Logging(), (numbered(np.inf if index == 7 else index) for index in range(12))
    with user_warnings() as warned:
        model.fit_custom(batches, verbose=0, engine=engine)
    assert int(model.count) == 12
    expected = ["The loss is not finite at batch 7 of epoch 1"] * warnings
    assert [warning.partition(".")[0] for warning in warned] == expected


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("loss", "callbacks"), [(None, [keras.callbacks.TerminateOnNaN()]), ([1.0, 2.0], [])]
)
def test_a_loss_that_is_no_tensor_stops_nothing(loss, callbacks, engine):
    class Logging(Tape):
        def step(self, data):
            return super().step(data) | {"loss": loss}

    model = Logging()
    model.fit_custom(map(numbered, range(5)), callbacks=callbacks, verbose=0, engine=engine)
    assert model.trained() == [0, 1, 2, 3, 4]


def test_a_resume_does_not_blame_a_good_batch_for_the_epochs_mean(tmp_path, clock):
    def train():
        y = Y.copy()
        y[5] = np.inf
        model = two_layers(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
        options = {"callbacks": [after_step(lambda _: clock.sleep(1))], "checkpoint": tmp_path}
        with user_warnings() as warned:
            model.fit_custom(X, y, 4, shuffle=False, max_time=3.5, verbose=0, **options)
        return len(warned)

    assert [train(), train()] == [1, 0]
