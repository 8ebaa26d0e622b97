"""`keras.distribution` on forced host devices, beside one device."""

import functools

import adversarial
import jax
import keras
import numpy as np
import pytest
import recipes
import runs
import scipy.sparse
from helpers import (
    Tape,
    after_step,
    assert_close,
    batches_of,
    meshed,
    regression,
    two_layers,
)
from keras import layers
from keras.optimizers import SGD, Adam
from native import CustomStep

import kerasloop
from kerasloop import Update

X, Y = regression(23)
KINDS = ["data", "model"]


def uneven():
    """Its batches have 8, 8 and 7 rows, and one validation ends on a single row."""
    model = runs.network()
    model.compile(SGD(0.1, 0.9, global_clipnorm=1.0), "mse", metrics=["mae"])
    sets = {"a": (X[:9], Y[:9]), "b": lambda: batches_of(X[:16], -Y[:16], 8)}
    return model, {"x": X, "y": Y, "batch_size": 8, "validation_data": sets}


def several_optimizers():
    optimizers = {
        "body": keras.optimizers.LossScaleOptimizer(SGD(0.1, gradient_accumulation_steps=2)),
        "head": Update(Adam(0.01, use_ema=True), every=2),
    }
    return two_layers(optimizer=optimizers), {"x": X[:16], "y": Y[:16], "batch_size": 4}


def custom_losses():
    return adversarial.wgan(repeat=2, every=2, lazy=True), {"x": X[:16], "batch_size": 8}


def coupled_rows():
    model = two_layers(loss="dice")
    return model, {"x": X[:16], "y": abs(Y[:16]), "batch_size": 8}


def zipped():
    data = kerasloop.Zip({"labelled": (X[:8], Y[:8]), "unlabelled": -X[:15]}, {"labelled": 4})
    return recipes.MeanTeacher.model(), {"x": data, "batch_size": 5}


def custom_step():
    class Own(kerasloop.CustomFitModel, CustomStep, keras.Sequential):
        pass

    model = Own([keras.Input((3,)), layers.Dense(4, name="body"), layers.Dense(1, name="head")])
    model.compile("sgd", "mse")
    return model, {"x": X[:16], "y": Y[:16], "batch_size": 8}


def convolution():
    """On a CPU it runs outside a loop. One of its inputs is sparse, and one of 64 bits."""
    image, bag = keras.Input((3, 1)), keras.Input((3,), sparse=True)
    joined = layers.Conv1D(4, 3)(image)[:, 0] + layers.Dense(4, name="body")(bag)
    model = kerasloop.mix_in(keras.Model([image, bag], layers.Softmax()(joined)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    x = X[:8, :, None], scipy.sparse.csr_array(X[:8])
    return model, {"x": x, "y": np.arange(8) % 4, "batch_size": 4}


def eager():
    return two_layers(), {"x": X[:7], "y": Y[:7], "batch_size": 4, "engine": "eager", "epochs": 1}


@functools.cache
def trained(case, kind=None):
    keras.utils.set_random_seed(0)
    with meshed(kind):
        model, arguments = case()
        options = {"epochs": 2, "verbose": 0, "record_steps": case is not custom_step}
        history = model.fit_custom(**options | arguments)
    return runs.outcome(model, history) | {"steps": dict(history.steps)}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        *((case, kind) for case in (uneven, several_optimizers) for kind in KINDS),
        *((case, "data") for case in (custom_losses, coupled_rows, zipped)),
        *((case, "model") for case in (custom_step, convolution, eager)),
    ],
)
def test_a_mesh_trains_as_one_device_does(case, kind):
    assert_close(trained(case, kind), trained(case), equal_nan=True)


def shard_shapes(array):
    return [shard.data.shape for shard in array.addressable_shards]


@pytest.mark.parametrize(("kind", "kernel"), [("data", (3, 4)), ("model", (3, 2))])
def test_the_state_keeps_its_layout_and_each_device_gets_only_its_rows(kind, kernel):
    seen = []

    def loss(y, y_pred):
        jax.debug.inspect_array_sharding(y, callback=lambda s: seen.append(s.shard_shape(y.shape)))
        return keras.losses.mean_squared_error(y, y_pred)

    with meshed(kind):
        model = two_layers(optimizer="adam", loss=loss)
        history = model.fit_custom(X, Y, 8, 2, 0)
    assert history.engine == "xla"
    assert set(seen) == {(2, 1) if kind == "data" else (4, 1), (7, 1)}
    like_kernel = [v for v in model.variables + model.optimizer.variables if v.shape == (3, 4)]
    assert [shard_shapes(v.value) for v in like_kernel] == [[kernel] * 4] * 3


def test_a_block_on_a_mesh_is_one_call_of_many_steps():
    blocks = []
    with meshed("data"), pytest.MonkeyPatch.context() as patch:
        use = kerasloop.data.feed.Feed.use
        patch.setattr(kerasloop.data.feed.Feed, "use", lambda f, n: blocks.append(n) or use(f, n))
        model, rows = Tape(), np.repeat(np.arange(200.0), 4)[:, None]
        model.fit_custom(rows, batch_size=4, shuffle=False, verbose=0)
    assert model.trained() == list(range(200))
    assert max(blocks) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_on_a_mesh_is_exact(kind, tmp_path):
    def run(checkpoint, callbacks=()):
        keras.utils.set_random_seed(0)
        with meshed(kind):
            model = runs.network()
            model.compile({"default": Adam(0.01), "head": SGD(0.1)}, "mse", metrics=["mae"])
            history = model.fit_custom(X, Y, 8, 3, 0, callbacks, checkpoint=checkpoint)
        return runs.outcome(model, history), shard_shapes(model.get_layer("body").kernel.value)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, [runs.Interrupter(4)])
    assert run(tmp_path) == run(None)


def test_a_model_goes_on_outside_the_scope_and_with_fit_and_callbacks_that_assign(tmp_path):
    def run(kind):
        def halve(batch):
            model.set_weights([weight / 2 for weight in model.get_weights()])

        with meshed(kind):
            model = two_layers(optimizer={"body": SGD(0.1), "head": SGD(0.05)}, metrics=["mae"])
            saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
            model.fit_custom(X[:8], Y[:8], 4, 1, 0, [after_step(halve), saver])
            model.fit(X[:8], Y[:8], 4, shuffle=False, verbose=0)
            model.evaluate_custom(X[:8], Y[:8], verbose=0)
            model.evaluate(X[:8], Y[:8], verbose=0)
            sweep = kerasloop.find_learning_rate(model, X[:4], Y[:4], optimizer="head", stop=0.3)
        model.fit_custom(X[:8], Y[:8], 4, verbose=0)
        logs = model.evaluate_custom(X[:8], Y[:8], verbose=0)
        saved = keras.models.load_model(saver.filepath)
        return model.get_weights(), logs, sweep.losses, saved.get_weights()

    assert_close(run("model"), run(None))


def test_a_model_from_before_the_distribution_is_refused():
    model = two_layers()
    with meshed("data"), pytest.raises(ValueError, match=r"body/kernel.*set_distribution"):
        model.fit_custom(X, Y)
