"""Three spiral arms from an endless generator, with two optimizers and two validation sets."""

import pathlib
from collections.abc import Iterator

import keras
import numpy as np
from keras import layers

import kerasloop


def spirals(count: int, noise: float = 0.03) -> tuple[np.ndarray, np.ndarray]:
    """Returns points in a plane, and the arm that each lies on."""
    arms, radii = np.random.randint(3, size=count), np.random.uniform(0.2, 1, (count, 1))
    angles = 2 * np.pi * (arms[:, None] / 3 + radii)
    points = radii * np.hstack([np.cos(angles), np.sin(angles)])
    return points + np.random.normal(0, noise, points.shape), arms


def endless() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    while True:
        yield spirals(32)


def main(
    folder: pathlib.Path = pathlib.Path("runs/quickstart"), optimizer: keras.Optimizer | None = None
) -> tuple[float, str]:
    keras.utils.set_random_seed(0)
    backbone = keras.Sequential([layers.Dense(64, "relu") for _ in range(2)], name="backbone")
    model = keras.Sequential([keras.Input((2,)), backbone, layers.Dense(3, name="head")])

    by_part = {"backbone": keras.optimizers.Adam(1e-3), "head": keras.optimizers.SGD(0.05)}
    kerasloop.mix_in(model).compile(
        optimizer=optimizer or by_part,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit_custom(
        endless(),
        steps_per_epoch=500,
        epochs=10,
        validation_data={"clean": spirals(512), "noisy": spirals(512, noise=0.06)},
        callbacks=[
            keras.callbacks.EarlyStopping("val_noisy_loss", patience=3),
            keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        ],
    )

    _, accuracy = keras.models.load_model(folder / "best.keras").evaluate(*spirals(1024), verbose=0)
    print(f"Accuracy on new points: {accuracy:.1%} (engine: {history.engine})")
    return accuracy, history.engine


if __name__ == "__main__":
    main()
