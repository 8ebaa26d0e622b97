"""A mean teacher learns the digits from five labels a class and the unlabelled rest."""

import digits
import keras
import numpy as np
from keras import layers, ops

import kerasloop

LABELS_PER_CLASS = 5
CONFIDENCE = 0.95  # From which the teacher's guess counts as a label.
MOMENTUM = 0.99


def network() -> keras.Sequential:
    noise = [layers.Dropout(0.2), layers.GaussianNoise(0.2)]  # Only in training.
    hidden = [layers.Dense(128, "relu") for _ in range(2)]
    stack = [layers.Flatten(), *noise, *hidden, layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((8, 8)), *stack])


class MeanTeacher(kerasloop.CustomFitModel, keras.Model):
    """A student sees noisy images. Its teacher, a moving average of it, sees clean ones."""

    def __init__(self, **kwargs) -> None:
        super().__init__(**kwargs)
        self.student, self.teacher = network(), network()
        self.teacher.set_weights(self.student.get_weights())
        self.teacher.trainable = False

    def call(self, images):
        return self.teacher(images)

    def student_errors(self, images, labels):
        return ops.sparse_categorical_crossentropy(labels, self.student(images, training=True))

    def supervised_loss(self, data, training):
        return ops.mean(self.student_errors(*data["labelled"]))

    def semi_supervised_loss(self, data, training):
        guesses = self.teacher(data["unlabelled"])
        is_sure = ops.cast(ops.max(guesses, axis=1) > CONFIDENCE, guesses.dtype)
        errors = self.student_errors(data["unlabelled"], ops.argmax(guesses, axis=1))
        return self.supervised_loss(data, training) + ops.mean(is_sure * errors)

    def update_teacher(self) -> None:
        for average, weight in zip(self.teacher.weights, self.student.weights, strict=True):
            average.assign(MOMENTUM * average + (1 - MOMENTUM) * weight)


def accuracy(loss: str, seed: int, steps: int) -> float:
    """Returns the test accuracy after training. The seed also chooses the labelled images."""
    keras.utils.set_random_seed(seed)
    (images, labels), _, test = digits.load()
    by_class = [np.random.permutation(np.flatnonzero(labels == digit)) for digit in range(10)]
    known = np.concatenate([rows[:LABELS_PER_CLASS] for rows in by_class])
    members = {
        "labelled": (images[known], labels[known]),
        "unlabelled": np.delete(images, known, 0),
    }

    model = MeanTeacher()
    update = kerasloop.Update("adam", loss=loss, after="update_teacher", validate=False)
    model.compile({"student": update}, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit_custom(kerasloop.Zip(members, batch_size=50), steps_per_epoch=steps, verbose=0)
    return model.evaluate_custom(*test, verbose=0)["accuracy"]


def main(seeds: int = 5, steps: int = 4000) -> list[float]:
    means = []
    for label, loss in [
        ("The labels alone", "supervised_loss"),
        ("With the unlabelled images", "semi_supervised_loss"),
    ]:
        found = [accuracy(loss, seed, steps) for seed in range(seeds)]
        means.append(float(np.mean(found)))
        print(f"{label}: {means[-1]:.1%} ({min(found):.1%} to {max(found):.1%}, {seeds} seeds)")
    return means


if __name__ == "__main__":
    main()
