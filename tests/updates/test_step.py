"""Updates beside plain gradient loops."""

import functools
import json

import keras
import numpy as np
import pytest
from adversarial import wgan
from helpers import (
    BACKEND,
    ENGINES,
    FIT_ENGINE,
    assert_close,
    in_new_process,
    only_on,
    portable,
    two_layers,
    values,
    with_logs,
)
from keras import ops
from keras.optimizers import SGD, Adam
from native import value_and_gradients
from recipes import (
    FIT,
    RECIPES,
    Distiller,
    FineTuning,
    MeanTeacher,
    X,
    Y,
    expected,
    print_results,
    results,
)

import kerasloop
from kerasloop import Update


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "how"),
    [(r, how) for r in RECIPES for how in [*ENGINES, "fit"] if (r, how) != (MeanTeacher, "fit")],
)
def test_a_recipe_equals_a_loop_in_the_backends_own_terms(recipe, how):
    reference, logs = expected(recipe)
    model = recipe.model()
    if how == "fit":
        history = model.fit(*recipe.data, **FIT)
    else:
        history = model.fit_custom(*recipe.data, engine=how, **FIT)
        assert history.engine == how
    assert_close(history.history, logs, tolerance=1e-4)
    assert_close(model, reference, tolerance=1e-4)
    assert model.built


@pytest.mark.slow
@only_on("tensorflow")  # Once is enough.
@pytest.mark.parametrize("other", ["jax", "torch"])
def test_the_recipes_end_alike_on_every_backend(other):
    pytest.importorskip(other)
    theirs = json.loads(in_new_process(print_results, KERAS_BACKEND=other))
    assert theirs.pop("backend") == other
    assert_close(theirs, results(), tolerance=1e-4)


def test_evaluating_calls_each_loss_once_and_moves_nothing():
    model, calls = wgan(run_eagerly=True), []
    model.fit_custom(X, **FIT)
    critic, generator = model.critic_loss(x := ops.array(X), False), model.generator_loss(x, False)
    before = values(model.variables + model.optimizer.variables)
    assert_close(
        model.evaluate(X, verbose=0, return_dict=True),
        {
            "critic_loss": critic["critic"],
            "generator_loss": generator,
            "penalty": critic["penalty"],
            "loss": critic["critic"] + generator,
        },
    )
    assert_close(values(model.variables + model.optimizer.variables), before, tolerance=0)

    def noting(model, data, training):
        calls.append(training)
        return model.both_losses(data, training)

    updates = {
        "critic": Update("sgd", loss=noting, repeat=3),
        "generator": Update("sgd", loss=noting),
    }
    model.compile(updates, run_eagerly=True)
    model.train_on_batch(X)
    calls.clear()
    logs = model.fit_custom(X, validation_data={"held": (X,)}, verbose=0).history
    assert calls == [True] * 4 + [False]
    assert {"val_held_critic_loss", "val_held_generator_loss", "val_real_score"} < logs.keys()


