"""Under XLA a random key is derived behind a barrier, which changes no number."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, regression
from keras import layers

import kerasloop

X, Y = regression(16)


def trained(method, *stack, **options):
    """Returns the model, and the number of barriers in each of its traces."""
    barriers = []

    class Looking(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            kinds = [operation.type for operation in data[0].graph.get_operations()]
            barriers.append(kinds.count("XlaOptimizationBarrier"))
            return logs

    keras.utils.set_random_seed(0)
    noise = [layers.GaussianNoise(0.5, seed=1), layers.Dropout(0.5, seed=2)]
    model = Looking([keras.Input(X.shape[1:]), *stack, *noise, layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    getattr(model, method)(X, Y, batch_size=4, shuffle=False, verbose=0)
    return model, barriers


def test_each_draw_has_a_barrier_and_the_numbers_are_those_of_fit():
    ours, barriers = trained("fit_custom", jit_compile=True)
    theirs, none = trained("fit", jit_compile=True)
    assert (ours.history.engine, barriers[-1], set(none)) == ("xla", 2, {0})
    assert_close(ours, theirs, 1e-6)


def test_a_step_that_ends_up_on_the_graph_has_none():
    printing = layers.Lambda(lambda x: (tf.print("", end=""), x)[1], output_shape=X.shape[1:])
    ours, barriers = trained("fit_custom", printing)
    assert (ours.history.engine, barriers[0], barriers[-1]) == ("graph", 2, 0)
    assert_close(ours, trained("fit", printing)[0], 0)


def test_a_model_with_convolutions_is_traced_no_more_often_than_on_the_graph():
    def traces(**options):
        stack = [layers.Reshape((-1, 1)), layers.Conv1D(512, 1), layers.Conv1D(512, 1)]
        model, barriers = trained("fit_custom", *stack, layers.Flatten(), **options)
        assert model.history.engine == "graph"
        return barriers

    assert traces() == traces(jit_compile=False)


def test_a_bad_batch_among_random_steps_still_gets_tensorflows_error():
    stack = [keras.Input((1,), dtype="int32"), layers.Embedding(5, 2), layers.Dropout(0.5)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"5 is not in \[0, 5\)"):
        model.fit_custom(np.arange(6)[:, None], np.ones((6, 1, 2)), 1, shuffle=False, verbose=0)
    assert model.history.engine == "xla"
