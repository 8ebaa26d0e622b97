"""Validation sets, beside `evaluate` and values worked out on paper."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    AUTO_ENGINE,
    BACKEND,
    EAGER,
    ENGINES,
    FIT_ENGINE,
    Calls,
    Listed,
    after_step,
    assert_close,
    batches_of,
    compiled_for,
    constant_model,
    counting,
    regression,
    seed_everything,
    targets,
    two_layers,
    user_warnings,
    values,
    warns_of_no_weights,
)
from keras import layers

import kerasloop
from kerasloop.callbacks import ResetStates

X, Y = regression()


def one_each(*numbers):
    return map(targets, numbers)


def test_each_set_has_its_own_logs_and_the_first_also_the_plain_ones():
    sets = {"easy": targets(1), "hard": targets(3)}
    logs = constant_model().fit_custom(*targets(2), validation_data=sets, verbose=0).history
    assert logs == {"loss": [4], "val_easy_loss": [1], "val_hard_loss": [9], "val_loss": [1]}


def test_each_set_equals_a_separate_evaluate():
    model, (x, y) = two_layers(metrics=["mae"]), regression(10, seed=1)
    weights = np.linspace(0, 1, 10)
    pipeline = Listed(batches_of(X, Y, 5))
    sets = {
        "weighted": (x, y, weights),
        "pipeline": pipeline,
        "cut, {odd}": lambda: batches_of(X, Y),
    }
    calls = Calls()
    history = model.fit_custom(
        X,
        Y,
        validation_data=sets,
        validation_batch_size={"weighted": 3},
        validation_steps={"cut, {odd}": 2},
        callbacks=[calls],
        epochs=2,
        verbose=0,
    )
    options = {"verbose": 0, "return_dict": True}
    expected = [
        model.evaluate(x, y, sample_weight=weights, batch_size=3, **options),
        model.evaluate(pipeline, **options),
        model.evaluate(X[:8], Y[:8], **options),
    ]
    for name, logs in zip(sets, expected, strict=True):
        assert_close({key: history.history[f"val_{name}_{key}"][-1] for key in logs}, logs)
    assert_close([logs for _, logs in calls.of("test_end")[3:]], expected)
    coarse = [name for name, _, _ in calls.calls if "batch" not in name]
    assert coarse[1:9] == ["epoch_begin", *["test_begin", "test_end"] * 3, "epoch_end"]
    assert [index for index, _ in calls.of("test_batch_end")[:11]] == [*range(4), *range(5), 0, 1]


def test_each_set_has_its_own_frequency():
    sets = {"a": targets(1), "b": targets(2), "c": targets(3)}
    calls = Calls()
    constant_model().fit_custom(
        *targets(0),
        validation_data=sets,
        validation_freq={"a": 2, "b": [1, 4]},
        epochs=4,
        callbacks=[calls],
        **EAGER,
    )
    seen = [
        "".join(n for n in sets if f"val_{n}_loss" in logs) for _, logs in calls.of("epoch_end")
    ]
    assert seen == ["bc", "ac", "c", "abc"]
    assert ["val_loss" in logs for _, logs in calls.of("epoch_end")] == [False, True, False, True]


def test_a_dict_of_bare_arrays_is_named_inputs():
    inputs = {"a": keras.Input((1,)), "b": keras.Input((1,))}

    class Own(kerasloop.CustomFitModel, keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight, training):
            return keras.ops.mean(y_pred)

    model = Own(inputs, inputs["a"] - inputs["b"])
    model.compile()
    x = {"a": np.full((2, 1), 5.0), "b": np.ones((2, 1))}
    with warns_of_no_weights():
        assert model.fit_custom(x, validation_data=x, **EAGER).history["val_loss"] == [4]
        assert model.fit_custom(x, validation_data={"s": (x,)}, **EAGER).history["val_s_loss"] == [
            4
        ]


def test_colliding_names_are_refused_before_training():
    model = constant_model(metrics=[keras.metrics.MeanAbsoluteError(name="a_loss")])
    with pytest.raises(ValueError, match="collide: 'val_a_loss'"):
        model.fit_custom(*targets(1), validation_data={"a": targets(1)}, verbose=0)
    assert int(model.optimizer.iterations) == (AUTO_ENGINE == "eager")  # No trace shows the names.


def test_a_one_shot_iterator_without_a_step_count_is_replayed():
    batches = one_each(0, 1, 2, 3, 4)
    history = constant_model().fit_custom(*targets(0), validation_data=batches, epochs=3, verbose=0)
    assert history.history["val_loss"] == [6.0] * 3


def test_with_a_step_count_it_goes_on_and_other_data_restarts():
    sets = {"once": one_each(1, 1, 2, 2, 3), "again": lambda: one_each(1, 1, 2)}
    with user_warnings() as warned:
        logs = (
            constant_model()
            .fit_custom(*targets(0), validation_data=sets, validation_steps=2, epochs=5, **EAGER)
            .history
        )
    assert (logs["val_once_loss"], logs["val_again_loss"]) == ([1, 4, 9], [1] * 5)
    assert len(warned) == 1
    assert "'once'" in warned[0]


@pytest.mark.slow
def test_past_one_gibibyte_the_error_says_to_pass_a_function():
    with pytest.raises(ValueError, match=r"set 'all'.* 1 GiB.* Pass a function"):
        batches = (batch for batch in itertools.repeat(targets(1, rows=1 << 17)))
        constant_model().fit_custom(*targets(1), validation_data={"all": batches}, **EAGER)


def test_a_callback_can_stop_a_validation():
    def stop(batch, logs):
        model.stop_evaluating = batch == 1

    model, stopper = constant_model(), keras.callbacks.LambdaCallback(on_test_batch_end=stop)
    history = model.fit_custom(
        *targets(0),
        validation_data=lambda: one_each(1, 1, 9),
        callbacks=[stopper],
        epochs=2,
        **EAGER,
    )
    assert history.history["val_loss"] == [1, 1]


class Noisy(layers.Layer):
    """Draws in validation too, as a VAE does."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        shape = keras.ops.shape(x)
        other = self.seeds if BACKEND == "jax" else None  # There a trace has no global seed.
        x = x + keras.random.normal(shape, seed=self.seeds) + keras.random.normal(shape, seed=other)
        return keras.random.dropout(x, 0.1, seed=other)


