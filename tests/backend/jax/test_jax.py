"""What is particular to JAX: its state, its compiled loop, and donation."""

import logging

import jax
import keras
import numpy as np
import pytest
from helpers import ENGINES, Tape, after_step, assert_close, regression, two_layers, user_warnings
from keras import layers, ops

import kerasloop
from kerasloop import Update

X, Y = regression(8)


class Borrowing(layers.Layer):
    """Draws from a generator that Keras does not see."""

    def __init__(self):
        super().__init__()
        seeds = keras.random.SeedGenerator(1, name="stray")
        self.draw = lambda shape: keras.random.normal(shape, seed=seeds)

    def call(self, x):
        return x + self.draw(x.shape)


def in_a_loss(model, data, training):
    return ops.mean(model(data[0]))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "optimizer",
    [lambda: "sgd", lambda: {"default": Update("sgd", loss=in_a_loss, every=2, repeat=2)}],
)
def test_a_change_outside_the_state_is_refused_before_any_weight_moves(optimizer, engine):
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), Borrowing(), layers.Dense(1)]))
    model.compile(optimizer(), "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match="outside the model's state: 'stray/seed_generator_state'"):
        model.fit_custom(X, Y, engine=engine, verbose=0)
    assert_close(model.get_weights(), before, tolerance=0)


def test_the_metrics_of_an_inner_model_are_no_such_change():
    class Inner(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.seen = layers.Dense(1), keras.metrics.Mean()

        def call(self, x):
            self.seen.update_state(x)
            return self.dense(x)

    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), Inner()]))
    model.compile("sgd", "mse")
    model.fit_custom(X, Y, verbose=0)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, state, data: {"loss": 0.0}, r"must return `\(logs, state\)`"),
        (lambda self, state, data: ({}, state[:3]), "as many values as it came with"),
        (lambda self, state, data: ({"n": self.count.assign_add(1)}, state), "no effect on JAX"),
    ],
)
def test_a_custom_step_that_loses_its_state_is_refused(step, message, engine):
    model = type("Losing", (Tape,), {"train_step": step})()
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit_custom(X, engine=engine, verbose=0)
    assert int(model.count) == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_an_integer_that_would_be_cut_is_refused_after_the_blocks_before_it(engine):
    model, ids = Tape(), [np.full((2, 1), value) for value in (7, 2**31)]
    with pytest.raises(ValueError, match="integer 2147483648, which JAX would cut to 32 bits"):
        model.fit_custom(iter(ids), engine=engine, verbose=0)
    assert model.trained() == [7]


def test_the_width_of_integers_follows_jaxs_setting_from_call_to_call():
    class Taking(Tape):
        def train_step(self, state, data):
            seen.append(int(data[0]))
            return {}, state

    seen, options = [], {"engine": "eager", "verbose": 0}
    Taking().fit_custom(iter([np.array([7])]), **options)
    with jax.enable_x64():
        Taking().fit_custom(iter([np.array([2**40])]), **options)
    assert seen == [7, 2**40]


def compiles(caplog):
    return [
        text
        for text in caplog.messages
        if text.startswith(("Compiling jit(_loop", "Compiling jit(_once"))
    ]


def test_one_compiled_loop_serves_every_length_of_block_and_every_call(caplog):
    model, rows = Tape(), np.arange(700.0)[:, None]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for length in (1, 7, None):
            model.rewind().fit_custom(
                rows, None, 1, shuffle=False, max_block_steps=length, verbose=0
            )
            assert model.trained() == list(range(700))
    assert ["_loop" in text for text in compiles(caplog)] == [True]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about CPUs")
@pytest.mark.parametrize(("every", "repeat"), [(1, 1), (1, 3), (2, 2)])
def test_a_convolution_runs_outside_any_loop_and_trains_as_in_fit(caplog, every, repeat):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((3, 1)), layers.Conv1D(1, 3), layers.Flatten()]
        model = kerasloop.mix_in(keras.Sequential(stack))
        model.compile(optimizer, "mse")
        return model

    model, plain = make({"default": Update("sgd", every=every, repeat=repeat)}), make("sgd")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        model.fit_custom(X[..., None], Y, 1, shuffle=False, verbose=0)
    due = (np.repeat(rows[::every], repeat, axis=0) for rows in (X[..., None], Y))
    plain.fit(*due, batch_size=1, shuffle=False, verbose=0)
    assert ["_once" in text for text in compiles(caplog)] == [True]
    assert_close(model, plain)


@pytest.mark.parametrize("halts", [False, True])
def test_steps_that_are_queued_one_by_one_log_and_stop_as_in_fit(halts):
    x, seen = X[..., None].copy(), {}
    x[5] = np.nan
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((3, 1)), layers.Conv1D(1, 3), layers.Flatten()]
        model, losses = kerasloop.mix_in(keras.Sequential(stack)), {}
        model.compile("sgd", "mse")
        reader = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs, into=losses: into.update({step: logs["loss"]})
        )
        reader.async_safe = True
        callbacks = [reader, *[keras.callbacks.TerminateOnNaN()] * halts]
        with user_warnings():
            getattr(model, method)(x, Y, 1, shuffle=False, verbose=0, callbacks=callbacks)
        seen[method] = [losses, int(model.optimizer.iterations)]
    assert seen["fit_custom"][1] == (6 if halts else len(x))
    assert_close(*seen.values(), equal_nan=True)


def test_batches_of_several_shapes_each_get_their_steps():
    def batches():
        return (np.full((2, 1 + index % 3), index) for index in range(20))

    model = Tape()
    model.fit_custom(batches, validation_data=batches, epochs=2, verbose=0)
    assert model.trained() == list(range(20)) * 2


def test_the_state_is_donated_even_if_two_variables_hold_one_array():
    stack = [keras.Input((3,)), layers.Dense(3), layers.Dense(3)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("sgd", "mse")
    first, second = (layer.kernel for layer in model.layers)
    before, tie = first.value, after_step(lambda _: second.assign(first))
    model.fit_custom(X, X, 2, callbacks=[tie], verbose=0)
    assert (before.is_deleted(), int(model.optimizer.iterations)) == (True, 4)


def test_an_infinite_loss_of_one_update_leaves_the_others_gradient_alone():
    def losses(model, data, training):
        return {"fine": 2 * model.fine + 0, "wild": ops.sqrt(model.wild + model.fine)}

    model = kerasloop.mix_in(keras.Model())
    model.fine, model.wild = (model.add_weight((), "zeros") for _ in range(2))
    model.compile(
        {name: Update(keras.optimizers.SGD(1.0), loss=losses) for name in ("fine", "wild")}
    )
    model.fit_custom(X, verbose=0)
    assert model.get_weights() == [-2, -np.inf]


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_a_stateful_layer_carries_its_state_from_step_to_step(method):
    ones = {f"{kind}_initializer": "ones" for kind in ("kernel", "recurrent")}
    rnn = layers.SimpleRNN(1, None, stateful=True, **ones)
    model = kerasloop.mix_in(keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), rnn]))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    history = getattr(model, method)(np.ones((3, 2, 1)), np.zeros((3, 1)), 1, verbose=0)
    assert (history.history["loss"], rnn.states[0].numpy().item()) == ([(2 + 4 + 6) / 3], 6)


def test_compile_chooses_the_engine():
    engines = [
        two_layers(**options).fit_custom(X, Y, verbose=0).engine
        for options in ({}, {"jit_compile": False}, {"run_eagerly": True})
    ]
    assert engines == ["xla", "eager", "eager"]
