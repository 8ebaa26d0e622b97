"""A step that runs as plain Python, where a breakpoint and an `if` on a tensor just work.

Like every `train_step`, it is written for one backend: TensorFlow.
Pass `--debug` to stop in the debugger at the short last batch.
"""

import sys

import digits
import keras
import tensorflow as tf
from keras import layers

import kerasloop

BATCH_SIZE = 64  # 1,200 rows leave a last batch of 48.


class Classifier(kerasloop.CustomFitModel, keras.Sequential):
    debug = False
    skipped = 0

    def train_step(self, data):
        images, labels = data
        with tf.GradientTape() as tape:
            scores = self(images, training=True)
            loss = self.compute_loss(images, labels, scores)
        if self.debug and len(labels) < BATCH_SIZE:
            breakpoint()
        if loss < 0.15:  # There is little to learn from this batch.
            self.skipped += 1
        else:
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
        self.metrics[0].update_state(loss, sample_weight=len(labels))  # Keras's mean of the loss.
        return self.compute_metrics(images, labels, scores)


def main(epochs: int = 20, debug: bool = False) -> Classifier:
    keras.utils.set_random_seed(0)
    training, validation, _ = digits.load()
    model = Classifier([layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(10, "softmax")])
    model.debug = debug
    model.compile(
        keras.optimizers.Adagrad(0.3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit_custom(*training, BATCH_SIZE, epochs, validation_data=validation, engine="eager")
    print(f"Skipped {model.skipped} easy batches.")
    return model


if __name__ == "__main__":
    main(debug="--debug" in sys.argv)
