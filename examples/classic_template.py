"""The loop that most people write first, as one call.

Nadam, regularization losses, training data of unknown length that restarts, several validation
sets, built-in callbacks, and a `History` to plot.
"""

import pathlib

import digits
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import kerasloop


def main(
    folder: pathlib.Path = pathlib.Path("runs/classic"), epochs: int = 30
) -> keras.callbacks.History:
    keras.utils.set_random_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    training, (images, labels), _ = digits.load()
    batches = (
        tf.data.Dataset.from_tensor_slices(training)
        .filter(lambda image, label: tf.reduce_sum(image) > 15)  # So the length is unknown.
        .shuffle(1000)
        .batch(32)
    )

    hidden = layers.Dense(64, "elu", kernel_regularizer=keras.regularizers.L2(1e-4))
    model = keras.Sequential(
        [keras.Input((8, 8)), layers.Flatten(), hidden, layers.Dense(10, "softmax")]
    )
    kerasloop.mix_in(model).compile(
        keras.optimizers.Nadam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    history = model.fit_custom(
        batches,
        steps_per_epoch=50,
        epochs=epochs,
        validation_data={
            "clean": (images, labels),
            "faint": (images / 2, labels),
            "noisy": (images + np.random.normal(0, 0.25, images.shape), labels),
        },
        validation_freq={"faint": 2, "noisy": 3},
        callbacks=[
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
            keras.callbacks.EarlyStopping(patience=8, restore_best_weights=True),
            keras.callbacks.CSVLogger(folder / "log.csv"),
        ],
    )
    kerasloop.plot_history(history).savefig(folder / "history.png")
    return history


if __name__ == "__main__":
    main()
