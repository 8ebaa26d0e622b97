"""Updates beside plain `GradientTape` loops."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from adversarial import Gan, classic_gan, small, wgan
from helpers import ENGINES, assert_close, batches_of, regression, two_layers, user_warnings, values
from keras import layers
from keras.optimizers import SGD, Adam

import kerasloop
from kerasloop import Update

X, Y = regression(12)
FIT = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}


def descend(optimizer, tape, loss, part):
    optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)


def by_hand(step):
    """Runs `step(x, y)`, which yields logs, and returns their epoch means."""
    history = collections.defaultdict(list)
    for _ in range(FIT["epochs"]):
        seen = collections.defaultdict(list)
        for x, y in batches_of(X, Y):
            for key, value in step(tf.constant(x), tf.constant(y)):
                seen[key].append(float(value))
        for key, numbers in seen.items():
            history[key].append(np.mean(numbers))
    return dict(history)


def with_total(history, *names):
    return history | {"loss": np.sum([history[f"{name}_loss"] for name in names], axis=0).tolist()}


class FineTuning:
    data = X, Y

    @staticmethod
    def model():
        return two_layers(optimizer={"body": Adam(0.01), "default": SGD(0.1)}, metrics=["mae"])

    @staticmethod
    def reference(model):
        slow, fast = Adam(0.01), SGD(0.1)

        def step(x, y):
            with tf.GradientTape(persistent=True) as tape:
                error = model(x) - y
                loss = tf.reduce_mean(error**2)
            gradients = [tape.gradient(loss, layer.weights) for layer in model.layers]
            slow.apply(gradients[0], model.layers[0].weights)
            fast.apply(gradients[1], model.layers[1].weights)
            return [("loss", loss), ("mae", tf.reduce_mean(abs(error)))]

        return by_hand(step)


class SharedPass:
    data = (X,)

    @staticmethod
    def model():
        keras.utils.set_random_seed(0)
        model = Gan()
        critic = Update(SGD(0.5), loss=model.both_losses)
        model.compile({"critic": critic, "generator": Update(SGD(0.3), loss=Gan.both_losses)})
        return model

    @staticmethod
    def reference(model):
        def step(x, _):
            with tf.GradientTape(persistent=True) as tape:
                found = model.both_losses(x, True)
            rates = {"critic": 0.5, "generator": 0.3}
            moves = [
                (weight, rate * tape.gradient(found[name], weight))
                for name, rate in rates.items()
                for weight in getattr(model, name).weights
            ]
            for weight, move in moves:
                weight.assign_sub(move)
            return [(f"{key}_loss" if key in rates else key, value) for key, value in found.items()]

        return with_total(by_hand(step), "critic", "generator")


class WganGp:
    data = (X,)
    model = staticmethod(wgan)

    @staticmethod
    def reference(model):
        for_critic, for_generator = Adam(0.01, epsilon=1e-3), Adam(0.02)

        def step(x, _):
            for _ in range(5):
                with tf.GradientTape() as tape:
                    found = model.critic_loss(x, True)
                descend(for_critic, tape, found["critic"], model.critic)
                yield from [("critic_loss", found["critic"]), ("penalty", found["penalty"])]
            with tf.GradientTape() as tape:
                loss = model.generator_loss(x, True)
            descend(for_generator, tape, loss, model.generator)
            yield "generator_loss", loss

        return with_total(by_hand(step), "critic", "generator")


def evidence_bound(model, x, training):
    mean, log_variance = tf.split(model.encoder(x), 2, axis=1)
    # Uniform noise, which XLA and the graph draw differently, is replaced by a fixed function.
    code = mean + tf.exp(log_variance / 2) * tf.sin(50 * x[:, :2])
    error = tf.reduce_mean((model.decoder(code) - x) ** 2)
    divergence = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
    return {"default": error + divergence, "error": error, "divergence": divergence}


class Vae:
    data = (X,)

    @staticmethod
    def model():
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(keras.Model())
        model.encoder, model.decoder = small(None, 4), small(None, 3)
        model.compile({"default": Update(Adam(0.01), loss=evidence_bound)})
        return model

    @staticmethod
    def reference(model):
        optimizer = Adam(0.01)

        def step(x, _):
            with tf.GradientTape() as tape:
                found = evidence_bound(model, x, True)
            descend(optimizer, tape, found["default"], model)
            return [(key.replace("default", "default_loss"), v) for key, v in found.items()]

        return with_total(by_hand(step), "default")


class Distiller(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = small(3, 1), small(3, 1)
        self.teacher.trainable = False

    def imitation(self, data, training):
        x, y = data
        y_pred = self.student(x, training=training)
        self.compute_metrics(x, y, y_pred)
        return tf.reduce_mean((y_pred - self.teacher(x)) ** 2)


class Distillation:
    data = X, Y

    @staticmethod
    def model():
        keras.utils.set_random_seed(0)
        model = Distiller()
        model.compile({"student": Update(SGD(0.1), loss="imitation")}, metrics=["mae"])
        return model

    @staticmethod
    def reference(model):
        optimizer = SGD(0.1)

        def step(x, y):
            with tf.GradientTape() as tape:
                y_pred = model.student(x)
                loss = tf.reduce_mean((y_pred - model.teacher(x)) ** 2)
            descend(optimizer, tape, loss, model.student)
            return [("student_loss", loss), ("mae", tf.reduce_mean(abs(y_pred - y)))]

        return with_total(by_hand(step), "student")


@functools.cache
def expected(recipe):
    model = recipe.model()
    return model, recipe.reference(model)


@pytest.mark.slow
@pytest.mark.parametrize("how", [*ENGINES, "fit"])
@pytest.mark.parametrize("recipe", [FineTuning, SharedPass, WganGp, Vae, Distillation])
def test_a_recipe_equals_its_tape_loop(recipe, how):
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


def test_evaluating_calls_each_loss_once_and_moves_nothing():
    model, calls = wgan(run_eagerly=True), []
    model.fit_custom(X, **FIT)
    critic, generator = model.critic_loss(X, False), model.generator_loss(X, False)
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
        return tf.reduce_mean(x) + 0 * self.critic

    def of_generator(self, x, training):
        return tf.reduce_mean(x) + 0 * self.generator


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
    logs = model.fit_custom(column(6), validation_data=(column(2),), engine="graph", verbose=0)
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
            super().update_state(tf.ones_like(y))

    updates = {"body": Update("sgd", repeat=3, every=2), "head": Update("sgd", every=3)}
    model = two_layers(optimizer=updates, metrics=[Rows(name="rows")])
    logs = model.fit_custom(X, Y, batch_size=2, steps_per_epoch=1, epochs=7, verbose=0).history
    assert counters(model) == [12, 3]
    assert logs["rows"] == [2] * 5  # Nothing ran at steps 1 and 5.
    assert len(logs["loss"]) == 5


def test_updates_with_different_losses_may_share_variables():
    def decay(model, data, training):
        return tf.reduce_sum(model.get_layer("head").kernel ** 2) / 2

    model = two_layers(optimizer={"default": SGD(0.0), "body": SGD(0.0)})
    updates = {"all": Update(SGD(0.0), model), "decay": Update(SGD(0.5), "head", decay)}
    model.compile(updates, "mse")
    kernel, loss = model.layers[1].kernel.numpy(), np.mean((model(X) - Y) ** 2)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        logs = model.fit_custom(X, Y, verbose=0).history
    assert_close(model.layers[1].kernel, kernel / 2)
    assert_close(logs, {"loss": [loss], "decay_loss": [np.sum(kernel**2) / 2]})


def test_a_custom_loss_is_the_whole_objective():
    dense = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(9.0), use_bias=False)
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), dense]))
    model.compile({"default": Update("sgd", loss=lambda m, x, _: 0 * tf.reduce_sum(m(x)))})
    before = model.get_weights()
    assert model.fit_custom(X, verbose=0, engine="eager").history["loss"] == [0]
    assert_close(model.get_weights(), before, tolerance=0)


@pytest.mark.slow
def test_a_classic_gan_trains_with_no_other_change():
    plain, model = classic_gan(mixed=False), classic_gan()
    assert_close(model.fit_custom(X, engine="graph", **FIT), plain.fit(X, **FIT))
    assert_close(model, plain)
    scheduler = keras.callbacks.LearningRateScheduler(lambda _, rate: rate)
    with user_warnings() as warned:
        assert model.fit_custom(X, callbacks=[scheduler], **FIT).engine == "xla"
    assert len(warned) == 1
    assert "plain attributes" in warned[0]


def test_a_custom_step_may_drive_the_optimizers_by_name_or_all_at_once():
    class ByName(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape(persistent=True) as tape:
                loss = self.compute_loss(*data, self(data[0]))
            gradients = [tape.gradient(loss, layer.weights) for layer in self.layers]
            for name, found, layer in zip(("slow", "fast"), gradients, self.layers, strict=True):
                self.optimizers[name].apply(found, layer.weights)
            return {"loss": loss}

    class AtOnce(keras.Sequential):
        def train_step(self, data):
            return keras.Sequential.train_step(self, data)

    class Extending(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) | {"more": 1}

    for cls, names in [
        (ByName, ("slow", "fast")),
        (AtOnce, ("body", "head")),
        (Extending, ("body", "head")),
    ]:
        model = kerasloop.mix_in(cls([keras.Input((3,)), *two_layers().layers]))
        model.compile(dict(zip(names, (Adam(0.01), SGD(0.1)), strict=True)), "mse")
        model.fit_custom(X, Y, validation_data=(X, Y), engine="graph", **FIT)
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
        return model.imitation(data, training) + keras.random.normal(())

    keras.utils.set_random_seed(0)
    model = Distiller()
    model.compile({"student": Update(SGD(0.0), loss=noisy, every=2, repeat=2)}, metrics=["mae"])
    logs = getattr(model, method)(X, Y, batch_size=12, verbose=0).history
    assert_close(logs["mae"], [np.mean(abs(model.student(X) - Y))])
    assert counters(model) == [2]
