"""A mean over tokens is a mean over all tokens. The reference is `fit` on one large batch."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    BLOCKWISE,
    assert_close,
    meshed,
    only_on,
    two_replicas,
    user_warnings,
    values,
)
from keras import layers, ops, optimizers
from keras.losses import SparseCategoricalCrossentropy, sparse_categorical_crossentropy

import kerasloop
from kerasloop import Update

WORDS = 7
# In batches of 4, the second has no token at all, and the first has none for a second replica.
LENGTHS = np.array([2, 3, 0, 0, 0, 0, 0, 0, 16, 16, 3, 16, 2, 3, 3, 9])
QUIET = {"verbose": 0, "shuffle": False}
ON = {"engine": "eager" if BACKEND != "jax" else "xla", **QUIET}


def padded(lengths=LENGTHS):
    rng, is_real = np.random.default_rng(0), np.arange(16) < lengths[:, None]
    x, y = rng.integers(1, WORDS, (2, len(lengths), 16), dtype="int32") * is_real
    return x, y, is_real.astype("float32")


def crossentropy(**options):
    return SparseCategoricalCrossentropy(from_logits=True, **options)


def by_function(y, logits):
    return sparse_categorical_crossentropy(y, logits, from_logits=True, ignore_class=0)


KINDS = {
    "weights": lambda: crossentropy(reduction="mean_with_sample_weight"),
    "mask": crossentropy,
    "ignore_class": lambda: crossentropy(ignore_class=0),
    "function": lambda: by_function,
    "inner object": lambda: lambda y, logits: crossentropy(ignore_class=0)(y, logits),
}


def data_for(kind):
    return padded()[: 3 if kind == "weights" else 2]


@keras.saving.register_keras_serializable("counts")
class Table(layers.Embedding):
    """On TensorFlow, Keras would clip a sparse gradient before it adds up a word's rows."""

    def call(self, tokens):
        return ops.take(self.embeddings * 1, tokens, axis=0)


