"""`find_learning_rate`."""

import random
import signal

import digits
import keras
import native
import numpy as np
import pytest
from adversarial import wgan
from helpers import (
    Crash,
    Tape,
    assert_close,
    constant_model,
    counting,
    only_on,
    regression,
    seed_everything,
    targets,
    two_layers,
    user_warnings,
    values,
)
from keras import layers
from keras.optimizers import SGD, Adam, LossScaleOptimizer, schedules

import kerasloop
from kerasloop import Update, find_learning_rate
from kerasloop.diagnostics.rate_sweep import RateSweep

X, Y = regression()
QUICK = {"start": 1e-3, "stop": 0.3, "steps": 12, "verbose": 0}


def on_paper(rates):
    """The loss (w - 3)² under SGD, from w = 0."""
    return 9 * np.cumprod([1, *(1 - 2 * rates[:-1]) ** 2])


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(0.5),
        lambda: SGD(schedules.CosineDecay(1.0, 5)),
        lambda: LossScaleOptimizer(SGD(0.5)),
        lambda: {"default": Update(SGD(0.5), every=2)},
        lambda: SGD(0.5, gradient_accumulation_steps=3),
    ],
    ids=["constant", "schedule", "scaled", "every", "accumulation"],
)
def test_the_losses_are_those_on_paper(optimizer, capsys):
    model = constant_model()
    model.compile(optimizer(), "mse")
    before = values(model.optimizer.variables[:2])
    sweep = find_learning_rate(model, *targets(3, rows=4), **QUICK | {"verbose": "auto"})
    assert_close(sweep.rates, np.geomspace(1e-3, 0.3, 12))
    assert_close(sweep.losses, on_paper(sweep.rates))
    assert_close(values(model.optimizer.variables[:2]), before)
    assert capsys.readouterr().out == f"Suggested learning rate: {sweep.suggestion:.2g}\n"


@pytest.mark.slow
def test_accumulation_suggests_the_rate_of_one_large_batch():
    def suggestion(batch_size, steps):
        model = two_layers(optimizer=SGD(gradient_accumulation_steps=steps))
        return find_learning_rate(
            model, *regression(640), batch_size=batch_size, verbose=0
        ).suggestion

    assert suggestion(8, 4) == pytest.approx(suggestion(32, None))