class OneWeight(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self.critic, self.generator = (self.add_weight((), "zeros") for _ in range(2))

    def of_critic(self, x, training):
        return ops.mean(x) + 0 * self.critic

    def of_generator(self, x, training):
        return ops.mean(x) + 0 * self.generator


def one_weight(repeat=1, every=1):
    model = OneWeight()
    critic = Update(SGD(0.1), loss="of_critic", repeat=repeat)
    model.compile(
        {"critic": critic, "generator": Update(SGD(0.1), loss="of_generator", every=every)}
    )
    return model


def counters(model):
    return [int(optimizer.iterations) for optimizer in model.optimizers.values()]


def column(*numbers):
    return np.array(numbers, "float32")[:, None]


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_repeats_are_counted_and_a_scheduler_reaches_every_optimizer(method):
    model, halve = one_weight(repeat=2), keras.callbacks.LearningRateScheduler(lambda _, r: r / 2)
    stopper = [keras.callbacks.EarlyStopping("generator_loss")] * (method == "fit_custom")
    logs = getattr(model, method)(
        column(1, 2, 9), batch_size=1, callbacks=[halve, *stopper], verbose=0
    ).history
    assert counters(model) == [6, 3]
    assert_close([logs["learning_rate_critic"], logs["learning_rate_generator"]], [[0.05]] * 2)
    assert (logs["critic_loss"], logs["generator_loss"], logs["loss"]) == ([4], [4], [8])
    assert all(callback.monitor_op(1, 2) for callback in stopper)


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_loss_that_two_updates_share_counts_once(as_dict, repeat):
    def shared(model, x, training):
        loss = model.of_critic(x, training) + 0 * model.generator
        return {"critic": loss, "generator": loss} if as_dict else loss

    model = OneWeight()
    updates = {"critic": Update("sgd", loss=shared, repeat=repeat)}
    model.compile(updates | {"generator": Update("sgd", loss=shared)})
    logs = model.fit_custom(column(6), validation_data=(column(2),), engine=FIT_ENGINE, verbose=0)
    expected = {"loss": [6], "critic_loss": [6], "generator_loss": [6]}
    assert logs.history == expected | {f"val_{key}": [2] for key in expected}


def test_means_are_weighted_by_batch_size():
    history = one_weight().fit_custom(column(1, 1, 1, 9), batch_size=3, shuffle=False, verbose=0)
    assert history.history["critic_loss"] == [3]


@pytest.mark.parametrize("how", [*ENGINES, "fit"])
def test_every_counts_across_epochs_and_calls_and_an_idle_update_logs_nothing(how):
    model = one_weight(every=5)
    fit = model.fit if how == "fit" else functools.partial(model.fit_custom, engine=how)
    logs = fit(column(1, 3), batch_size=1, epochs=4, shuffle=False, verbose=0).history
    assert (logs["generator_loss"], logs["loss"]) == ([1, 3], [3, 2, 5, 2])
    fit(column(1, 3, 5), batch_size=1, verbose=0)
    assert counters(model) == [11, 3]


def test_a_compiled_loss_with_every_and_repeat_updates_the_metrics_once_a_step():
    class Rows(keras.metrics.Sum):
        def update_state(self, y, y_pred, sample_weight=None):
            super().update_state(ops.ones_like(y))

    updates = {"body": Update("sgd", repeat=3, every=2), "head": Update("sgd", every=3)}
    model = two_layers(optimizer=updates, metrics=[Rows(name="rows")])
    logs = model.fit_custom(X, Y, batch_size=2, steps_per_epoch=1, epochs=7, verbose=0).history
    assert counters(model) == [12, 3]
    assert logs["rows"] == [2] * 5  # Nothing ran at steps 1 and 5.
    assert len(logs["loss"]) == 5


def test_updates_with_different_losses_may_share_variables():
    def decay(model, data, training):
        return ops.sum(model.get_layer("head").kernel ** 2) / 2

    model = two_layers(optimizer={"default": SGD(0.0), "body": SGD(0.0)})
    updates = {"all": Update(SGD(0.0), model), "decay": Update(SGD(0.5), "head", decay)}
    model.compile(updates, "mse")
    kernel, loss = model.layers[1].kernel.numpy(), np.mean((model.predict_on_batch(X) - Y) ** 2)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        logs = model.fit_custom(X, Y, verbose=0).history
    assert_close(model.layers[1].kernel, kernel / 2)
    assert_close(logs, {"loss": [loss], "decay_loss": [np.sum(kernel**2) / 2]})


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_may_assign_to_variables_that_it_has_used(engine):
    def carrying(model, data, training):
        first = model.weight * model.state  # 2 * 3
        model.state.assign(first)
        model.weight.assign(model.weight * 2)
        return first + model.weight * model.state  # 4 * 6

    model = kerasloop.mix_in(keras.Model())
    model.weight = model.add_weight((), keras.initializers.Constant(2))
    model.state = model.add_weight((), keras.initializers.Constant(3), trainable=False)
    model.compile({"default": Update(SGD(1.0), loss=carrying)})
    assert model.fit_custom(X, engine=engine, verbose=0).history["loss"] == [30]
    assert values([model.weight, model.state]) == [4 - (3 + 6), 6]


class ByName(keras.Sequential):
    @portable
    def train_step(self, data):
        def loss():
            return {"loss": ops.mean((self(data[0]) - data[1]) ** 2)}

        found, gradients = value_and_gradients(loss, "loss", self.weights)
        self.optimizers["slow"].apply(gradients[:2], self.weights[:2])
        self.optimizers["fast"].apply(gradients[2:], self.weights[2:])
        return found


class AtOnce(keras.Sequential):
    def train_step(self, *arguments):
        return keras.Sequential.train_step(self, *arguments)


class Extending(keras.Sequential):
    def train_step(self, *arguments):
        return with_logs(super().train_step(*arguments), more=1)


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
@pytest.mark.parametrize("cls", [ByName, AtOnce, Extending])
def test_a_custom_step_may_drive_the_optimizers_by_name_or_all_at_once(cls, method):
    model = kerasloop.mix_in(cls([keras.Input((3,)), *FineTuning.model().layers]))
    names = ("slow", "fast") if cls is ByName else ("body", "head")
    model.compile(dict(zip(names, (Adam(0.01), SGD(0.1)), strict=True)), "mse")
    if cls is ByName:  # Its names are no layers', and on JAX the state is made before the step.
        for optimizer, layer in zip(model.optimizers.values(), model.layers, strict=True):
            optimizer.build(layer.weights)
    getattr(model, method)(X, Y, validation_data=(X, Y), **FIT)
    assert_close(model, expected(FineTuning)[0])


def test_an_attribute_called_optimizers_wins():
    model = two_layers(optimizer={"body": "adam", "head": "sgd"})
    assert list(model.optimizers) == ["body", "head"]
    assert isinstance(model.optimizer, keras.Optimizer)
    model.optimizers = ["mine"]
    model.fit_custom(X, Y, verbose=0, engine="eager")
    assert (model.optimizers, int(model.optimizer.iterations)) == (["mine"], 1)


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_metrics_and_the_global_seed_may_first_be_used_inside_a_branch_or_a_loop(method):
    def noisy(model, data, training):
        return model.imitation(data, training) + keras.random.normal((), seed=model.seeds)

    keras.utils.set_random_seed(0)
    model = Distiller()
    model.seeds = (
        keras.random.SeedGenerator() if BACKEND == "jax" else None
    )  # It has no global one.
    model.compile({"student": Update(SGD(0.0), loss=noisy, every=2, repeat=2)}, metrics=["mae"])
    logs = getattr(model, method)(X, Y, batch_size=12, verbose=0).history
    assert_close(logs["mae"], [np.mean(abs(model.student.predict_on_batch(X) - Y))])
    assert counters(model) == [2]
