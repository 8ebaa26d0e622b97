"""When a step is traced, and how long the trace lives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ENGINES, Tape, assert_close, regression, two_layers, values
from keras import layers

import kerasloop

X, Y = regression(8)
OPTIONS = {"batch_size": 4, "shuffle": False, "verbose": 0}


@pytest.mark.parametrize("engine", ["auto", "graph"])
def test_mixed_float16_follows_the_loss_scale_as_it_falls(engine):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression(256)
    results = []
    for method, options in [("fit", {}), ("fit_custom", {"engine": engine})]:
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(1)]))
        model.compile("sgd", "mse")
        history = getattr(model, method)(x, y + 20, epochs=5, shuffle=False, verbose=0, **options)
        results.append([model, history, values(model.optimizer.variables)])
    assert_close(*results, tolerance=1e-3)
    assert 0 < int(model.optimizer.iterations) < 40  # Some steps overflowed.
    assert history.history["loss"][-1] < history.history["loss"][0] / 3


FORGETTING = {
    "none": lambda model: setattr(model, "train_function", None),
    "force": lambda model: model.make_train_function(force=True),
}


@pytest.mark.parametrize("optimizer", ["sgd", {"body": "sgd", "head": "sgd"}])
@pytest.mark.parametrize("how", FORGETTING)
def test_a_layer_that_is_frozen_before_a_new_trace_stays(how, optimizer):
    model = two_layers(optimizer=optimizer)
    model.fit_custom(X, Y, engine="graph", **OPTIONS)
    model.get_layer("body").trainable = False
    FORGETTING[how](model)
    before = values(model.weights)
    model.fit_custom(X, Y, engine="graph", **OPTIONS)
    moved = [not np.array_equal(*pair) for pair in zip(before, values(model.weights), strict=True)]
    assert moved == [False, False, True, True]


def test_each_step_is_traced_again_only_with_its_own_function():
    class Reading(Tape):
        level = 1.0

        def train_step(self, data):
            return {"level": self.level}

        test_step = train_step

    def levels():
        model.level += 1
        logs = model.fit_custom(X, validation_data=(X,), engine="graph", verbose=0).history
        return logs["level"] + logs["val_level"]

    model = Reading()
    assert levels() == levels() == [2, 2]
    model.test_function = None
    assert levels() == [2, 4]
    model.make_train_function(force=True)
    assert levels() == [5, 4]
    model.make_test_function(force=True)
    assert levels() == [5, 6]


@pytest.mark.slow
def test_validation_uses_the_weights_that_quantize_left():
    model = two_layers(optimizer=keras.optimizers.SGD(0.0))
    model.fit_custom(X, Y, validation_data=(X, Y), engine="graph", **OPTIONS)
    model.quantize("int8")
    history = model.fit_custom(X, Y, validation_data=(X, Y), engine="graph", **OPTIONS)
    expected = np.mean((model(X) - Y) ** 2)
    assert_close([history.history["loss"], history.history["val_loss"]], [[expected]] * 2)


def test_a_hook_that_compiles_again_changes_the_engine():
    model = two_layers()
    again = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.compile("sgd", "mse", run_eagerly=True)
    )
    assert model.fit_custom(X, Y, epochs=2, callbacks=[again], **OPTIONS).engine == "eager"


def test_the_step_is_traced_after_a_checkpoint_is_restored(tmp_path):
    def train(adapts, epochs):
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(keras.Model())
        model.scale, model.dense = layers.Normalization(), layers.Dense(1)
        model.scale.adapt(X * 9 if adapts else X)

        def loss(model, data, training):
            return tf.reduce_mean((model.dense(model.scale(data[0])) - data[1]) ** 2)

        model.compile({"dense": kerasloop.Update("sgd", loss=loss)})
        return model, {"epochs": epochs, "engine": "graph", **OPTIONS}

    unbroken, options = train(True, 2)
    unbroken.fit_custom(X, Y, **options)
    for adapts, epochs in [(True, 1), (False, 2)]:
        model, options = train(adapts, epochs)
        model.fit_custom(X, Y, checkpoint=tmp_path, **options)
    assert_close(model, unbroken, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", {"body": "adam", "default": "sgd"}])
def test_a_custom_step_builds_its_optimizer_after_on_train_begin(optimizer):
    class Own(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    results = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        body, middle = layers.Dense(2, name="body"), layers.Dense(2)
        model = Own([body, middle, layers.Dense(1)])
        model.compile(optimizer, "mse", jit_compile=False)
        freeze = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _, layer=middle: setattr(layer, "trainable", False)
        )
        getattr(model, method)(X, Y, callbacks=[freeze], **OPTIONS)
        results.append([model, values(model.optimizer.variables)])
    assert_close(*results)


@pytest.mark.parametrize("vary", ["last batch", "only batch", "length"])
def test_calls_on_data_of_twenty_sizes_do_not_trace_for_each(vary):
    shapes = []

    class Counting(Tape):
        def train_step(self, data):
            shapes.append(tuple(data.shape))
            return super().train_step(data)

    model, engines = Counting(), set()
    for size in range(101, 121):
        x = np.ones((32, size) if vary == "length" else (size, 1))
        batch_size = 32 if vary == "last batch" else 128
        engines.add(model.fit_custom(x, batch_size=batch_size, verbose=0).engine)
    assert int(model.count) == (80 if vary == "last batch" else 20)
    assert len(shapes) <= 4  # Three exact sizes, and one for all others.
    assert engines == {"xla", "graph"}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_that_needs_exact_shapes_gets_them(engine):
    class Static(Tape):
        def train_step(self, data):
            return super().train_step(tf.fill((1,), float(data.shape[0])))

    model = Static()
    for rows in range(1, 6):
        model.fit_custom(X[:rows], engine=engine, verbose=0)
    assert model.trained() == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_short_last_batch_leaves_an_xla_run_as_it_is_in_fit(rate):
    results = []
    for method, jit_compile in [("fit", True), ("fit_custom", "auto")]:
        keras.utils.set_random_seed(0)
        stack = [keras.Input((3,)), layers.Dropout(rate), layers.Dense(1)]
        model = kerasloop.mix_in(keras.Sequential(stack))
        model.compile("sgd", "mse", jit_compile=jit_compile)
        results.append([model, getattr(model, method)(X[:7], Y[:7], epochs=2, **OPTIONS)])
    assert_close(*results)
    assert model.history.engine == "xla"


def test_a_train_function_of_the_users_own_is_warned_of():
    class Wrapping(Tape):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    with pytest.warns(UserWarning, match="does not run `Wrapping.make_train_f"):
        Wrapping().fit_custom(X, engine="eager", verbose=0)
