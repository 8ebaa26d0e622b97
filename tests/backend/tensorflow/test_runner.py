"""A custom step in TensorFlow's own terms, beside Keras's `fit`."""

import keras
import pytest
import tensorflow as tf
from classic import classic_gan
from fit_cases import (
    Subclassed,
    assert_keras_methods_are_unchanged,
    assert_trains_as_in_fit,
    of_class,
)
from helpers import assert_close, user_warnings
from recipes import FIT, X

import kerasloop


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


def test_a_custom_loss_in_fit_takes_batches_of_unknown_rank():
    def mean(model, data, training):
        return tf.reduce_mean(data) + 0 * model.weights[0]

    model = kerasloop.mix_in(keras.Model())
    model.add_weight((), "zeros")
    model.compile({"default": kerasloop.Update("sgd", loss=mean)})
    batches = [[1.0, 1.0, 1.0], [9.0]]
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=tf.TensorSpec(None))
    assert model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0).history["loss"] == [3]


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
