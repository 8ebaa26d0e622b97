"""A short check of an installation, on the device that Keras uses: an accelerator, if any.

It asks for no equal bits, since a GPU may add numbers up in any order, and multiply in TF32.
"""

import sys

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close
from keras import layers

import kerasloop

TOLERANCE = 5e-3
TOKENS = np.random.default_rng(0).integers(20, size=(64, 6), dtype="int32")
LABELS = TOKENS[:, -1] % 2
BODIES = {
    "dense": lambda: [layers.Flatten(), layers.Dense(8, "tanh"), layers.BatchNormalization()],
    "convolutional": lambda: [layers.Conv1D(8, 3, activation="tanh"), layers.Flatten()],
    "recurrent": lambda: [layers.LSTM(8)],
}


def classifier(body, optimizer):
    keras.utils.set_random_seed(0)
    words = layers.Embedding(20, 4, "he_normal", name="words")
    stack = [keras.Input((6,), dtype="int32"), words, *body]
    model = kerasloop.mix_in(keras.Sequential([*stack, layers.Dense(2, "softmax")]))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def has_accelerator():
    library = sys.modules[BACKEND]
    if BACKEND == "tensorflow":
        return any(one.device_type != "CPU" for one in library.config.get_visible_devices())
    if BACKEND == "jax":
        return library.default_backend() != "cpu"
    return not keras.ops.zeros(()).is_cpu


@pytest.mark.parametrize("body", BODIES)
def test_it_trains_as_fit_does_and_on_the_same_device(body):
    models = {}
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        model = models[method] = classifier(BODIES[body](), keras.optimizers.SGD(0.3))
        before = model.get_weights()[-2]
        getattr(model, method)(TOKENS, LABELS, 8, epochs=2, shuffle=False, verbose=0)
        assert np.abs(model.get_weights()[-2] - before).max() > 4 * TOLERANCE
        place = str(model.weights[0].value.device).lower()
        assert ("cpu" not in place) == has_accelerator()
    assert_close(*models.values(), TOLERANCE)


def test_two_optimizers_dropout_and_named_sets_resume(tmp_path):
    def script(epochs, folder):
        body = [layers.Flatten(), layers.Dropout(0.3, seed=1)]
        model = classifier(body, {"words": keras.optimizers.SGD(1.0, 0.9), "default": "sgd"})
        sets = {"all": (TOKENS, LABELS), "some": (TOKENS[:32], LABELS[:32])}
        model.fit_custom(
            TOKENS, LABELS, 8, epochs, 0, validation_data=sets, checkpoint=tmp_path / folder
        )
        return model

    script(2, "stopped")
    resumed, unbroken = script(4, "stopped"), script(4, "unbroken")
    assert_close(resumed, unbroken, TOLERANCE)
    assert_close(resumed.history, unbroken.history, TOLERANCE)
    assert np.all(np.diff(resumed.history.history["val_all_loss"]) < 0)
