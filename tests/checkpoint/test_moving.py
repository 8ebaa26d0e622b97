"""Runs that go on with other devices, batches or accumulation, or in a callback's later phase."""

import keras
import numpy as np
import pytest
import runs
from helpers import (
    BACKEND,
    EAGER,
    FIT_ENGINE,
    assert_close,
    meshed,
    only_on,
    portable,
    regression,
    two_layers,
    two_replicas,
    user_warnings,
    values,
)
from keras import ops
from keras.optimizers import SGD, Adam

import kerasloop
from kerasloop import Checkpoint

X, Y = regression(24)


# Devices


def spread(kind):
    return two_replicas().scope() if kind and BACKEND == "tensorflow" else meshed(kind)


@only_on("tensorflow", "jax")
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "has_updates"), [("data", False), ("model", True)])
def test_a_run_moves_from_one_device_to_several_and_back(tmp_path, kind, has_updates):
    def run(kind, folder, steps):
        with spread(kind), user_warnings() as warned:
            optimizer = Adam(0.01, gradient_accumulation_steps=2, use_ema=True)
            optimizer = {"body": optimizer, "head": SGD(0.1, 0.9)} if has_updates else optimizer
            model = two_layers(optimizer=optimizer, metrics=["mae"])
            options = {"validation_data": (X[:8], Y[:8]), "max_steps": steps, "checkpoint": folder}
            history = model.fit_custom(X, Y, 8, verbose=0, **options)
        return [values(model.weights + model.optimizer.variables), history], warned

    run(None, tmp_path, 4)  # Each move is inside an epoch, and the last inside an accumulation.
    (_, out), (moved, back) = run(kind, tmp_path, 7), run(None, tmp_path, 12)
    assert ["replicas was 1 and is now" in text and "bits" in text for text in out] == [True]
    assert ["and is now 1" in text for text in back] == [True]
    assert_close(moved, run(None, None, 12)[0], tolerance=1e-5)


# The batch size


class Rows(kerasloop.CustomFitModel, keras.Model):
    """Notes in which step each row was last trained, and how often."""

    def __init__(self):
        super().__init__()
        self.step, self.steps, self.counts = (
            self.add_weight(shape, "zeros", trainable=False) for shape in [(), (22,), (22,)]
        )
        self.built = True
        self.compile()

    @portable
    def train_step(self, data):
        rows = data["rows"] if isinstance(data, dict) else data
        counts = ops.sum(ops.one_hot(ops.cast(rows[:, 0], "int32"), 22), axis=0)
        self.step.assign_add(1)
        self.steps.assign(ops.where(counts > 0, self.step.value, self.steps.value))
        self.counts.assign_add(counts)
        return {"loss": self.step + 0}


def rows_after(folder, batch_size, is_zipped=False, **options):
    keras.utils.set_random_seed(0)
    model, rows = Rows(), np.arange(22.0)[:, None]
    data = kerasloop.Zip({"rows": rows, "other": rows[:5]}) if is_zipped else rows
    model.fit_custom(data, batch_size=batch_size, checkpoint=folder, **EAGER, **options)
    return model.steps.numpy(), model.counts.numpy()


