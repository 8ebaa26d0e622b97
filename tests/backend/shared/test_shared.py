"""What JAX and PyTorch refuse, and what else they do alike."""

import keras
import numpy as np
import pytest
from adversarial import wgan
from fit_cases import assert_trains_as_in_fit, of_class
from helpers import BACKEND, ENGINES, Tape, assert_close, only_on, regression, two_layers, values
from native import CustomStep

import kerasloop

pytestmark = only_on("jax", "torch")
X, Y = regression(8)


class Custom(CustomStep):
    def __init__(self):
        super().__init__()
        stack = [keras.layers.Dense(1, "tanh"), keras.layers.BatchNormalization()]
        self.stack = keras.Sequential(stack)

    def call(self, x, training=False):
        return self.stack(x, training=training)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_in_the_backends_own_form_trains_unchanged(engine):
    assert_trains_as_in_fit(of_class(Custom), engine)


def test_a_step_in_another_backends_form_is_refused():
    class Foreign(Tape):
        train_step = (lambda self, data: {}) if BACKEND == "jax" else lambda self, state, data: {}

    form = "state, data" if BACKEND == "jax" else "data"
    with pytest.raises(TypeError, match=rf"`train_step\(self, {form}\)`.*Update"):
        Foreign().fit_custom(X)


def test_another_backends_engine_is_refused_by_name():
    for engine in ["graph", "compile"] if BACKEND == "jax" else ["xla"]:
        with pytest.raises(ValueError, match=f"the backend {BACKEND}. Received: engine='{engine}'"):
            two_layers().fit_custom(X, Y, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_strings_are_refused_by_name(engine):
    model, texts = two_layers(), np.array([["a", "b", "c"]] * 8)
    for data in [(texts, Y), (iter([(texts, Y)]),)]:
        with pytest.raises(
            TypeError, match=f"training data hold strings, and the backend {BACKEND}"
        ):
            model.fit_custom(*data, engine=engine)
    assert int(model.optimizer.iterations) == 0


def test_ragged_batches_are_refused_by_name():
    tf = pytest.importorskip("tensorflow")
    rows = tf.data.Dataset.from_tensors(tf.ragged.constant([[1.0], [2.0, 3.0]]))
    with pytest.raises(TypeError, match="ragged tensor needs the backend tensorflow"):
        Tape().fit_custom(rows)


@pytest.mark.parametrize("engine", ENGINES)
def test_freezing_and_compiling_in_a_hook_equals_two_calls_of_fit(engine):
    def freeze(model):
        model.get_layer("body").trainable = False
        model.compile("adam", "mse")

    model, plain = two_layers(), two_layers(mixed=False)
    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or freeze(model))
    model.fit_custom(X, Y, 2, 2, 0, [hook], shuffle=False, engine=engine)
    for _ in range(2):
        plain.fit(X, Y, 2, 1, 0, shuffle=False)
        freeze(plain)
    assert_close(model, plain)


def annealed(epochs, folder, engine, size=1):
    """A callback changes a variable that the loss reads, and that the model does not hold."""
    weight = keras.Variable(np.ones(size, "float32"), trainable=False, name="weight")
    model = two_layers(optimizer=keras.optimizers.SGD(0.0), loss=lambda y, _: weight[0] + 0 * _)
    double = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weight.assign(weight * 2))
    return model.fit_custom(X, Y, 4, epochs, 0, [double], checkpoint=folder, engine=engine).history


@pytest.mark.parametrize("engine", ENGINES)
def test_a_variable_that_the_step_reads_outside_the_model_is_current_and_saved(tmp_path, engine):
    assert annealed(2, tmp_path, engine) == {"loss": [1, 2]}
    assert annealed(4, tmp_path, engine) == {"loss": [1, 2, 4, 8]}
    with pytest.warns(UserWarning, match="not saved: '(weight|a parameter of the shape .20000)"):
        annealed(1, tmp_path / "large", engine, size=20_000)


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_a_loaded_gan_goes_on_several_steps_to_a_call(tmp_path, method):
    keras.utils.set_random_seed(0)
    model = wgan(repeat=2, every=2, steps_per_execution=2)
    model.fit_custom(X, batch_size=2, verbose=0)
    model.save(tmp_path / "gan.keras")
    loaded = keras.models.load_model(tmp_path / "gan.keras")
    options = {"batch_size": 2, "shuffle": False, "verbose": 0}
    assert_close(getattr(loaded, method)(X, **options), model.fit_custom(X, **options))
    assert_close(*(values(one.weights + one.optimizer.variables) for one in (loaded, model)))


def test_logs_that_are_variables_or_vectors_are_those_of_their_step():
    class Logging(Tape):
        def step(self, data):
            logs = super().step(data)
            return {"count": self.count.value, "pair": keras.ops.stack([logs["loss"]] * 2)}

    seen, late = [], keras.callbacks.Callback()
    late.async_safe, late.on_train_batch_end = True, lambda batch, logs: seen.append(logs)
    rows = np.arange(50.0)[:, None]
    Logging().fit_custom(rows, batch_size=1, shuffle=False, callbacks=[late], verbose=0)
    assert_close(seen, [{"count": step + 1, "pair": np.full(2, step)} for step in range(50)])


def test_a_masked_metric_of_updates_counts_only_real_positions():
    stack = [keras.layers.Embedding(3, 1, "ones", mask_zero=True), keras.layers.Identity()]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((4,), dtype="int32"), *stack]))
    model.compile({"default": keras.optimizers.SGD(0.0)}, "mae", weighted_metrics=["mae"])
    tokens, y = np.array([[1, 2, 0, 0]]), np.array([[[3.0], [5.0], [99.0], [99.0]]])
    assert_close(model.fit_custom(tokens, y, verbose=0).history, {"loss": [3], "mae": [3]})
