"""Sources that depend on the run, beside a plain loop."""

import itertools
import types

import keras
import pytest
import runs
from helpers import (
    BACKEND,
    EAGER,
    FIT_ENGINE,
    SlowTape,
    Tape,
    after_step,
    assert_close,
    compiled_for,
    counting,
    numbered,
    only_on,
    regression,
    two_layers,
    user_warnings,
    values,
)

X, _ = regression(4)
USES = {
    "call": lambda model: keras.ops.convert_to_numpy(model(X)),
    "predict": lambda model: model.predict_on_batch(X),
    "weights": lambda model: X @ model.get_weights()[0][:, :1],
}


def hidden(value):
    """Returns a holder in which no search finds the value."""
    return types.SimpleNamespace(value=value)


def bootstrapping(holder, use):
    while True:
        yield X, use(holder.value) + 1


@pytest.mark.parametrize("use", USES)
def test_a_generator_that_uses_the_model_sees_the_weights_of_its_step(use):
    plain, model = (two_layers(**compiled_for(FIT_ENGINE)) for _ in "ab")
    for batch in itertools.islice(bootstrapping(hidden(plain), USES[use]), 40):
        plain.train_on_batch(*batch)
    USES[use](model)  # `predict` is then traced already.
    with user_warnings() as warned:
        model.fit_custom(bootstrapping(hidden(model), USES[use]), max_steps=40, verbose=0)
    assert_close([model, warned], [plain, []])


def test_so_does_one_that_names_the_model_and_uses_it_only_later():
    model = SlowTape()
    batches = (numbered(int(model.count) if index > 9 else index) for index in range(20))
    with user_warnings() as warned:
        model.fit_custom(batches, verbose=0)
    assert (model.trained(), warned) == (list(range(20)), [])


@only_on("tensorflow", "jax")  # On PyTorch no source is read ahead.
def test_a_use_that_nothing_announced_costs_one_batch_and_is_warned_of():
    holder = hidden(SlowTape())
    batches = (numbered(int(holder.value.count) if index > 9 else index) for index in range(20))
    with user_warnings() as warned:
        holder.value.fit_custom(batches, verbose=0)
    assert holder.value.trained()[11:] == list(range(11, 20))
    assert ["was read ahead of its step" in text for text in warned] == [True]


@only_on("tensorflow")
def test_a_pipeline_that_reads_a_weight_is_not_read_in_bulk():
    import tensorflow as tf

    model, options = Tape(), tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    data = tf.data.Dataset.range(40).map(lambda _: tf.fill((1, 1), model.count + 0))
    model.fit_custom(data.with_options(options), verbose=0)
    assert model.trained() == list(range(40))


@pytest.mark.parametrize("steps", [{}, {"max_steps": 5}, {"steps_per_epoch": 5}])
@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
def test_a_generator_sees_what_a_batch_hook_has_just_done(hook, steps):
    model, buffer = SlowTape(), [0] * hook.endswith("end")
    fill = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: buffer.append(0)})
    model.fit_custom(
        (numbered(len(buffer)) for _ in range(5)), callbacks=[fill], verbose=0, **steps
    )
    assert model.trained() == [1, 2, 3, 4, 5]


def test_a_generator_that_leaves_the_model_alone_is_read_ahead_unless_python_runs_the_step():
    drawn, leads = [], []
    watch = after_step(lambda batch: leads.append(len(drawn) - batch - 1))
    watch.async_safe = True
    SlowTape().fit_custom(counting(9, drawn), callbacks=[watch], verbose=0)
    assert (max(leads) > 0) == (BACKEND != "torch")


def test_a_replay_of_such_a_source_leaves_the_model_as_it_was_saved(tmp_path):
    def train(steps, folder):
        keras.utils.set_random_seed(0)
        model = runs.network()
        model.compile("sgd", "mse")
        batches = bootstrapping(hidden(model), lambda m: values([m(X, training=True)])[0])
        with user_warnings() as warned:
            history = model.fit_custom(batches, max_steps=steps, checkpoint=folder, **EAGER)
        return runs.outcome(model, history), warned

    train(3, tmp_path)
    assert train(6, tmp_path) == train(6, None)