@pytest.mark.parametrize(
    ("shuffle", "is_zipped"), [(False, False), (True, False), ("batch", False), (True, True)]
)
@pytest.mark.parametrize(("size", "rest"), [(8, [8, 2]), (3, [3, 3, 3, 1]), (32, [10])])
def test_arrays_go_on_at_the_next_row_with_another_batch_size(
    tmp_path, shuffle, is_zipped, size, rest
):
    options = {"shuffle": shuffle, "is_zipped": is_zipped}
    first, _ = rows_after(tmp_path, 4, max_steps=3, **options)
    with user_warnings() as warned:
        steps, counts = rows_after(tmp_path, size, epochs=1, **options)
    assert ["the batch size was" in text and "bits" in text for text in warned] == [True]
    assert (counts.tolist(), steps[first > 0].tolist()) == ([1] * 22, first[first > 0].tolist())
    assert np.bincount(steps.astype(int))[4:].tolist() == rest
    with user_warnings() as warned:
        steps, counts = rows_after(tmp_path, size, epochs=2, **options)
    assert (counts.tolist(), warned) == ([2] * 22, [])
    assert len(set(steps)) == -(-22 // size)


def test_the_batch_size_may_change_twice_in_one_pass(tmp_path):
    with user_warnings():
        for size, steps in [(4, 1), (7, 2), (2, 4)]:
            rows_after(tmp_path, size, max_steps=steps, shuffle="batch")
        steps, counts = rows_after(tmp_path, 5, epochs=1, shuffle="batch")
    assert counts.tolist() == [1] * 22
    assert np.bincount(steps.astype(int))[1:].tolist() == [4, 7, 2, 2, 5, 2]


def test_a_finished_run_is_not_passed_off_as_one_of_another_batch_size(tmp_path):
    rows_after(tmp_path, 4)
    with pytest.raises(ValueError, match=r"is finished.*the batch size was 4 and is now 8"):
        rows_after(tmp_path, 8)


# Accumulation


def descent(folder, accumulation, steps, wrap=lambda optimizer: optimizer):
    """The gradient of step 1, 2, ... is that number. Returns the updates, and how far they went."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,)), dense]))
    optimizer = SGD(1.0, 1e-30, gradient_accumulation_steps=accumulation)
    model.compile(wrap(optimizer), lambda y, y_pred: y_pred[:, 0])
    x = np.arange(1.0, 100)[:, None]
    with user_warnings():
        model.fit_custom(x, x, 1, shuffle=False, max_steps=steps, checkpoint=folder, **EAGER)
    return int(optimizer.iterations), -dense.kernel.numpy().item()


WRAPPERS = [lambda x: x, keras.optimizers.LossScaleOptimizer, lambda x: {"default": x}]


def test_more_accumulation_keeps_the_count_of_updates(tmp_path):
    assert descent(tmp_path, 2, 40) == (20, 410)
    assert descent(tmp_path, 8, 47) == (20, 410)
    assert descent(tmp_path, 8, 48) == (21, 410 + np.mean(range(41, 49)))


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["plain", "scaled", "dict"])
@pytest.mark.parametrize(
    ("before", "now", "updates"),
    [
        (None, 2, [1, 2, 3, (4 + 5) / 2, (6 + 7) / 2]),
        (2, 4, [(1 + 2) / 2, (3 + 4 + 5 + 6) / 4]),  # A gradient that waits joins the next update.
        (4, 2, [(2 + 4) / 2, (5 + 6) / 2]),  # Too many wait, so their mean counts as one.
        (3, None, [(1 + 2 + 3) / 3, 4, 5, 6, 7]),
    ],
)
def test_accumulation_is_changed_or_turned_on_or_off(tmp_path, wrap, before, now, updates):
    descent(tmp_path, before, 3, wrap)
    assert_close(descent(tmp_path, now, 7, wrap), (len(updates), sum(updates)))


# Phases


def thaw(model):
    model.layers[0].trainable = True


def thaw_and_compile(model):
    thaw(model)
    model.compile(Adam(0.003), "mse")


def thaw_with_another_optimizer(model):
    thaw(model)
    model.compile(SGD(0.01, 0.9), "mae", metrics=["mse"])


def thaw_with_updates(model):
    thaw(model)
    model.compile({"body": SGD(0.01, 0.9), "default": Adam(0.003)}, "mse")


def thaw_with_a_loss_of_its_own(model):
    thaw(model)
    model.compile(Adam(0.003), lambda y, y_pred: ops.abs(y - y_pred))


def freeze_and_trace(model):
    model.layers[-1].trainable = False
    model.make_train_function(force=True)


def freeze(model):
    model.layers[-1].trainable = False


def in_phases(folder, action, hook, engine, **budget):
    def act(epoch, logs):
        if epoch == (hook == "on_epoch_begin"):
            action(model)

    keras.utils.set_random_seed(0)
    model = runs.network()
    model.layers[0].trainable = False
    model.compile(Adam(0.01), "mse")
    callbacks = [keras.callbacks.LambdaCallback(**{hook: act})]
    options = {"checkpoint": folder and Checkpoint(folder), "engine": engine, **budget}
    history = model.fit_custom(X[:8], Y[:8], 4, 4, 0, callbacks, **options)
    return runs.outcome(model, history), [layer.trainable for layer in model.layers]


def assert_resumes_exactly(folder, steps, *arguments):
    with user_warnings() as warned:
        for budget in steps:
            in_phases(folder, *arguments, max_steps=budget)
        assert in_phases(folder, *arguments) == in_phases(None, *arguments)
    assert warned == []


PHASES = [thaw_and_compile, thaw_with_another_optimizer, thaw_with_updates]
PHASES += [freeze_and_trace] * (BACKEND != "jax")  # There Keras's step would fail.


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end"])
@pytest.mark.parametrize("action", PHASES)
def test_a_phase_that_a_callback_began_comes_back(tmp_path, action, hook):
    assert_resumes_exactly(tmp_path, [2, 3, 5], action, hook, "eager")


@only_on("tensorflow", "jax")
@pytest.mark.slow
@pytest.mark.parametrize("action", PHASES[1::2])
def test_it_does_on_a_compiled_engine_too(tmp_path, action):
    assert_resumes_exactly(tmp_path, [3], action, "on_epoch_begin", FIT_ENGINE)


def test_a_loss_that_cannot_come_back_is_named(tmp_path):
    phases = thaw_with_a_loss_of_its_own, "on_epoch_end", "eager"
    in_phases(tmp_path, *phases, max_steps=3)
    with pytest.warns(UserWarning, match="the loss was <lambda>.* and is now mean_squared_error"):
        in_phases(tmp_path, *phases)


@only_on("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("action", [thaw, freeze])
def test_a_trace_that_outlasts_such_a_change_does_so_after_a_resume(tmp_path, action):
    assert_resumes_exactly(tmp_path, [3, 5], action, "on_epoch_end", FIT_ENGINE)


def test_a_loss_scaler_that_a_callback_compiled_comes_back(tmp_path):
    def run(**options):
        def recompile(epoch, logs):
            if epoch == 0:
                model.layers[0].trainable = False
                model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")

        model, callback = two_layers(), keras.callbacks.LambdaCallback(on_epoch_end=recompile)
        model.fit_custom(*regression(12), 4, 2, callbacks=[callback], **EAGER, **options)
        return values(model.weights + model.optimizer.variables)

    run(checkpoint=tmp_path, max_steps=4)
    assert_close(run(checkpoint=tmp_path), run(), tolerance=0)
