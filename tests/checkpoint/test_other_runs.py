"""A folder never passes one run off as another."""

import keras
import pytest
import runs
from helpers import (
    EAGER,
    Listed,
    assert_close,
    batches_of,
    constant_model,
    regression,
    targets,
    user_warnings,
)
from keras import layers
from keras.optimizers import SGD, schedules

import kerasloop

X, Y = regression(8)


def script(folder, epochs=1, rate=0.1, dropout=0.1, hidden=None, y=Y, held=Y, seed=0, **options):
    keras.utils.set_random_seed(seed)
    stack = [layers.Dense(2, name="body"), layers.Dropout(dropout, name="drop"), layers.Dense(1)]
    stack.insert(1, layers.Activation("relu", name="bend") if hidden is None else hidden())
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile(SGD(rate), options.pop("loss", "mse"))
    options |= {"validation_data": Listed(batches_of(X, held)), "checkpoint": folder, **EAGER}
    history = model.fit_custom(Listed(batches_of(X, y)), epochs=epochs, **options)
    return runs.outcome(model, history)


def tanh():
    return layers.Activation("tanh", name="bend")


def scheduler(factor):
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: factor * rate)]


def test_a_finished_run_refuses_another_script_and_names_the_change(tmp_path):
    first = script(tmp_path)
    for change, words in [
        ({"rate": 0.01}, "learning rate of .* was 0.1 and is now 0.01"),
        ({"dropout": 0.5}, "`rate` of the layer 'drop' was 0.1 and is now 0.5"),
        ({"hidden": tanh}, "`activation` of the layer 'bend' was relu and is now tanh"),
        ({"loss": "mae"}, "the loss was mean_squared_error"),
        ({"y": -Y}, "the training data begins with another batch"),
        ({"held": -Y}, "the validation data begins with another batch"),
        ({"steps_per_epoch": 1}, "`steps_per_epoch` was None"),
        ({"callbacks": scheduler(0.5)}, "was no callback and is now LearningRateScheduler"),
    ]:
        with pytest.raises(ValueError, match=words):
            script(tmp_path, **change)
    with pytest.warns(UserWarning, match="This call trains nothing"):
        assert script(tmp_path) == first


@pytest.mark.parametrize(
    "change",
    [
        lambda number: {"rate": schedules.CosineDecay(0.1, 9 * number)},
        lambda number: {"callbacks": scheduler(1 / number)},
        lambda number: {"hidden": lambda: layers.Lambda(lambda x: number * x)},
        lambda number: {"hidden": lambda: layers.Dense(2, kernel_regularizer=f"l{number}")},
    ],
    ids=["schedule", "scheduler", "function", "regularizer"],
)
def test_that_holds_for_what_a_search_may_vary(tmp_path, change):
    script(tmp_path, **change(1))
    with pytest.warns(UserWarning, match="This call trains nothing"):
        script(tmp_path, **change(1))
    with pytest.raises(ValueError, match="is of another script"):
        script(tmp_path, **change(2))


def test_fewer_epochs_than_the_run_has_get_a_warning(tmp_path):
    script(tmp_path, epochs=4)
    with pytest.warns(UserWarning, match="trains nothing.* 4 whole epochs"):
        assert script(tmp_path, epochs=2)["epochs"] == [0, 1, 2, 3]


def test_an_unfinished_run_takes_another_number_and_refuses_another_function(tmp_path):
    script(tmp_path)
    for hidden, words in [(tanh, "'bend' was relu"), (layers.LeakyReLU, "was Activation and is")]:
        with pytest.raises(ValueError, match=words):
            script(tmp_path, epochs=2, hidden=hidden)
    with pytest.warns(UserWarning, match="`rate` of the layer 'drop' was 0.1 and is now 0.5"):
        assert script(tmp_path, epochs=2, dropout=0.5)["epochs"] == [0, 1]


def test_an_operation_in_a_graph_counts_like_a_layer(tmp_path):
    def train(bend, epochs):
        inputs = keras.Input((3,))
        model = kerasloop.mix_in(keras.Model(inputs, bend(layers.Dense(1)(inputs))))
        model.compile("sgd", "mse")
        model.fit_custom(X, Y, epochs=epochs, checkpoint=tmp_path, **EAGER)

    train(keras.ops.relu, 1)
    with pytest.raises(ValueError, match="was Relu and is now Tanh"):
        train(keras.ops.tanh, 2)


def test_what_an_earlier_call_left_on_the_same_objects_is_no_edit(tmp_path):
    model, data = runs.network(), runs.Reshuffling()
    model.compile("sgd", "mse")
    fade = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(dropout, "rate", 0.1))
    dropout = model.layers[2]
    with user_warnings() as warned:
        for epochs in (1, 1):
            model.fit_custom(data, epochs=epochs, callbacks=[fade], checkpoint=tmp_path, **EAGER)
    assert ["trains nothing" in text for text in warned] == [True]


def validated(folder, epochs, monitor="val_loss", **losses):
    sets = {name: targets(loss**0.5) for name, loss in losses.items()}
    stopper = keras.callbacks.EarlyStopping(monitor, patience=9)
    options = {"validation_data": sets, "callbacks": [stopper], "checkpoint": folder, **EAGER}
    return constant_model().fit_custom(*targets(0), epochs=epochs, **options).history


def test_the_plain_validation_keys_follow_one_set(tmp_path):
    validated(tmp_path, 1, a=1)
    for epochs in (2, 3):
        assert_close(validated(tmp_path, epochs, b=9, a=1)["val_loss"], [1] * epochs)
    with pytest.raises(ValueError, match=r"monitors 'val_loss'.* set 'a', which this call lacks"):
        validated(tmp_path, 4, b=9)
    assert_close(validated(tmp_path, 4, "val_b_loss", b=9)["val_b_loss"], [9] * 3)
