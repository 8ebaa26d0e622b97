"""`evaluate_custom` beside `evaluate`."""

import itertools

import keras
import numpy as np
import pytest
from adversarial import wgan
from helpers import (
    EAGER,
    ENGINES,
    FIT_ENGINE,
    Calls,
    Listed,
    Tape,
    assert_close,
    batches_of,
    constant_model,
    counting,
    regression,
    targets,
    two_layers,
    user_warnings,
    values,
)
from keras import layers
from runs import Interrupter

import kerasloop

X, Y = regression(22)
WEIGHTS = np.linspace(0, 2, 22)
AS_DICT = {"verbose": 0, "return_dict": True}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_set_gives_what_evaluate_does(engine):
    model = two_layers(metrics=["mae"], weighted_metrics=["mse"])
    sets = {
        "plain": (X, Y),
        "weighted": (X, -Y, WEIGHTS),
        "some": Listed(batches_of(X, 2 * Y)),
        "once": (batch for batch in batches_of(X, Y + 1)),
        "again": lambda: batches_of(X[:5], Y[:5]),
    }
    expected = {
        "plain": model.evaluate(X, Y, 5, **AS_DICT),
        "weighted": model.evaluate(X, -Y, sample_weight=WEIGHTS, **AS_DICT),
        "some": model.evaluate(X[:8], 2 * Y[:8], 4, **AS_DICT),
        "once": model.evaluate(X, Y + 1, 4, **AS_DICT),
        "again": model.evaluate(X[:5], Y[:5], 4, **AS_DICT),
    }
    found = model.evaluate_custom(sets, None, {"plain": 5}, 0, steps={"some": 2}, engine=engine)
    flat = {f"{name}_{key}": log for name, logs in expected.items() for key, log in logs.items()}
    assert_close(found, flat)
    assert all(type(log) is float for log in found.values())


@pytest.mark.parametrize("stride", [1, 2])
def test_its_arguments_and_hooks_are_those_of_evaluate(stride):
    model, ours, theirs = two_layers(metrics=["mae"], steps_per_execution=stride), Calls(), Calls()
    arguments = X, Y, None, 0, WEIGHTS, 4
    found = model.evaluate_custom(*arguments, [ours], engine=FIT_ENGINE)
    assert_close(found, model.evaluate(*arguments, [theirs], return_dict=True))
    assert_close(ours.calls, theirs.calls)
    assert ours.params == theirs.params


def test_a_dict_of_arrays_is_named_inputs_and_an_unbuilt_model_is_built():
    class Sum(kerasloop.CustomFitModel, keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x["a"] + x["pair"][0] * x["pair"][1])

    model, x = Sum(), {"a": X, "pair": (X, X)}
    model.compile("sgd", "mse")
    assert_close(model.evaluate_custom(x, Y, verbose=0), model.evaluate(x, Y, **AS_DICT))


def test_custom_losses_are_evaluated_and_nothing_moves():
    model = wgan()
    model.fit_custom(X, **EAGER)
    history, before = model.history, values(model.weights + model.optimizer.variables)
    assert_close(model.evaluate_custom(X, verbose=0), model.evaluate(X, **AS_DICT))
    assert_close(values(model.weights + model.optimizer.variables), before, tolerance=0)
    assert model.history is history


def noisy_model():
    def noisy(model, data, training):
        return keras.random.normal((), seed=model.seeds) + 0 * model.weight

    model = kerasloop.mix_in(keras.Model())
    model.weight, model.seeds = model.add_weight(()), keras.random.SeedGenerator(1)
    model.compile({"default": kerasloop.Update("sgd", loss=noisy)}, run_eagerly=True)
    return model


def test_seeds_move_on_as_in_evaluate_but_not_during_training():
    ours, theirs = noisy_model(), noisy_model()
    found = [ours.evaluate_custom(X, verbose=0) for _ in range(2)]
    assert_close(found, [theirs.evaluate(X, **AS_DICT) for _ in range(2)])
    assert found[0] != found[1]
    peek = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ours.evaluate_custom(X, verbose=0)
    )
    options = {"batch_size": 8, "verbose": 0}
    assert_close(ours.fit_custom(X, callbacks=[peek], **options), theirs.fit_custom(X, **options))


def test_an_iterator_gives_just_the_batches_that_are_used_and_is_not_kept(monkeypatch):
    monkeypatch.setattr("kerasloop.data.streams.MAX_CACHED_BYTES", 0)
    model, drawn = constant_model(), []
    batches = counting(9, drawn)
    model.evaluate_custom(batches, steps=3, **EAGER)
    assert drawn == [0, 1, 2]
    assert model.evaluate_custom(batches, **EAGER) == {"loss": 0}
    assert drawn == list(range(9))


def test_a_callback_and_ctrl_c_stop_it():
    model, calls = constant_model(), Calls()
    stop = keras.callbacks.LambdaCallback(
        on_test_batch_end=lambda batch, logs: setattr(model, "stop_evaluating", batch == 1)
    )
    assert model.evaluate_custom(*targets(1, 3, 9), 1, callbacks=[stop], **EAGER) == {"loss": 5}
    with pytest.raises(KeyboardInterrupt):
        callbacks = [Interrupter(2, "on_test_batch_end"), calls]
        model.evaluate_custom(counting(), callbacks=callbacks, **EAGER)
    assert len(calls.of("test_batch_end")) == 2


def test_it_prints_a_line_for_each_set(capsys):
    constant_model().evaluate_custom(
        {"a": targets(1), "b": targets(2, 2)}, batch_size=1, engine="eager"
    )
    lines = [line.split(" - ") for line in capsys.readouterr().out.splitlines()]
    assert [line[:2] + line[3:] for line in lines] == [
        ["a", "1 step", "loss: 1.0000"],
        ["b", "2 steps", "loss: 4.0000"],
    ]


def test_an_overridden_evaluate_is_warned_of_once_unless_it_makes_the_call():
    class Own(Tape):
        def evaluate(self, x):
            return self.evaluate_custom(x, **EAGER)

    model = Own()
    with user_warnings() as warned:
        model.evaluate(X)
    assert warned == []
    with user_warnings() as warned:
        model.evaluate_custom(X, **EAGER)
        model.evaluate_custom(X, **EAGER)
    assert ["`Own.evaluate`" in message for message in warned] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "`x` must be arrays"),
        ({"x": itertools.repeat((X, Y))}, "`steps` must say how much of the evaluation data"),
        ({"x": {"a": (X, Y), "b": X}}, "`x` as a dict must hold only sets"),
        ({"x": {"a": (X, Y)}, "steps": {"b": 1}}, "must name sets: 'a'"),
        ({"x": {"a": iter([])}}, "the evaluation set 'a': it is empty"),
        ({"x": lambda: [X], "y": Y}, "`y` must be None"),
        ({"x": X, "y": Y, "engine": "fast"}, "`engine` must be"),
        ({"x": {"a": (X, Y), "a_b": (X, Y)}}, "collide: 'a_b_loss'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    model = two_layers(metrics=[keras.metrics.MeanAbsoluteError("b_loss")])
    with pytest.raises((TypeError, ValueError), match=message):
        model.evaluate_custom(**EAGER | arguments)


def test_it_needs_a_compiled_model():
    with pytest.raises(ValueError, match=r"`compile\(\)` before `evaluate_custom"):
        kerasloop.mix_in(keras.Sequential([layers.Dense(1)])).evaluate_custom(X, Y)
