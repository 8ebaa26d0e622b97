"""Weights that Keras's own file would not bring back."""

import keras
import pytest
import runs
from helpers import EAGER, FIT_ENGINE, FIT_ENGINES, regression, two_layers

from kerasloop import mix_in

X, Y = regression(20)


class Rounding(keras.layers.Dense):
    def save_own_variables(self, store):
        store["0"], store["1"] = self.kernel.numpy().astype("float16"), self.bias


class SavingOnlyTheHead(keras.Sequential):
    def save_weights(self, filepath):
        keras.saving.save_weights(keras.Sequential(self.layers[-1:]), filepath)

    def load_weights(self, filepath):
        keras.saving.load_weights(keras.Sequential(self.layers[-1:]), filepath)


@pytest.mark.parametrize("cause", ["lora", "layer", "model"])
def test_weights_that_their_owner_saves_in_its_own_way_resume_exactly(tmp_path, cause):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        body = (Rounding if cause == "layer" else keras.layers.Dense)(4)
        kind = SavingOnlyTheHead if cause == "model" else keras.Sequential
        model = mix_in(kind([keras.Input((3,)), body, keras.layers.Dense(1)]))
        if cause == "lora":
            body.enable_lora(2)
        model.compile("adam", "mse")
        history = model.fit_custom(X, Y, 10, epochs, checkpoint=folder, **EAGER)
        return runs.outcome(model, history)

    train(1, tmp_path)
    assert train(2, tmp_path) == train(2, None)


@pytest.mark.parametrize("engine", FIT_ENGINES)
def test_a_variable_that_a_loss_scaler_hides_comes_back(tmp_path, engine):
    def train(epochs, folder):
        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(), 2.0**127)
        model = two_layers(optimizer=scaled)  # Its first steps overflow, and skip the variable.
        history = model.fit_custom(X, Y, 4, epochs, 0, checkpoint=folder, engine=engine)
        assert 0 < int(scaled.inner_optimizer.iterations) < 5 * epochs
        return runs.outcome(model, history)

    train(1, tmp_path)
    assert train(2, tmp_path) == train(2, None)


class Hidden(keras.layers.Layer):
    """Keeps its sublayers under a name that Keras's saving skips."""

    def __init__(self, adapts):
        super().__init__()
        self._layers = [keras.layers.Normalization(), keras.layers.Dense(2)]
        self._layers[0].adapt(X * 9 if adapts else X)
        self._layers[1].build(X.shape)

    def call(self, x):
        return self._layers[1](self._layers[0](x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "was_traced"), [*((one, 0) for one in FIT_ENGINES), (FIT_ENGINE, 1)]
)
def test_layers_that_keras_does_not_save_come_back_with_what_they_derive(
    tmp_path, engine, was_traced
):
    def train(epochs, folder, adapts=True):
        keras.utils.set_random_seed(0)
        model = mix_in(keras.Sequential([keras.Input((3,)), Hidden(adapts)]))
        model.compile("adam", "mse")
        if was_traced and not adapts:  # That trace holds the statistics from before the resume.
            model.fit_custom(X, Y, 10, 1, 0, engine=engine)
        history = model.fit_custom(X, Y, 10, epochs, 0, checkpoint=folder, engine=engine)
        return runs.outcome(model, history)

    train(1, tmp_path)
    assert train(2, tmp_path, adapts=False) == train(2, None)
