"""Batches that label only some outputs, `when`, an `Update` by itself, and no data at all."""

import keras
import numpy as np
import pytest
from helpers import (
    AUTO_ENGINE,
    BACKEND,
    ENGINES,
    FIT_ENGINE,
    assert_close,
    only_on,
    portable,
    regression,
    two_layers,
    two_replicas,
    user_warnings,
    values,
)
from keras import layers, ops, optimizers

import kerasloop
from kerasloop import Update

QUIET = {"verbose": 0, "shuffle": False}
ON = {"engine": "eager" if BACKEND != "jax" else "xla", **QUIET}
X, A = regression(8)
LABELS = {"a": A, "b": np.arange(8) % 3, "c": -A}
LOSSES = {"a": "mse", "b": "sparse_categorical_crossentropy", "c": "mae"}


def heads(keys="ab", as_dict=True, **options):
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    hidden = layers.Dense(4, "tanh", name="body")(x)
    sizes = {"a": (1, None), "b": (3, "softmax"), "c": (1, None)}
    outputs = {key: layers.Dense(*sizes[key], name=key, **options)(hidden) for key in keys}
    return keras.Model(x, outputs if as_dict else list(outputs.values()))


def losses(keys="ab"):
    return {key: LOSSES[key] for key in keys}


def labelled(*keys):
    return lambda: [(X, {key: LABELS[key] for key in some}) for some in keys]


def weights_of(model, *names):
    return [values(model.get_layer(name).weights) for name in names]


@pytest.mark.parametrize(
    ("y", "as_dict"), [({"a": A}, True), ({"a": A, "b": None}, True), ({"a": A}, False)]
)
def test_a_batch_without_one_outputs_labels_trains_the_other(y, as_dict):
    model, whole = kerasloop.mix_in(heads(as_dict=as_dict)), heads()
    alone = keras.Model(whole.input, whole.output["a"])
    options = {"metrics": ["mae"], "run_eagerly": BACKEND == "tensorflow"}
    alone.compile(optimizers.AdamW(0.1, weight_decay=0.5), "mse", **options)
    logs = alone.fit(X, A, batch_size=4, epochs=2, **QUIET).history
    metrics = {"a": "mae", "b": "accuracy"}
    model.compile(optimizers.AdamW(0.1, weight_decay=0.5), losses(), metrics=metrics)
    with user_warnings() as warned:
        found = model.fit_custom(X, y, batch_size=4, epochs=2, **ON).history
    assert_close(found, {"loss": logs["loss"], "a_loss": logs["loss"], "a_mae": logs["mae"]})
    assert_close(model, whole)
    assert warned == []


@pytest.mark.parametrize("optimizer", ["one", "scaled", "dict"])
def test_an_idle_head_keeps_still_despite_momentum_and_regularizers(optimizer):
    def trained(*keys):
        model = kerasloop.mix_in(heads(kernel_regularizer="l2", activity_regularizer="l2"))
        made = {
            "one": optimizers.Adam(0.1),
            "scaled": optimizers.LossScaleOptimizer(optimizers.Adam(0.1)),
            "dict": {"b": optimizers.Adam(0.1), "default": optimizers.Adam(0.1)},
        }
        model.compile(made[optimizer], losses())
        with user_warnings() as warned:
            model.fit_custom(labelled(*keys), **ON)
        assert warned == []
        return weights_of(model, "a", "b")

    (a_once, b_once), (a, b) = trained("ab"), trained("ab", "a", "a")
    assert_close(b, b_once, tolerance=0)
    assert abs(a[0] - a_once[0]).min() > 0.01


def test_the_logs_of_an_output_are_over_its_own_batches():
    model = kerasloop.mix_in(heads())
    model.compile(optimizers.SGD(0.0), ["mse", "crossentropy"], metrics={"b": "accuracy"})
    sets = {"u": labelled("a"), "v": (X, {"a": None, "b": LABELS["b"]})}
    logs = model.fit_custom(labelled("a", "b", "ab", "a"), validation_data=sets, **ON).history
    found = model.predict(X, verbose=0)
    a, b = np.mean((found["a"] - A) ** 2), -np.log(found["b"][range(8), LABELS["b"]]).mean()
    right = np.mean(found["b"].argmax(1) == LABELS["b"])
    expected = {"loss": (3 * a + 2 * b) / 4, "a_loss": a, "b_loss": b, "b_accuracy": right}
    expected |= dict.fromkeys(["val_loss", "val_a_loss", "val_u_loss", "val_u_a_loss"], a)
    expected |= {"val_v_loss": b, "val_v_b_loss": b, "val_v_b_accuracy": right}
    assert_close(logs, {key: [value] for key, value in expected.items()})


