"""Models and data on which `fit_custom` is compared with Keras's `fit`."""

import keras
import numpy as np
from helpers import (
    BACKEND,
    FIT_ENGINE,
    Calls,
    assert_close,
    compiled_for,
    dropout_as_in_fit,
    regression,
    two_layers,
)
from keras import layers

import kerasloop

X, Y = regression(22)
LABELS = (Y[:, 0] > 0).astype("int64")
WEIGHTS = np.linspace(0.1, 2, 22).astype("float32")


def sequential():
    regularized = layers.Dense(4, "relu", kernel_regularizer="l2", activity_regularizer="l1")
    stack = [
        regularized,
        layers.BatchNormalization(),
        dropout_as_in_fit(0.3),
        layers.Dense(2, "softmax"),
    ]
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    return keras.Sequential(stack), options, {"x": X, "y": LABELS, "class_weight": {0: 1, 1: 3}}


def functional():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, layers.Dense(1)(layers.Dense(4, "tanh")(inputs)))
    options = {"loss": "mse", "metrics": ["mae"], "weighted_metrics": ["mae"]}
    return model, options, {"x": X, "y": Y, "sample_weight": WEIGHTS}


def masked():
    """Every row has as many tokens, so that `fit` is right to weigh a batch by its rows."""
    rng = np.random.default_rng(0)
    tokens = rng.permuted(rng.integers(1, 4, size=(22, 5)) * (np.arange(5) < 3), axis=1)
    stack = [layers.Embedding(4, 3, mask_zero=True), layers.Dense(4, "softmax")]
    # On JAX, `fit` drops the mask before training's metrics: a listed difference.
    metrics = None if BACKEND == "jax" else ["accuracy"]
    options = {"loss": "sparse_categorical_crossentropy", "weighted_metrics": metrics}
    return keras.Sequential(stack), options, {"x": tokens, "y": tokens}


def multi_output():
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    hidden = layers.Dense(4)(layers.concatenate(list(inputs.values())))
    outputs = [
        layers.Dense(1, name="value")(hidden),
        layers.Dense(1, "sigmoid", name="sign")(hidden),
    ]
    options = {
        "loss": ["mse", "binary_crossentropy"],
        "loss_weights": [1.0, 0.5],
        "metrics": [["mae"], ["accuracy"]],
    }
    data = {"x": {"a": X, "b": Y}, "y": [Y, LABELS], "sample_weight": WEIGHTS}
    # Whole batches, since `fit` gives a short one the weight 1 in each output's loss.
    return keras.Model(inputs, outputs), options, keras.tree.map_structure(lambda a: a[:20], data)


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.out = layers.Dense(4, "tanh"), layers.Dense(1)

    def call(self, x):
        self.add_loss(0.01 * keras.ops.mean(x) ** 2)
        return self.out(self.hidden(x))


class CustomLossAndMetrics(Subclassed):
    def compute_loss(self, x, y, y_pred, sample_weight):
        return keras.ops.mean((y - y_pred) ** 4)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, y, y_pred), "largest": keras.ops.max(y_pred)}


def of_class(cls):
    return lambda: (cls(), {"loss": "mse"}, {"x": X, "y": Y})


def trained(make, engine, method, mixed=True, watch=True, **extra):
    keras.utils.set_random_seed(1)
    model, options, data = make()
    model = kerasloop.mix_in(model) if mixed else model
    model.compile("adam", **compiled_for(engine), **options)
    calls = Calls()
    history = getattr(model, method)(
        **data,
        batch_size=4,
        epochs=3,
        initial_epoch=1,
        shuffle=False,
        verbose=0,
        validation_data=(data["x"], data["y"]),
        callbacks=[calls] * watch,
        **extra,
    )
    return model, history, calls.calls


def assert_trains_as_in_fit(make, engine):
    plain, plain_history, plain_calls = trained(make, engine, "fit", mixed=False)
    model, history, calls = trained(make, engine, "fit_custom")
    assert type(history) is keras.callbacks.History
    assert history is model.history
    assert history.engine == engine
    assert history.params == plain_history.params
    assert_close(model, plain)
    assert_close(history, plain_history)
    assert_close(calls, plain_calls)


def assert_keras_methods_are_unchanged(make):
    results = []
    for mixed in (False, True):
        model, history, calls = trained(make, FIT_ENGINE, "fit", mixed)
        data = make()[2]
        x, y = data["x"], data["y"]
        outputs = [model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)]
        results.append([model, history, calls, outputs, model.test_on_batch(x, y)])
    assert_close(*results, tolerance=0)
    one_step = [two_layers(mixed).train_on_batch(X, Y) for mixed in (False, True)]
    assert one_step[0] == one_step[1]