def network(kind="ignore_class", heads=1, kind_of_model=keras.Model, **options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((16,), dtype="int32")
    vectors = Table(WORDS, 4, mask_zero=kind == "mask", name="body")(tokens)
    outputs = [layers.Dense(WORDS, name=name, **options)(vectors) for name in "abc"[:heads]]
    return kind_of_model(tokens, outputs if heads > 1 else outputs[0])


def train(model, data, batch_size, epochs=3, **options):
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    method = getattr(model, "fit_custom", model.fit)
    return method(x, y, batch_size, epochs, sample_weight=weights, **options).history


def large_batch(model, data, optimizer, loss, **options):
    model.compile(optimizer, loss, run_eagerly=BACKEND == "tensorflow", **options)
    return train(model, data, 16, **QUIET)


@pytest.mark.parametrize("kind", KINDS)
def test_the_validation_loss_does_not_depend_on_the_batch_size(kind):
    model, data, (x, y, is_real) = kerasloop.mix_in(network(kind)), data_for(kind), padded()
    model.compile(optimizers.SGD(0.0), KINDS[kind]())
    table, kernel, bias = values(model.weights)
    logits = table[x] @ kernel + bias
    each = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    sizes = {"one": 1, "four": 4, "all": 16}
    sets = {"validation_data": dict.fromkeys(sizes, data), "validation_batch_size": sizes}
    logs = train(model, data, 4, epochs=1, **sets, **QUIET, engine="eager")
    assert_close(logs, {key: [(each * is_real).sum() / is_real.sum()] for key in logs})
    assert len(logs) == 5


def test_a_mask_reaches_the_metrics():
    model, (x, y, is_real) = kerasloop.mix_in(network("mask")), padded()
    model.compile(optimizers.SGD(0.0), crossentropy(), weighted_metrics=["accuracy"])
    table, kernel, bias = values(model.weights)
    is_right = (table[x] @ kernel + bias).argmax(-1) == y
    data = x, y, np.ones_like(is_real)  # Keras 3.11 applies a mask only beside weights.
    assert_close(train(model, data, 4, 1, **ON)["accuracy"], [is_right[is_real > 0].mean()])


OPTIONS = {
    "plain": {},
    "clipping": {"global_clipnorm": 0.05, "weight_decay": 0.1},
    "ema": {"use_ema": True, "ema_momentum": 0.6},
    "ema that overwrites": {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 2},
    "fixed scale": {"loss_scale_factor": 64.0},
}


def sgd(steps=None, **options):
    return optimizers.SGD(0.5, momentum=0.5, gradient_accumulation_steps=steps, **options)


@pytest.mark.parametrize(
    ("kind", "options", "engine"),
    [
        *((kind, name, ON["engine"]) for kind, name in zip(KINDS, OPTIONS, strict=True)),
        *(("mask", "ema", engine) for engine in BLOCKWISE if engine != ON["engine"]),
    ],
)
def test_accumulated_batches_give_the_update_of_one(kind, options, engine):
    expected, model = network(kind), kerasloop.mix_in(network(kind))
    logs = large_batch(expected, data_for(kind), sgd(**OPTIONS[options]), KINDS[kind]())
    model.compile(sgd(4, **OPTIONS[options]), KINDS[kind]())
    assert_close(train(model, data_for(kind), 4, engine=engine, **QUIET), logs)
    assert_close(model, expected)


def test_weights_may_come_and_go():
    """A batch without weights counts all its positions."""
    (x, y, weights), loss = padded(), KINDS["weights"]()
    expected, model = network(), kerasloop.mix_in(network())
    weights[:8] = 1
    logs = large_batch(expected, (x, y, weights), sgd(), loss)
    model.compile(sgd(2), loss)
    history = model.fit_custom(
        lambda: [(x[:8], y[:8]), (x[8:], y[8:], weights[8:])], epochs=3, **ON
    )
    assert_close((model, history.history), (expected, logs))


def test_fit_keeps_its_own_step():
    models = network(), kerasloop.mix_in(network())
    for model in models:
        model.compile(sgd(4), KINDS["ignore_class"](), run_eagerly=BACKEND == "tensorflow")
        model.fit(*data_for(""), batch_size=4, **QUIET)
    assert_close(*models, tolerance=0)


@pytest.mark.slow
def test_a_mask_that_ends_before_the_loss_keeps_the_bits_of_fit():
    def trained(mix):
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(WORDS, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
        model = mix(keras.Sequential([*stack, layers.Dropout(0.3, seed=1), layers.Dense(1)]))
        optimizer = optimizers.Adam(0.1, gradient_accumulation_steps=2, use_ema=True)
        model.compile(optimizer, lambda y, z: (y - z) ** 2, jit_compile=BACKEND == "jax")
        return model, train(model, (padded(LENGTHS + 1)[0], LENGTHS[:, None] / 9), 5, **QUIET)

    assert_close(trained(kerasloop.mix_in), trained(lambda model: model), tolerance=0)


def test_a_batch_that_overflows_counts_for_nothing():
    x, y, weights = padded()
    expected, model = network(), kerasloop.mix_in(network())
    large_batch(expected, (x, y, weights), sgd(clipnorm=0.05), KINDS["weights"]())
    scaled = optimizers.LossScaleOptimizer(sgd(4, clipnorm=0.05), dynamic_growth_steps=2)
    model.compile(scaled, KINDS["weights"]())
    batches = [(x[at : at + 4], y[at : at + 4], weights[at : at + 4]) for at in range(0, 16, 4)]
    batches.insert(2, (x[:4], y[:4], weights[:4] * np.float32(1e38)))
    with user_warnings():
        model.fit_custom(lambda: batches, epochs=3, **ON)
    assert_close(model, expected)


def two_masks():
    x, y, _ = padded()
    return x, [y, padded(LENGTHS[::-1] // 2)[1], y]


def three_losses():
    return [crossentropy(ignore_class=0), crossentropy(ignore_class=0), crossentropy()]


@pytest.mark.slow
def test_each_output_and_each_regularizer_has_its_own_count():
    options = {"heads": 3, "kernel_regularizer": "l2"}
    expected, model, weights = network(**options), network(**options), [1, 2, 0.5]
    logs = large_batch(expected, two_masks(), sgd(), three_losses(), loss_weights=weights)
    kerasloop.mix_in(model).compile(sgd(4), three_losses(), loss_weights=weights)
    assert_close(train(model, two_masks(), 4, **QUIET), logs)
    assert_close(model, expected)


class Penalized(layers.Dense):
    def call(self, x):
        self.add_loss(ops.mean(x**2) * 50)
        return super().call(x)


def test_an_added_loss_weighs_by_rows():
    def made():
        keras.utils.set_random_seed(0)
        return keras.Sequential([layers.Embedding(WORDS, 4), Penalized(WORDS)])

    expected, model = made(), kerasloop.mix_in(made())
    logs = large_batch(expected, data_for(""), sgd(), by_function)
    model.compile(sgd(3), by_function)
    assert_close(train(model, data_for(""), 6, **ON), logs)
    assert_close(model, expected)


class Scaled(keras.Model):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / 10


def test_a_compute_loss_weighs_as_a_whole():
    expected, model = (network(kind_of_model=Scaled) for _ in range(2))
    logs = large_batch(expected, data_for(""), sgd(), by_function)
    kerasloop.mix_in(model).compile(sgd(4), by_function)
    assert_close(train(model, data_for(""), 4, **ON), logs)
    assert_close(model, expected)


def by_hand(model, data, training):
    x, y, is_real = data
    each = sparse_categorical_crossentropy(y, model(x), from_logits=True) * is_real
    mean = ops.sum(each) / ops.sum(is_real)  # NaN in the batch without tokens.
    return {"loss": mean, "count": ops.sum(is_real), "twice": 2 * mean}


def by_object(model, data, training):
    x, y, is_real = data
    mean = KINDS["weights"]()(y, model(x), is_real)
    return {"loss": mean, "count": is_real, "twice": 2 * mean}


def optimizer_of(name):
    if name == "multi":
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd(4), {".*body.*": sgd(4)}))
    if name == "dict":
        return {"body": sgd(4), "default": optimizers.LossScaleOptimizer(sgd(4))}
    return Update(sgd(4), loss=globals()[name])


@pytest.mark.parametrize(
    ("name", "replicas"),
    [
        *((name, False) for name in ("dict", "multi", "by_hand")),
        *(
            pytest.param(name, True, marks=[only_on("tensorflow", "jax"), pytest.mark.slow])
            for name in ("dict", "by_hand", "by_object")
        ),
    ],
)
def test_several_optimizers_and_a_count_of_ones_own(name, replicas):
    if name == "multi" and not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("needs Keras 3.15")
    expected = network(kernel_regularizer="l2")
    logs = large_batch(expected, padded(), sgd(), KINDS["weights"]())
    scope = two_replicas().scope() if replicas and BACKEND == "tensorflow" else meshed(replicas)
    with scope:
        model = kerasloop.mix_in(network(kernel_regularizer="l2"))
        model.compile(optimizer_of(name), None if "by" in name else KINDS["weights"]())
        sets = {"validation_data": padded(), "validation_batch_size": 5}
        found = train(model, padded(), 4, **sets, **(QUIET if replicas else ON))
    assert_close(model, expected)
    assert_close((found["loss"], found["val_loss"][:2]), (logs["loss"], logs["loss"][1:]))
    if "by" in name:
        assert sorted(found)[:3] == ["default_loss", "loss", "twice"]
        penalty = float(ops.convert_to_numpy(model.losses[0]))
        assert_close(found["val_twice"][-1], 2 * (found["val_loss"][-1] - penalty))


@pytest.mark.slow
def test_a_resume_in_the_middle_of_an_accumulation_is_exact(tmp_path):
    def run(**options):
        model = kerasloop.mix_in(network(heads=3))
        model.compile(sgd(4, use_ema=True), three_losses())
        return model, train(model, two_masks(), 4, **ON, **options)

    run(checkpoint=tmp_path, max_steps=7)
    assert_close(run(checkpoint=tmp_path), run(), tolerance=0)


def test_batches_that_wait_in_a_loaded_model_are_not_dropped(tmp_path):
    """A file holds no count, so they weigh as much as the next batch."""
    x, y, _ = padded(np.full(16, 5))
    expected, model = network(), kerasloop.mix_in(network())
    expected.compile(sgd(), KINDS["ignore_class"]())
    expected.fit(x, y, batch_size=16, **QUIET)
    model.compile(sgd(4), KINDS["ignore_class"]())
    model.fit_custom(x[:8], y[:8], batch_size=4, **ON)
    model.save(tmp_path / "model.keras")
    loaded = kerasloop.mix_in(keras.models.load_model(tmp_path / "model.keras"))
    loaded.fit_custom(x[8:], y[8:], batch_size=4, **ON)
    assert_close(loaded, expected)


def test_averages_exist_before_the_first_update():
    model, expected = kerasloop.mix_in(network()), network()
    model.compile(sgd(4, use_ema=True), by_function)
    model.fit_custom(*data_for(""), batch_size=4, max_steps=2, **ON)
    assert_close(model, expected, tolerance=0)