def test_accumulation_keeps_what_an_earlier_batch_gave_and_moves_no_idle_head():
    def trained(steps, weights, *keys):
        model = kerasloop.mix_in(heads("abc"))
        optimizer = optimizers.SGD(0.1, 0.9, weight_decay=0.1, gradient_accumulation_steps=steps)
        model.compile(optimizer, losses("abc"), loss_weights=weights)
        model.fit_custom(labelled(*keys), **ON)
        return model

    halves = {"a": 0.5, "b": 0.5, "c": 1}
    expected = trained(None, halves, "abc", "ab")
    assert_close(trained(2, None, "bc", "ac", "b", "a"), expected)


@pytest.mark.slow
def test_a_counted_output_may_first_have_labels_late_and_resume(tmp_path):
    def run(**options):
        model = kerasloop.mix_in(heads())
        counted = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
        optimizer = optimizers.SGD(0.1, gradient_accumulation_steps=4)
        model.compile(optimizer, {"a": "mse", "b": counted})
        data = labelled("a", "ab", "a", "a")
        return model, model.fit_custom(data, engine=FIT_ENGINE, **QUIET, **options)

    expected = heads()
    counted = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
    expected.compile(optimizers.SGD(0.1), {"a": "mse", "b": counted})
    history = expected.fit(*labelled("ab")()[0], **QUIET)
    assert_close(unbroken := run(), (expected, history))
    run(checkpoint=tmp_path, max_steps=2)
    assert_close(run(checkpoint=tmp_path, epochs=1), unbroken, tolerance=0)


@pytest.mark.parametrize(
    ("y", "match"), [({"a": None, "b": None}, "for no output"), ({"A": A}, "structures|'a'")]
)
def test_labels_for_no_output_are_an_error(y, match):
    model = kerasloop.mix_in(heads())
    model.compile("sgd", losses())
    with pytest.raises((ValueError, KeyError, RuntimeError), match=match):
        model.fit_custom(X, y, **ON)


