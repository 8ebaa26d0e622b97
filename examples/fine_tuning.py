"""A pretrained ResNet from KerasHub, fine-tuned on the digits: first its head, then all of it."""

import pathlib

import digits
import keras
import keras_hub
import numpy as np

import kerasloop


def as_photos(images: np.ndarray, labels: np.ndarray) -> digits.Examples:
    """Returns colour images of 0 to 255. The task itself resizes and normalizes them."""
    return np.repeat(images[..., None] * 255, 3, axis=-1).astype("uint8"), labels


def main(folder: pathlib.Path = pathlib.Path("runs/fine_tuning"), epochs: int = 3) -> list[float]:
    keras.utils.set_random_seed(0)
    training, validation, test = (as_photos(*examples) for examples in digits.load())
    task = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    task.preprocessor.image_size = (48, 48)  # Small, so that a CPU is enough.
    kerasloop.mix_in(task)

    adam = keras.optimizers.Adam
    phases = {"head": adam(1e-2), "all": {"backbone": adam(3e-4), "default": adam(1e-3)}}
    accuracies = []
    for phase, optimizer in phases.items():
        task.backbone.trainable = phase == "all"
        for layer in task.backbone.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False  # Keeps the statistics that the head has learned with.
        task.compile(optimizer=optimizer, metrics=["accuracy"])
        task.fit_custom(
            *training, epochs=epochs, validation_data=validation, checkpoint=folder / phase
        )
        accuracies.append(task.evaluate(*test, verbose=0)[1])
        print(f"Accuracy on held-out digits after training {phase!r}: {accuracies[-1]:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
