"""Digits from an endless generator, with two optimizers and two validation sets."""

import pathlib
from collections.abc import Iterator

import digits
import keras
import numpy as np
from keras import layers

import kerasloop


def noisy(images: np.ndarray, level: float) -> np.ndarray:
    return images + np.random.normal(0, level, images.shape)


def augmented(images: np.ndarray, labels: np.ndarray) -> Iterator[digits.Examples]:
    while True:
        rows = np.random.randint(len(images), size=32)
        yield noisy(images[rows] * np.random.uniform(0.8, 1.2), 0.15), labels[rows]


def main(
    folder: pathlib.Path = pathlib.Path("runs/quickstart"), optimizer: keras.Optimizer | None = None
) -> tuple[float, str]:
    keras.utils.set_random_seed(0)
    training, (images, labels), test = digits.load()

    backbone = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(64, "relu")]
    model = keras.Sequential(
        [
            keras.Input((8, 8)),
            keras.Sequential(backbone, name="backbone"),
            layers.Dense(10, name="head"),
        ]
    )
    by_part = {"backbone": keras.optimizers.Adam(1e-3), "head": keras.optimizers.SGD(0.05)}
    kerasloop.mix_in(model).compile(
        optimizer=optimizer or by_part,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit_custom(
        augmented(*training),
        steps_per_epoch=500,
        epochs=30,
        validation_data={"clean": (images, labels), "noisy": (noisy(images, 0.2), labels)},
        callbacks=[
            keras.callbacks.EarlyStopping("val_noisy_loss", patience=3),
            keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        ],
    )

    _, accuracy = keras.models.load_model(folder / "best.keras").evaluate(*test, verbose=0)
    print(f"Accuracy on held-out digits: {accuracy:.1%} (engine: {history.engine})")
    return accuracy, history.engine


if __name__ == "__main__":
    main()