def test_adding_a_set_or_an_evaluating_callback_changes_nothing_in_training():
    def drawing(count):
        for _ in range(count):
            yield np.random.normal(size=(4, 3)), np.random.normal(size=(4, 1))

    def evaluate(batch):
        if batch == 1:
            model.evaluate(X, Y * 100, verbose=0)
            model.test_on_batch(X, Y)

    results = []
    for sets in ({"a": (X, Y)}, {"b": lambda: drawing(2), "a": (X, Y)}):
        seed_everything()
        model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), Noisy(), layers.Dense(1)]))
        model.compile(
            keras.optimizers.SGD(use_ema=True), "mse", metrics=["mae"], **compiled_for(FIT_ENGINE)
        )
        callbacks = [keras.callbacks.SwapEMAWeights(), *[after_step(evaluate)] * ("b" in sets)]
        logs = model.fit_custom(
            lambda: drawing(4), validation_data=sets, callbacks=callbacks, epochs=3, verbose=0
        ).history
        results.append([values(model.variables), logs["loss"], logs["mae"], logs["val_a_loss"]])
    assert_close(*results, tolerance=0)


class Summing(layers.Layer):
    state_size = 1

    def call(self, x, states):
        return x + states[0], [x + states[0]]


@pytest.mark.parametrize("engine", ENGINES)
def test_reset_states(engine):
    model = kerasloop.mix_in(
        keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), layers.RNN(Summing(), stateful=True)])
    )
    model.compile("sgd", lambda y, y_pred: y_pred)
    chunks = np.ones((2, 2, 1)), np.zeros((2, 1))
    calls, states = Calls(), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: states.append(model.layers[0].states[0].numpy().item())
    )
    with warns_of_no_weights():
        model.fit_custom(
            *chunks,
            batch_size=1,
            epochs=2,
            validation_data={"a": chunks, "b": (chunks[0] * 2, chunks[1])},
            callbacks=[ResetStates(), calls, note],
            engine=engine,
            verbose=0,
        )
    # These are running means of the outputs: 2, 4 every time, and twice that for the set b.
    assert [logs["loss"] for _, logs in calls.of("train_batch_end")] == [2, 3] * 2
    assert [logs["loss"] for _, logs in calls.of("test_batch_end")] == [2, 3, 4, 6] * 2
    assert states == [4, 4]


def test_validation_draws_only_what_it_uses():
    drawn = []
    options = {"validation_steps": 3, "epochs": 2, "verbose": 0}
    constant_model().fit_custom(*targets(0), validation_data=counting(drawn=drawn), **options)
    assert drawn == list(range(6))
