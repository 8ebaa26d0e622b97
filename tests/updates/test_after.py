"""What runs after an update."""

import functools

import keras
import pytest
from helpers import (
    EAGER,
    ENGINES,
    FIT_ENGINE,
    Crash,
    assert_close,
    raising,
    regression,
    two_layers,
    user_warnings,
    values,
)
from keras import ops
from keras.optimizers import SGD
from recipes import FIT, WITH_AFTER, ClippedWgan, X, Y

import kerasloop
from kerasloop import Update


@pytest.mark.parametrize("engine", ENGINES)
def test_it_runs_after_each_application_and_before_the_next_update(engine):
    def noting(digit):
        return lambda model: model.notes.assign(10 * model.notes + digit(model))

    def falling(model, data, training):
        return -model.first - model.second

    model = kerasloop.mix_in(keras.Model())
    model.first, model.second = (model.add_weight((), "zeros") for _ in range(2))
    model.notes = model.add_weight((), "zeros", trainable=False)
    first = Update(SGD(1.0), loss=falling, every=2, after=noting(lambda m: m.first + m.second))
    model.compile(
        {"first": first, "second": Update(SGD(1.0), loss=falling, after=noting(lambda _: 9))}
    )
    model.fit_custom(X, batch_size=4, validation_data=(X,), engine=engine, verbose=0)
    assert values([model.notes]) == [19949]


@pytest.mark.parametrize("case", ["accumulates", "overflows", "is frozen"])
def test_it_does_not_run_when_no_weight_moves(case):
    head = SGD(gradient_accumulation_steps=9 if case == "accumulates" else None)
    if case == "overflows":
        head = keras.optimizers.LossScaleOptimizer(head, 2.0**127)
    model = two_layers()
    model.runs = keras.Variable(0.0, trainable=False)
    layer = model.get_layer("head")
    layer.trainable = case != "is frozen"
    before = values(layer.weights)
    update = Update(head, after=lambda model: model.runs.assign_add(1))
    model.compile({"body": SGD(0.0), "head": update}, "mse")
    model.fit_custom(X, Y + 1e6, batch_size=len(X), epochs=3, engine=FIT_ENGINE, verbose=0)
    assert_close(values(layer.weights), before, tolerance=0)
    assert values([model.runs]) == [0]


@pytest.mark.parametrize("how", [*ENGINES, "fit"])
@pytest.mark.parametrize("scales", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_runs_once_for_each_accumulated_update(how, scales):
    optimizer, model = SGD(0.1, gradient_accumulation_steps=4), two_layers()
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scales else optimizer
    model.runs = keras.Variable(0.0, trainable=False)
    model.compile({"default": Update(optimizer, after=lambda m: m.runs.assign_add(1))}, "mse")
    train = model.fit if how == "fit" else functools.partial(model.fit_custom, engine=how)
    train(*regression(16), batch_size=1, verbose=0)
    assert values([model.runs]) == [4]


def state(model):
    return values(model.weights + model.optimizer.variables)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", WITH_AFTER)
def test_a_loaded_model_and_a_resumed_run_go_on_with_it(recipe, tmp_path):
    def train(model, **options):
        return model.fit_custom(*recipe.data, **FIT | {"engine": FIT_ENGINE} | options)

    unbroken, resumed = recipe.model(), recipe.model()
    history = train(unbroken)
    with pytest.raises(Crash):
        train(recipe.model(), checkpoint=tmp_path, callbacks=[raising(Crash, 2)])
    with user_warnings() as warned:
        assert_close(train(resumed, checkpoint=tmp_path), history, tolerance=0)
        assert_close(state(resumed), state(unbroken), tolerance=0)
        unbroken.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_close(train(loaded), train(unbroken), tolerance=0)
    assert_close(state(loaded), state(unbroken), tolerance=0)
    validates = [[u.validate for u in m.optimizer.updates.values()] for m in (loaded, unbroken)]
    assert (validates[0], warned) == (validates[1], [])


def test_an_edit_of_it_is_noticed_at_a_resume(tmp_path):
    model = ClippedWgan.model()
    model.fit_custom(X, checkpoint=tmp_path, **EAGER)
    critic = Update(SGD(0.5), loss="distance", every=2, repeat=3)
    model.compile({"critic": critic, "generator": Update(SGD(0.3), loss="generator_loss")})
    with pytest.warns(UserWarning, match="`after` of the update 'critic' was clip .* now None"):
        model.fit_custom(X, epochs=2, checkpoint=tmp_path, **EAGER)


def test_a_function_that_is_not_registered_is_named_at_saving_and_at_loading(tmp_path):
    def halve(model):
        model.weights[0].assign(model.weights[0] / 2)

    model, path = (
        two_layers(optimizer={"default": Update(SGD(0.0), after=halve)}),
        tmp_path / "a.keras",
    )
    with pytest.warns(UserWarning, match="`after` function 'halve' of the update 'default'"):
        model.save(path)
    with pytest.raises(ValueError, match="custom_objects"):
        keras.models.load_model(path)
    loaded = keras.models.load_model(path, custom_objects={"halve": halve})
    loaded.fit_custom(X, Y, **EAGER)
    assert_close(loaded.weights[0].numpy(), model.weights[0].numpy() / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": 3}, "`after` must be a method"),
        ({"after": "clipp"}, "'clipp', which is no method .* 'clip'"),
        ({"after": lambda: None}, r"must take `\(model\)`"),
        ({"after": "distance"}, r"method that takes `\(\)`"),
        ({"validate": "no"}, "`validate` must be"),
    ],
)
def test_bad_arguments_are_refused_by_compile(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ClippedWgan.model().compile({"default": Update("sgd", loss="distance", **options)})


def test_a_step_for_one_optimizer_cannot_leave_it_out():
    model = two_layers(optimizer={"default": Update("sgd", after=lambda model: None)})
    with pytest.raises(ValueError, match="`after`"):
        model.optimizer.apply([ops.zeros(weight.shape) for weight in model.weights], model.weights)