def stateful_model(optimizer):
    seed_everything()
    stack = [layers.Dense(4, name="body"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = kerasloop.mix_in(keras.Sequential([*stack, layers.Dense(1)]))
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def failing():
    yield from [(X, Y)] * 5
    raise Crash


@pytest.mark.filterwarnings("ignore:The loss did not fall")
@pytest.mark.parametrize("is_trained", [False, True])
def test_training_goes_on_as_if_there_had_been_no_sweep(is_trained):
    def train(sweeps):
        rate = schedules.ExponentialDecay(0.01, 2, 0.5)
        model = stateful_model({"body": keras.optimizers.Nadam(rate), "default": Adam(0.02)})
        history = model.fit_custom(X, Y, 8, verbose=0) if is_trained else None
        if sweeps and is_trained:
            with pytest.raises(Crash):
                find_learning_rate(model, failing(), optimizer="default", **QUICK)
        elif sweeps:
            find_learning_rate(model, X, Y, batch_size=6, optimizer="body", **QUICK)
        assert getattr(model, "history", None) is history
        metrics = model.get_metrics_result() if is_trained else {}
        history = model.fit_custom(X, Y, 8, verbose=0)
        return metrics, history, model, values(model.optimizer.variables), random.random()

    assert_close(train(sweeps=True), train(sweeps=False), tolerance=0)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("handler", [signal.default_int_handler, interrupt])
def test_ctrl_c_ends_a_sweep_at_once_and_undoes_it(request, handler):
    usual = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    model, steps = two_layers(), []

    def loss(y, y_pred):
        steps.append(1)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return (y - y_pred) ** 2

    model.compile("sgd", loss, run_eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        find_learning_rate(model, X, Y, start=0.01, stop=0.1)
    assert len(steps) < 8
    assert_close(model, two_layers(), tolerance=0)


@only_on("tensorflow")
def test_a_model_that_only_an_eager_step_could_build_is_refused():
    class Lazy(native.CustomStep, keras.Sequential):
        pass

    model = Lazy([layers.BatchNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match="Build it before `find_learning_rate`"):
        find_learning_rate(model, X, Y)


def test_a_model_without_the_mixin_stays_without():
    model = two_layers(mixed=False)
    assert find_learning_rate(model, X, Y, **QUICK).suggestion
    assert type(model) is keras.Sequential
    assert_close(model, two_layers(), tolerance=0)


def test_one_of_several_is_swept_on_its_own_loss_while_the_others_stand_still():
    model = wgan(repeat=1)
    with user_warnings():
        sweep = find_learning_rate(model, X, optimizer="generator", **QUICK | {"stop": 2e-3})
        still = find_learning_rate(
            model, X, optimizer="generator", start=1e-12, stop=1e-11, steps=10
        )
    first = values([model.generator_loss(keras.ops.array(X), True)])[0]
    assert_close(still.losses, np.full(10, first))
    assert sweep.losses[-1] < first - 1e-3


def test_a_sweep_that_finds_no_fall_says_so(capsys):
    for options in [{"stop": 1e-5, "batch_size": 4}, {"start": 10, "stop": 1e9}]:
        with pytest.warns(UserWarning, match="The loss did not fall at any rate from"):
            sweep = find_learning_rate(two_layers(), X, Y, **options)
        assert (sweep.suggestion, capsys.readouterr().out) == (None, "")
    assert len(sweep.rates) == len(sweep.losses) < 100  # It ended at the first infinity.


@pytest.mark.parametrize("steps", [30, 100, 1000])
def test_noise_is_no_fall_and_a_fall_in_noise_is_found(steps):
    rates, rng = np.geomspace(1e-7, 10, steps), np.random.default_rng(0)
    fall = 1 / (1 + (rates / 1e-2) ** 2) + (rates / 2) ** 3
    noises = [*rng.normal(size=(100, steps)), *rng.exponential(size=(100, steps))]
    assert [noise for noise in noises if RateSweep(rates, 2 + noise / 4).suggestion] == []
    found = [RateSweep(rates, fall - 5 + noise / 20).suggestion for noise in noises]
    assert RateSweep(rates, 1 - np.arange(steps) / steps / 200).suggestion is None
    assert 2e-3 < min(found) <= max(found) < 3e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name of one of the model's optimizers, 'body', 'head'"),
        ({"optimizer": "adam"}, "name of one of the model's optimizers"),
        ({"start": 0}, "`start` must be a positive number"),
        ({"start": 20}, "`stop` must be a number above `start`"),
        ({"steps": 3}, "`steps` must be an integer of at least 10"),
        ({"optimizer": "head", "batch_size": 0}, "`batch_size` must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        find_learning_rate(two_layers(optimizer={"body": "sgd", "head": "sgd"}), X, Y, **options)


def test_a_sweep_whose_every_step_overflows_has_found_no_fall():
    model = constant_model()
    model.compile(LossScaleOptimizer(SGD(), 2.0**125), "mse")
    with pytest.warns(UserWarning, match="did not fall"):
        find_learning_rate(model, *targets(1e6), **QUICK)


def test_what_cannot_be_swept_is_refused():
    with pytest.raises(ValueError, match="compiled with an optimizer"):
        find_learning_rate(keras.Sequential(), X, Y)
    with pytest.raises(ValueError, match="needs 12 batches, but the data ran out"):
        find_learning_rate(Tape(), counting(5), **QUICK)
    with pytest.raises(ValueError, match="never applied the optimizer 'default'"):
        find_learning_rate(Tape(), counting(), **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_suggested_rate_learns_the_digits(optimizer):
    training, _, test = digits.load()
    stack = [keras.Input((8, 8)), layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    model.optimizer.learning_rate = find_learning_rate(model, *training).suggestion
    model.fit_custom(*training, epochs=20, verbose=0)
    assert model.evaluate_custom(*test, verbose=0)["accuracy"] >= 0.95
