"""Which engine runs a step, and why."""

import logging
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    Tape,
    assert_close,
    counting,
    regression,
    run_python,
    two_layers,
    user_warnings,
    values,
)
from keras import layers

import kerasloop

X, Y = regression(8)


def engine_for(stack, shape, rows=8, **options):
    model = kerasloop.mix_in(keras.Sequential([keras.Input(shape), *stack]))
    model.compile("sgd", lambda y, y_pred: keras.ops.mean(y_pred), **options)
    x = np.ones((rows, *shape), "float32")
    return model.fit_custom(x, x, batch_size=rows, verbose=0).engine


def test_the_choice_follows_what_the_step_computes(caplog):
    caplog.set_level(logging.INFO, logger="kerasloop")
    assert engine_for([layers.Conv2D(2, 3)], (4, 4, 1)) == "xla"
    assert engine_for([layers.Conv2D(16, 3)], (16, 16, 8)) == "graph"
    assert engine_for([layers.Dense(1024), layers.Dropout(0.5)], (1024,), rows=512) == "xla"
    reasons = [record.message for record in caplog.records if record.name == "kerasloop"]
    assert len(reasons) == 3
    for reason, words in zip(reasons, ["no work", "convolutions", "no work"], strict=True):
        assert words in reason


@pytest.mark.slow
@pytest.mark.parametrize(("onednn", "large"), [("0", "xla"), ("1", "graph")])
def test_large_recurrent_layers_and_normalized_convolutions_take_xla_without_onednn(onednn, large):
    script = (
        "from test_engines import engine_for, layers\n"
        "print(*(engine_for([layers.SimpleRNN(n)], (3, 2), rows=128) for n in (8, 256)))\n"
        "kinds = layers.Conv2D(32, 3), layers.Conv2D(128, 3, 2), layers.SeparableConv2D(128, 3)\n"
        "print(*(engine_for([c, layers.BatchNormalization()], (16, 16, 8)) for c in kinds))"
    )
    here = pathlib.Path(__file__).parent
    found = run_python("-c", script, cwd=here, TF_ENABLE_ONEDNN_OPTS=onednn)
    assert found.split() == ["xla", large, large, "graph", "graph"]


@pytest.mark.parametrize(
    ("options", "named", "expected"),
    [
        ({"run_eagerly": True}, "auto", "eager"),
        ({"jit_compile": False}, "auto", "graph"),
        ({"run_eagerly": True}, "graph", "graph"),
        ({"jit_compile": False}, "xla", "xla"),
        ({"jit_compile": True}, "eager", "eager"),
    ],
)
def test_compile_options_are_obeyed_unless_an_engine_is_named(options, named, expected):
    assert Tape(**options).fit_custom(counting(2), engine=named, verbose=0).engine == expected


def test_jit_compile_may_be_set_after_compile():
    model = kerasloop.mix_in(two_layers(mixed=False))
    for value, engine in [(False, "graph"), (True, "xla")]:
        model.jit_compile = value
        assert (model.jit_compile, model.fit_custom(X, Y, verbose=0).engine) == (value, engine)


@pytest.mark.slow
def test_auto_uses_no_xla_where_keras_allows_none():
    model = two_layers()
    model.supports_jit = False
    assert model.fit_custom(X, Y, verbose=0).engine == "graph"
    script = (
        "import helpers, tensorflow as tf; model = helpers.two_layers()\n"
        "tf.config.experimental.enable_op_determinism()\n"
        "print(model.fit_custom(*helpers.regression(), verbose=0).engine)"
    )
    assert run_python("-c", script).split() == ["graph"]


@pytest.mark.parametrize(("jit_compile", "fixed"), [("auto", "xla"), (False, "graph")])
def test_kerass_own_choice_on_a_gpu_is_not_taken_for_the_users(monkeypatch, jit_compile, fixed):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    for length, engine in [(3, fixed), (None, "graph")]:
        model = keras.Sequential([keras.Input((length, 1)), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        assert model.jit_compile == bool(jit_compile)
        batches = iter([(X[..., None], X[..., None])])
        assert kerasloop.mix_in(model).fit_custom(batches, verbose=0).engine == engine


IMAGES, CLASSES = np.random.default_rng(0).normal(size=(24, 16, 16, 8)), np.arange(24) % 16


def convolutional(*more):
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(16, 3), layers.Dropout(0.5, seed=1), layers.GlobalAveragePooling2D()]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((16, 16, 8)), *stack, *more]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, jit_compile=True)
    return model


