"""TensorFlow's variables and random operations in a run that is resumed."""

import keras
import numpy as np
import pytest
import runs
import tensorflow as tf
from helpers import EAGER, Tape, regression, two_layers, user_warnings

X, Y = regression(20)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_stateful_random_op_gets_one_warning_and_a_seed_generator_none(tmp_path, engine):
    class Random(Tape):
        def train_step(self, data):
            return super().train_step(data) | {"noise": tf.random.normal(())}

    options = {"epochs": 2, "engine": engine, "verbose": 0}
    seeded = runs.network()
    seeded.compile("sgd", "mse")
    with user_warnings() as warned:
        Random().fit_custom(X, checkpoint=tmp_path / "a", **options)
        seeded.fit_custom(X, Y, checkpoint=tmp_path / "b", **options)
    assert len(warned) == 1
    assert "RandomStandardNormal" in warned[0]
    assert "SeedGenerator" in warned[0]


def test_tensorflow_variables_and_generators_on_the_model_are_saved(tmp_path):
    class Plain(Tape):
        def __init__(self):
            super().__init__()
            self.total, self.rng = tf.Variable(0.0), tf.random.Generator.from_seed(1)

        def train_step(self, data):
            return {"total": self.total.assign_add(self.rng.normal(())) + 0}

    Plain().fit_custom(X, epochs=2, checkpoint=tmp_path, **EAGER)
    resumed = Plain().fit_custom(X, epochs=4, checkpoint=tmp_path, **EAGER)
    assert resumed.history == Plain().fit_custom(X, epochs=4, **EAGER).history


def with_state_outside_the_model(epochs, folder, engine):
    model, seed, count = two_layers(), keras.random.SeedGenerator(1), tf.Variable(0.0)
    unchanged = tf.Variable(np.ones(100_000, "float32"))
    alike = [tf.Variable(0) for _ in range(6)]

    def loss(y, y_pred):
        tf.cond(y[0, 0] > 0, lambda: count.assign_add(unchanged[0]), lambda: count + 0)
        for amount, variable in enumerate(alike):
            variable.assign_add(amount)
        return (y_pred - count * keras.random.normal((), seed=seed)) ** 2

    model.compile("sgd", loss)
    history = model.fit_custom(X, Y, 5, epochs, 0, checkpoint=folder, engine=engine)
    return runs.outcome(model, history), float(count), list(map(int, alike))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_what_the_step_changes_outside_the_model_is_saved(tmp_path, engine):
    with_state_outside_the_model(2, tmp_path, engine)
    resumed = with_state_outside_the_model(3, tmp_path, engine)
    assert resumed == with_state_outside_the_model(3, None, engine)
    assert max(path.stat().st_size for path in tmp_path.glob("*/state.bin")) < 100_000


def test_the_eager_engine_warns_that_it_cannot_save_that(tmp_path):
    with user_warnings() as warned:
        with_state_outside_the_model(2, tmp_path, "eager")
    assert len(warned) == 1
    assert "that the model does not hold" in warned[0]


@pytest.mark.parametrize("is_held", [True, False])
def test_a_trace_inside_an_eager_step_warns_only_of_what_the_model_does_not_hold(tmp_path, is_held):
    model, count = two_layers(), tf.Variable(0.0)
    model.count = count if is_held else None

    @tf.function
    def loss(y, y_pred):
        tf.cond(y[0, 0] > 0, lambda: count.assign_add(1), lambda: count + 0)
        return (y_pred - y) ** 2

    model.compile("sgd", loss)
    with user_warnings() as warned:
        model.fit_custom(X, Y, 5, verbose=0, checkpoint=tmp_path, engine="eager")
    assert ["does not hold" in text for text in warned] == ([] if is_held else [True])


def with_a_weight_that_a_callback_raises(epochs, folder, engine, size=1):
    model, weight = two_layers(), tf.Variable(np.ones(size, "float32"), name="kl_weight")
    model.compile("sgd", lambda y, y_pred: weight[0] * (y_pred - y) ** 2)
    anneal = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weight.assign(weight * 1.5))
    with user_warnings() as warned:
        history = model.fit_custom(X, Y, 10, epochs, 0, [anneal], checkpoint=folder, engine=engine)
    return history.history, warned


def test_a_small_variable_that_the_step_only_reads_is_saved(tmp_path):
    assert with_a_weight_that_a_callback_raises(2, tmp_path, "graph")[1] == []
    resumed = with_a_weight_that_a_callback_raises(3, tmp_path, "graph")
    assert resumed == with_a_weight_that_a_callback_raises(3, None, "graph")
    (warning,) = with_a_weight_that_a_callback_raises(4, tmp_path, "graph", size=2)[1]
    assert "no longer fit" in warning


@pytest.mark.parametrize(("engine", "size"), [("eager", 1), ("graph", 100_000)])
def test_a_variable_that_is_read_and_not_saved_is_named(tmp_path, engine, size):
    (warning,) = with_a_weight_that_a_callback_raises(2, tmp_path, engine, size)[1]
    assert "not saved: 'kl_weight'." in warning