@keras.saving.register_keras_serializable("tests")
class TwoHeads(kerasloop.CustomFitModel, keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.second = (self.add_weight((), "ones") for _ in range(2))

    def either(self, task, training):
        return ops.cond(self.is_first(task), lambda: self.first * 1, lambda: self.second * 1)

    def is_first(self, task):
        return ops.all(task == 0)

    def is_second(self, task):
        return ops.any(task == 1)

    def with_updates(self, **options):
        first = Update(optimizers.Adam(0.1), loss="either", when="is_first")
        second = Update(optimizers.Adam(0.1), loss="either", when=self.is_second, **options)
        self.compile({"first": first, "second": second})
        return self


TASKS = np.repeat([0, 1, 1, 1], 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_head_moves_only_when_it_is_its_turn(engine):
    model, options = TwoHeads().with_updates(), {"batch_size": 2, "record_steps": True, **QUIET}
    history = model.fit_custom(TASKS, validation_data=(TASKS[2:],), engine=engine, **options)
    assert_close(values(model.weights), [0.9, 0.7], tolerance=1e-4)
    logs = {"first_loss": 1, "second_loss": 0.9, "loss": 0.925, "val_second_loss": 0.7}
    assert_close(history.history, {k: [v] for k, v in (logs | {"val_loss": 0.7}).items()}, 1e-4)
    assert np.isnan(history.steps["first_loss"]).tolist() == [False, True, True, True]


def test_when_works_with_every_under_fit_and_after_loading(tmp_path):
    TwoHeads().with_updates(every=2).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    model.fit(TASKS, batch_size=2, **QUIET)
    assert_close(values(model.weights), [0.9, 0.9], tolerance=1e-4)


@only_on("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("is_distributed", [False, True])
def test_when_among_replicas(is_distributed):
    import tensorflow as tf

    with two_replicas().scope():
        model, data = TwoHeads().with_updates(), tf.data.Dataset.from_tensor_slices(TASKS).batch(2)
    data = two_replicas().experimental_distribute_dataset(data) if is_distributed else data
    model.fit_custom(data, verbose=0)
    assert_close(values(model.weights), [0.9, 0.7], tolerance=1e-4)


def for_task(key):
    def loss(model, data, training):
        error = model(data[0])[key] - data[1][key]
        return {"loss": ops.mean(error**2), f"{key}_bias": ops.mean(error)}

    return Update("adam", [key, "body"], loss, when=lambda model, data: key in data[1])


@pytest.mark.slow
def test_a_loss_never_sees_a_batch_of_another_nesting_and_its_logs_resume(tmp_path):
    def run(**options):
        model = kerasloop.mix_in(heads("ac"))
        model.compile({"a": for_task("a"), "c": for_task("c")})
        data = labelled("a", "c", "a", "a")
        return model, model.fit_custom(data, engine=FIT_ENGINE, **QUIET, **options)

    model, history = run()
    assert [int(one.iterations) for one in model.optimizers.values()] == [3, 1]
    assert sorted(history.history) == ["a_bias", "a_loss", "c_bias", "c_loss", "loss"]
    run(checkpoint=tmp_path, max_steps=3)
    assert_close(run(checkpoint=tmp_path, epochs=1), (model, history), tolerance=0)


def test_a_layer_is_built_by_a_loss_that_starts_late_but_not_by_one_for_other_batches():
    class Lazy(kerasloop.CustomFitModel, keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.c, self.late = layers.Dense(1), layers.Dense(1), layers.Dense(1)
            self.c.build((None, 3))

    def update(name, key, when):
        def loss(model, data, training):
            return ops.mean((getattr(model, name)(data[0]) - data[1][key]) ** 2)

        return Update("sgd", loss=loss, when=lambda model, data: when and key in data[1])

    model = Lazy()
    late = update("late", "a", False)
    model.compile({"c": update("c", "c", True), "a": update("a", "a", True), "late": late})
    model.fit_custom(labelled("a", "c", "a"), **ON)
    assert [int(one.iterations) for one in model.optimizers.values()] == [1, 2, 0]


def test_a_sweep_waits_for_the_batches_of_its_update():
    options = {"batch_size": 1, "start": 1e-3, "stop": 0.1, "steps": 10, "verbose": 0}
    sweep = kerasloop.find_learning_rate(
        TwoHeads().with_updates(), TASKS, optimizer="first", **options
    )
    assert_close(sweep.losses[1:], 1 - np.cumsum(sweep.rates)[:-1], tolerance=1e-4)


def test_a_callback_may_start_an_update_late():
    late = Update("sgd", when=lambda model, data: model.has_begun)
    model = two_layers(optimizer={"body": late, "head": "sgd"})
    model.has_begun = False
    begin = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "has_begun", True)
    )
    model.fit_custom(X, A, batch_size=4, epochs=2, callbacks=[begin], **QUIET)
    assert [int(one.iterations) for one in model.optimizers.values()] == [2, 4]


@pytest.mark.parametrize("when", [lambda model, data: None, lambda model, data: data[1] > 0])
def test_when_must_give_one_truth_value(when):
    model = two_layers(optimizer=Update("sgd", when=when))
    with pytest.raises(TypeError, match="`when` of the update 'default' must return one truth"):
        model.fit_custom(X, A, **ON)


def test_when_is_checked_at_compile():
    with pytest.raises(TypeError, match=r"`when` .* must take `\(model, data\)`"):
        two_layers(optimizer=Update("sgd", when=lambda model: True))


def shrinking(model, data, training):
    assert data is None
    return {"loss": (model.first**2 + model.second**2) / 2}


@pytest.mark.parametrize("engine", ENGINES)
def test_an_update_by_itself_needs_no_data(engine, tmp_path):
    for steps in (3, 6):
        model = TwoHeads()
        model.compile(Update(optimizers.SGD(0.5), loss=shrinking))
        options = {"checkpoint": tmp_path, "engine": engine, "verbose": 0}
        history = model.fit_custom(steps_per_epoch=2, max_steps=steps, **options)
    assert_close(values(model.weights), [0.5**6] * 2)
    means = [0.625, 0.625 / 16, 0.625 / 256]
    assert_close(history.history, {"default_loss": means, "loss": means})
    assert_close(model.evaluate_custom(steps=2, verbose=0, engine=engine)["loss"], 0.25**6)


class Halving(TwoHeads):
    @portable
    def train_step(self, data):
        self.first.assign(self.first / (2 if data is None else 3))
        return {"left": self.first + 0}


def test_a_custom_step_needs_no_data_but_a_count_of_steps():
    model = Halving()
    model.compile()
    history = model.fit_custom(max_steps=3, verbose=0)
    assert (history.history, history.engine) == ({"left": [0.125]}, AUTO_ENGINE)
    with pytest.raises(ValueError, match="data is None, so `steps_per_epoch`"):
        model.fit_custom()
    with pytest.raises(TypeError, match="`x`"):
        two_layers().fit_custom(max_steps=3)
