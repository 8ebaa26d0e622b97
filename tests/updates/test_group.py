"""Each optimizer's own options, the rate callbacks, mixed precision and saving."""

import keras
import numpy as np
import pytest
from adversarial import Gan, wgan
from helpers import (
    ENGINES,
    FIT_ENGINES,
    assert_close,
    in_new_process,
    regression,
    two_layers,
    user_warnings,
    values,
)
from keras import layers, ops
from keras.optimizers import SGD, Adam
from native import CustomStep

import kerasloop
from kerasloop import Update
from kerasloop.callbacks import ForOptimizer

X, Y = regression(16)
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}

# Every gradient is (3, 4), and every weight starts at (1, 1). Four steps, worked out on paper.
OPTIONS = {
    "plain": (lambda: SGD(1.0), [-11, -15]),
    "clipvalue": (lambda: SGD(1.0, clipvalue=0.5), [-1, -1]),
    "global_clipnorm": (lambda: SGD(1.0, global_clipnorm=1.0), [-1.4, -2.2]),
    "accumulation": (lambda: SGD(1.0, gradient_accumulation_steps=3), [-2, -3]),
    "decay": (lambda: SGD(1.0, weight_decay=0.5), [1 / 16 - 3 * 15 / 8, 1 / 16 - 4 * 15 / 8]),
    "schedule": (
        lambda: SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
        [-4.625, -6.5],
    ),
    "ema": (lambda: SGD(1.0, use_ema=True, ema_momentum=0.5), [-8.375, -11.5]),
    "scaled": (lambda: SGD(1.0, loss_scale_factor=8.0), [-11, -15]),
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_each_optimizer_follows_its_own_options(engine):
    def linear(model, data, training):
        total = sum(ops.sum(weight * ops.array([3.0, 4.0])) for weight in model.weights)
        return dict.fromkeys(OPTIONS, total) | {"averaged": model.parts["ema"][0]}

    model = kerasloop.mix_in(keras.Model())
    model.parts = {name: model.add_weight((2,), "ones") for name in OPTIONS}
    model.compile({n: Update(make(), model.parts[n], linear) for n, (make, _) in OPTIONS.items()})
    swap = keras.callbacks.SwapEMAWeights()
    history = model.fit_custom(X, validation_data=(X,), callbacks=[swap], engine=engine, **FIT)
    assert_close(
        dict(zip(OPTIONS, values(model.weights), strict=True)),
        {n: e for n, (_, e) in OPTIONS.items()},
    )
    assert_close(history.history["val_averaged"], [-8.375])


@pytest.mark.parametrize("engine", ENGINES)
def test_sparse_gradients_move_only_the_rows_that_were_used(engine):
    table = layers.Embedding(4, 1, embeddings_initializer="zeros", name="table")
    dense = layers.Dense(1, kernel_initializer="ones", name="head")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((), dtype="int32"), table, dense]))
    model.compile({"table": SGD(1.0), "head": SGD(0.0)}, lambda y, y_pred: y_pred)
    model.fit_custom(np.array([0, 2, 2, 2]), np.zeros(4), engine=engine, **FIT)
    assert_close(table.embeddings.numpy()[:, 0], [-0.25, 0, -0.75, 0])


def rates(model):
    return [float(optimizer.learning_rate) for optimizer in model.optimizers.values()]


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_for_optimizer_shows_a_callback_one_optimizer(method):
    model = two_layers(optimizer={"body": SGD(0.04), "head": SGD(0.02)}, run_eagerly=True)
    callbacks = [
        ForOptimizer("body", keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)),
        ForOptimizer("head", keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=99)),
        ForOptimizer("head", keras.callbacks.EarlyStopping("loss", patience=2, min_delta=99)),
    ]
    logs = getattr(model, method)(X, Y, epochs=9, callbacks=callbacks, **FIT).history
    del logs["loss"]
    expected = {
        "learning_rate_body": [0.02, 0.01, 0.005],
        "learning_rate_head": [0.02, 0.02, 0.002],
    }
    assert_close(logs, expected)
    with pytest.raises(ValueError, match=r"'body', 'head'\. Received: name='neck'"):
        model.fit_custom(X, Y, callbacks=[ForOptimizer("neck", keras.callbacks.Callback())])


