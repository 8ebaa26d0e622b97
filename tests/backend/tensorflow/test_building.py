"""What is built during the first step must be built once, not at every step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, regression, two_layers

import kerasloop

X, Y = regression(8)
OPTIONS = {"batch_size": 2, "shuffle": False, "verbose": 0}


class CustomStep(kerasloop.CustomFitModel, keras.Model):
    def __init__(self, layer, optimizer):
        super().__init__()
        self.layer, self.own_optimizer = layer, optimizer
        self.compile()

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.layer(data[0]) - data[1]) ** 2)
        weights = self.layer.trainable_weights
        self.own_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


def compiled_schedule_free():
    return two_layers(optimizer=keras.optimizers.ScheduleFreeAdamW(0.1))


def own_schedule_free():
    keras.utils.set_random_seed(0)
    return CustomStep(keras.layers.Dense(1), keras.optimizers.ScheduleFreeAdamW(0.1))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="needs it in Keras")
@pytest.mark.parametrize("engine", ["graph", "xla"])
@pytest.mark.parametrize("make", [compiled_schedule_free, own_schedule_free])
def test_an_optimizer_that_starts_from_a_copy_of_the_weights(make, engine):
    expected, model = make(), make()
    for start in range(0, len(X), 2):
        expected.train_step((tf.constant(X[start : start + 2]), tf.constant(Y[start : start + 2])))
    model.fit_custom(X, Y, engine=engine, **OPTIONS)
    assert_close(model, expected)


def test_a_layer_whose_build_assigns_trains_as_in_fit():
    class Halving(keras.layers.Dense):
        def build(self, input_shape):
            super().build(input_shape)
            self.kernel.assign(self.kernel / 2)

    models = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        models.append(CustomStep(Halving(1), keras.optimizers.SGD(0.1)))
        getattr(models[-1], method)(X, Y, **OPTIONS)
    assert_close(*models)


def test_a_metric_that_sets_itself_up_at_its_first_batch_counts_them_all():
    class Rows(keras.Metric):
        def update_state(self, y, y_pred, sample_weight=None):
            if not self.variables:
                self.rows = self.add_variable((), "zeros")
                self.reset_state()
            self.rows.assign_add(y.shape[0])

        def result(self):
            return self.rows

    history = two_layers(metrics=[Rows(name="rows")]).fit_custom(X, Y, **OPTIONS)
    np.testing.assert_equal(history.history["rows"], [8])
