"""A custom step in TensorFlow's own terms, beside Keras's `fit`."""

import pytest
import tensorflow as tf
from fit_cases import (
    Subclassed,
    assert_keras_methods_are_unchanged,
    assert_trains_as_in_fit,
    of_class,
)


class CustomStep(Subclassed):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            errors = tf.abs(self(x) - y)
            loss = tf.reduce_mean(errors)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {
            "loss": loss,
            "nested": {"one": 1},
            "range": tf.stack([tf.reduce_min(errors), loss]),
        }


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["xla", "graph"])
def test_renaming_fit_changes_nothing(engine):
    assert_trains_as_in_fit(of_class(CustomStep), engine)


@pytest.mark.slow
def test_the_mixin_leaves_keras_methods_alone():
    assert_keras_methods_are_unchanged(of_class(CustomStep))