@pytest.mark.parametrize("engine", ENGINES)
def test_mixed_float16_scales_each_loss_and_an_overflow_skips_that_update(engine):
    class Pair(kerasloop.CustomFitModel, keras.Model):
        def __init__(self):
            super().__init__()
            self.tiny, self.huge = (
                layers.Dense(1, use_bias=False, kernel_initializer="zeros") for _ in "ab"
            )

        def pair_of_losses(self, x, training):
            tiny, huge = (ops.mean(ops.cast(layer(x), "float32")) for layer in self.layers)
            # In float16, 2**-28 is 0 unless it is scaled, and 3 overflows until the scale halves.
            return {"tiny": tiny * 2.0**-28, "huge": huge * 3}

    keras.config.set_dtype_policy("mixed_float16")
    model = Pair()
    model.compile({name: Update(SGD(1.0), loss="pair_of_losses") for name in ("tiny", "huge")})
    model.fit_custom(np.ones((3, 1)), batch_size=1, engine=engine, verbose=0)
    assert [weight.item() for weight in values(model.weights)] == [-3 * 2.0**-28, -6]
    assert [int(optimizer.iterations) for optimizer in model.optimizers.values()] == [3, 2]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns_as_float32_does_and_both_rates_fall(policy):
    results = []
    for name in ("float32", policy):
        keras.config.set_dtype_policy(name)
        model = two_layers(optimizer={"body": SGD(0.05), "head": SGD(0.1)})
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=99)
        model.fit_custom(X / 4, Y / 16, epochs=2, callbacks=[plateau], **FIT)
        assert_close(rates(model), [0.005, 0.01])
        results.append(model)
    assert_close(*results, tolerance=0.005)
    assert not np.allclose(model.layers[1].kernel, two_layers().layers[1].kernel, atol=0.02)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("engine", FIT_ENGINES)
def test_a_custom_step_that_never_scales_its_loss_is_warned_of(scales, engine):
    class Own(kerasloop.CustomFitModel, CustomStep, keras.Sequential):
        scales_loss = scales

    keras.config.set_dtype_policy("mixed_float16")
    model = Own([keras.Input((3,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    with user_warnings() as warned:
        model.fit_custom(X, Y, engine=engine, **FIT)
    assert ["`scale_loss`" in message for message in warned] == [True] * (not scales)


def fine_tuned():
    model = two_layers()
    updates = {"a": Update(Adam(0.1), model.layers[0]), "default": Update(Adam(0.2), every=3)}
    model.compile(updates, "mse", metrics=["mae"])
    return model


@keras.saving.register_keras_serializable(package="tests")
def fooling(model, data, training):
    return model.generator_loss(data, training)


def lazy_gan():
    model = wgan(lazy=True)
    updates = {"critic": Update(Adam(0.1), loss="critic_loss", repeat=2)}
    model.compile(updates | {"generator": Update(Adam(0.1), loss=fooling, every=3)})
    return model


def two_steps(model):
    data = (X[:8],) if isinstance(model, Gan) else (X[:8], Y[:8])
    model.fit_custom(*data, engine="eager", **FIT)
    return values(model.weights + model.optimizer.variables)


def train_on_from_files():
    models = {name: keras.models.load_model(f"{name}.keras") for name in ("fine_tuned", "lazy_gan")}
    for name, make in [("fine_tuned", fine_tuned), ("wgan", wgan)]:
        models[f"{name}.weights"] = make()
        models[f"{name}.weights"].load_weights(f"{name}.weights.h5")
    for name, model in models.items():
        np.savez(f"{name}.npz", *two_steps(model))


@pytest.mark.slow
def test_saved_files_restore_every_optimizer_in_a_new_process(tmp_path):
    expected = {}
    for make in (fine_tuned, lazy_gan, wgan):
        model, name = make(), make.__name__
        two_steps(model)
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
        expected[name] = two_steps(model)
    in_new_process(train_on_from_files, flags=["-W", "error::UserWarning"], cwd=tmp_path)
    results = list(tmp_path.glob("*.npz"))
    assert len(results) == 4
    for path in results:
        assert_close(list(np.load(path).values()), expected[path.name.split(".")[0]], tolerance=0)


def test_a_loss_that_is_not_registered_is_named_at_saving_and_at_loading(tmp_path):
    def private(model, data, training):
        return ops.mean(model(data))

    model, path = (
        two_layers(optimizer={"default": Update("sgd", loss=private)}),
        tmp_path / "a.keras",
    )
    with pytest.warns(UserWarning, match="'private' of the update 'default' is not registered"):
        model.save(path)
    with pytest.raises(ValueError, match="custom_objects"):
        keras.models.load_model(path)
    loaded = keras.models.load_model(path, custom_objects={"private": private})
    assert_close(loaded.evaluate(X, verbose=0), model.evaluate(X, verbose=0))
    assert_close(keras.models.load_model(path, compile=False), model, tolerance=0)