def test_jit_compile_true_overrides_the_rule_and_keeps_convolutions_out_of_a_loop(monkeypatch):
    ours, theirs = convolutional(), convolutional()
    theirs.fit(IMAGES, CLASSES, 8, shuffle=False, verbose=0)
    monkeypatch.delattr(tf, "while_loop")
    assert ours.fit_custom(IMAGES, CLASSES, 8, shuffle=False, verbose=0).engine == "xla"
    assert_close(ours, theirs)  # The graph would have drawn other masks.
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, 16\)"):
        ours.fit_custom(IMAGES, CLASSES + 1, 8, shuffle=False, verbose=0)


def test_convolutions_that_xla_cannot_compile_lose_and_double_nothing():
    def root(x):
        return x + tf.stop_gradient(tf.linalg.sqrtm(x[:1, :1] ** 2 + 1))

    model = convolutional(layers.Lambda(root))
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        assert model.fit_custom(IMAGES, CLASSES, 8, verbose=0).engine == "graph"
    assert int(model.optimizer.iterations) == 3


@pytest.mark.parametrize(
    "extra",
    [
        lambda x: tf.print("", end=""),
        lambda x: tf.py_function(lambda: 0, [], "int32"),
        lambda x: tf.strings.length(tf.strings.as_string(x)),
        lambda x: tf.random.normal(()),
        lambda x: tf.debugging.assert_non_negative(x),
        lambda x: tf.cond(x[0, 0] > 3, lambda: tf.print("", end=""), tf.no_op),
    ],
)
def test_a_step_that_xla_would_change_runs_on_the_graph(extra):
    class Odd(Tape):
        def train_step(self, data):
            extra(data[0])
            return super().train_step(data)

    model = Odd()
    assert model.fit_custom(counting(9), verbose=0).engine == "graph"
    assert model.trained() == list(range(9))


def test_a_step_that_xla_cannot_compile_loses_and_doubles_nothing():
    class Odd(Tape):
        def train_step(self, data):
            logs = super().train_step(data)
            return logs | {"root": tf.linalg.sqrtm(data[0][:1] + 1)[0, 0]}

    model = Odd()
    with user_warnings() as warned:
        assert model.fit_custom(counting(9), verbose=0, engine="xla").engine == "graph"
    assert model.trained() == list(range(9))
    assert len(warned) == 1
    assert "XLA cannot compile" in warned[0]


def test_a_loss_made_of_old_style_functions_trains_as_in_fit():
    x, y = np.random.normal(size=(4, 5, 2)), np.random.randint(1, 3, size=(4, 2))
    models = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(keras.Sequential([keras.Input((5, 2)), layers.Dense(3)]))
        model.compile("sgd", "ctc")
        getattr(model, method)(x, y, batch_size=2, shuffle=False, verbose=0)
        models.append(model)
    assert_close(*models)


def test_summaries_in_the_step_are_written(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))

    class Writing(Tape):
        def train_step(self, data):
            with writer.as_default():
                tf.summary.scalar("seen", data[0][0, 0], step=tf.cast(self.count, "int64"))
            return super().train_step(data)

    assert Writing().fit_custom(counting(5), verbose=0).engine == "graph"
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert [event.step for event in events if event.summary.value] == list(range(5))


@pytest.mark.parametrize("wrong", ["token", "label"])
def test_an_index_out_of_range_is_an_error_as_in_fit(wrong):
    stack = [keras.Input((2,), dtype="int32"), layers.Embedding(5, 2), layers.Flatten()]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = {"token": np.full((40, 2), 4, "int32"), "label": np.full(40, 3)}
    assert model.fit_custom(*data.values(), batch_size=2, verbose=0).engine == "xla"
    data[wrong][30] += 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, [45]\)"):
        model.fit_custom(*data.values(), batch_size=2, shuffle=False, verbose=0)
    assert all(np.isfinite(weight).all() for weight in values(model.weights))


class Lookup(kerasloop.CustomFitModel, keras.Model):
    """Its loss is minus the sum of the rows that a batch names, so each lookup adds 1 to a row."""

    def __init__(self, look_up, **frequency):
        super().__init__()
        self.table, self.look_up = self.add_weight((5,), "zeros"), look_up
        sgd = keras.optimizers.SGD(1.0)
        self.compile({"table": kerasloop.Update(sgd, loss="negative_sum", **frequency)})

    def negative_sum(self, data, training):
        return -tf.reduce_sum(self.look_up(self.table, data[:, 0] - 1))


def gather_in_variable(table, rows):
    return table.value.sparse_read(rows)


@pytest.mark.parametrize(
    ("look_up", "frequency"),
    [
        (tf.gather, {"repeat": 2}),
        (tf.gather, {"every": 2}),
        (gather_in_variable, {}),
        (gather_in_variable, {"repeat": 2, "every": 2}),
        (lambda table, rows: tf.function(lambda i: tf.gather(table, i))(rows), {}),
    ],
)
def test_indices_are_checked_inside_loops_branches_and_functions(look_up, frequency):
    model, rows = Lookup(look_up, **frequency), np.array([[1], [1], [5], [5], [6], [6]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"5 is not in \[0, 5\)"):
        model.fit_custom(rows, batch_size=1, shuffle=False, verbose=0)
    lookups = 2 * frequency.get("repeat", 1) / frequency.get("every", 1)
    assert model.table.numpy().tolist() == [lookups, 0, 0, 0, lookups]
    assert model.history.engine == "xla"


def test_an_index_that_a_branch_keeps_out_is_no_error():
    def guarded(table, rows):
        table = tf.convert_to_tensor(table)
        return tf.cond(rows[0] < 5, lambda: tf.gather(table, rows), lambda: 0 * table[:1])

    model = Lookup(guarded)
    model.fit_custom(np.array([[1], [9], [2], [2]]), batch_size=1, shuffle=False, verbose=0)
    assert model.table.numpy().tolist() == [1, 2, 0, 0, 0]


@pytest.mark.parametrize("declared", [False, True])
def test_fifty_lengths_cause_at_most_three_traces_after_the_build(declared):
    traces = []

    class Counting(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):
            traces.append(data[0].shape)
            return super().train_step(data)

    stack = [layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = Counting([keras.Input((None, 2)), *stack] if declared else stack)
    model.compile("sgd", "mse")
    lengths = [(4, length) for length in range(1, 51)] + [(3, 7)]
    batches = [(np.ones((rows, length, 2)), np.ones(rows)) for rows, length in lengths]
    history = model.fit_custom(lambda: batches, epochs=2, verbose=0)
    assert (history.engine, int(model.optimizer.iterations)) == ("graph", 102)
    kept = traces if declared else traces[1:]  # The trace that builds the model is thrown away.
    assert len(kept) <= 3


def test_compiled_functions_are_kept_between_calls_and_dropped_by_compile():
    traces = []

    class Counting(Tape):
        def train_step(self, data):
            traces.append(1)
            return super().train_step(data)

    model = Counting()
    for steps in (3, 11, 700):
        model.fit_custom(counting(steps), verbose=0)
    assert len(traces) == 1
    model.compile()
    model.fit_custom(counting(3), verbose=0)
    assert len(traces) == 2


def test_eager_runs_python_at_every_step():
    class Branching(Tape):
        def train_step(self, data):
            return super().train_step(data) if data[0].numpy()[0, 0] % 2 else {"loss": -1}

    model = Branching()
    model.fit_custom(counting(6), verbose=0, engine="eager")
    assert model.trained() == [1, 3, 5]


def test_what_a_callback_changes_before_the_first_step_is_traced():
    results = []
    for method in ("fit", "fit_custom"):
        model = two_layers(jit_compile=False)

        def freeze(logs, model=model):
            model.get_layer("body").trainable = False

        callbacks = [keras.callbacks.LambdaCallback(on_train_begin=freeze)]
        getattr(model, method)(X, Y, callbacks=callbacks, shuffle=False, verbose=0)
        results.append(model)
    assert_close(*results)


def test_blocks_are_bounded_in_bytes():
    drawn, lead = [], []

    def large():
        for index in range(24):
            drawn.append(index)
            lead.append(index - int(model.count))
            yield np.full((1, 1 << 19), index, "float32")  # 2 MiB

    model = Tape()
    model.fit_custom(large(), verbose=0)
    assert model.trained() == drawn
    assert max(lead) <= 6
