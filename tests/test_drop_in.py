"""`fit_custom` beside stock `fit`, and the mixin beside no mixin."""

import copy
import gc
import inspect
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Calls, assert_close, regression, run_python, two_layers, values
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
        layers.Dropout(0.3),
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
    tokens = np.random.default_rng(0).integers(4, size=(22, 5)) * (np.arange(5) < 4)
    stack = [layers.Embedding(4, 3, mask_zero=True), layers.Dense(4, "softmax")]
    options = {"loss": "sparse_categorical_crossentropy", "weighted_metrics": ["accuracy"]}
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


class OwnStep(Subclassed):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            errors = tf.abs(self(x) - y)
            loss = tf.reduce_mean(errors)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {
            "loss": loss,
            "nested": {"one": 1},
            "range": tf.stack([tf.reduce_min(errors), loss]),
        }


class OwnLossAndMetrics(Subclassed):
    def compute_loss(self, x, y, y_pred, sample_weight):
        return keras.ops.mean((y - y_pred) ** 4)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, y, y_pred), "largest": keras.ops.max(y_pred)}


def of_class(cls):
    return lambda: (cls(), {"loss": "mse"}, {"x": X, "y": Y})


CASES = [
    (sequential, "graph"),
    (sequential, "xla"),
    (functional, "eager"),
    (functional, "xla"),
    (masked, "graph"),
    (multi_output, "graph"),
    (of_class(Subclassed), "graph"),
    (of_class(OwnStep), "xla"),
    (of_class(OwnStep), "graph"),
    (of_class(OwnLossAndMetrics), "graph"),
]


def trained(make, engine, method, mixed=True, watch=True, **extra):
    keras.utils.set_random_seed(1)
    model, options, data = make()
    model = kerasloop.mix_in(model) if mixed else model
    model.compile("adam", run_eagerly=engine == "eager", jit_compile=engine == "xla", **options)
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


@pytest.mark.parametrize(("make", "engine"), CASES)
def test_renaming_fit_changes_nothing(make, engine):
    stock, stock_history, stock_calls = trained(make, engine, "fit", mixed=False)
    model, history, calls = trained(make, engine, "fit_custom")
    assert type(history) is keras.callbacks.History
    assert history is model.history
    assert history.engine == engine
    assert history.params == stock_history.params
    assert_close(model, stock)
    assert_close(history, stock_history)
    assert_close(calls, stock_calls)


@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_block_length_changes_no_number(engine):
    model, options, _ = sequential()
    kerasloop.mix_in(model).compile("adam", **options)
    x, y = regression(122)
    data = {"x": x, "y": (y > 0).astype(int), "batch_size": 2, "verbose": 0, "engine": engine}
    model.fit_custom(**data, max_steps=1)
    variables = model.variables + model.optimizer.variables
    start, results = values(variables), []
    for length in (1, 2, 7, None):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        keras.utils.set_random_seed(3)
        history = model.fit_custom(**data, epochs=2, max_block_steps=length)
        results.append([values(variables), history.history])
    assert_close(results[1:], [results[0]] * 3, tolerance=0)


@pytest.mark.parametrize("make", [sequential, of_class(OwnStep)])
def test_the_mixin_leaves_keras_methods_alone(make):
    results = []
    for mixed in (False, True):
        model, history, calls = trained(make, "graph", "fit", mixed)
        data = make()[2]
        x, y = data["x"], data["y"]
        outputs = [model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)]
        results.append([model, history, calls, outputs, model.test_on_batch(x, y)])
    assert_close(*results, tolerance=0)
    one_step = [two_layers(mixed).train_on_batch(X, Y) for mixed in (False, True)]
    assert one_step[0] == one_step[1]


def test_validation_split_and_derived_batch_size():
    options = {"validation_split": 0.25, "steps_per_epoch": 4, "shuffle": False, "verbose": 0}
    stock, model = two_layers(mixed=False), two_layers(jit_compile=False)
    assert_close(model.fit_custom(X, Y, **options), stock.fit(X, Y, **options))
    assert_close(model, stock)


def test_the_signature_starts_like_that_of_fit():
    ours = inspect.signature(kerasloop.CustomFitModel.fit_custom).parameters
    stock = inspect.signature(keras.Model.fit).parameters
    added = ["max_steps", "max_time", "checkpoint", "engine", "max_block_steps"]
    assert list(ours) == [*stock, *added]
    assert [name for name in stock if ours[name].default != stock[name].default] == ["epochs"]
    assert all(ours[name].kind is inspect.Parameter.KEYWORD_ONLY for name in added)


def test_public_names():
    names = "Checkpoint CustomFitModel Update __version__ callbacks mix_in plot_history"
    assert kerasloop.__all__ == [*names.split(), "replace_fit"]
    assert kerasloop.callbacks.__all__ == ["ForOptimizer", "ResetStates"]


@keras.saving.register_keras_serializable(package="tests")
class Net(kerasloop.CustomFitModel, keras.Model):
    pass


@keras.saving.register_keras_serializable(package="tests")
class Stack(kerasloop.CustomFitModel, keras.Sequential):
    pass


def test_the_mixin_as_a_base_class(tmp_path):
    def wired():
        inputs = keras.Input((3,))
        return Net(inputs, layers.Dense(1)(inputs))

    for model in (wired(), wired(), Stack([keras.Input((3,)), layers.Dense(1)])):
        model.compile("adam", "mse")
        model.fit_custom(X, Y, verbose=0, engine="eager")
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        assert type(loaded) is type(model)
        assert_close(values(loaded.optimizer.variables), values(model.optimizer.variables), 0)
    assert loaded.fit_custom(X, Y, verbose=0).engine == "xla"
    assert not isinstance(two_layers(mixed=False), kerasloop.CustomFitModel)


def test_the_wrong_order_of_bases_shows_the_right_one():
    with pytest.raises(TypeError, match=r"class Wrong\(kerasloop.CustomFitModel, keras.Model\)"):

        class Wrong(keras.Model, kerasloop.CustomFitModel):
            pass


def test_own_methods_are_honoured_above_and_below_the_mixin():
    class Own(Subclassed):
        def compile(self, rate, *, note):
            super().compile(keras.optimizers.SGD(rate), "mse")
            self.note = note

        def train_step(self, data):
            return {**super().train_step(data), "own": 1.0}

        def test_step(self, data):
            return {"own": 2.0}

    class Below(kerasloop.CustomFitModel, Own):
        pass

    for model in (Below(), kerasloop.mix_in(Own())):
        model.compile(0.5, note="kept")
        logs = model.fit_custom(X, Y, validation_data=(X, Y), verbose=0, engine="eager").history
        assert (model.note, logs["own"], logs["val_own"]) == ("kept", [1.0], [2.0])


def test_mixed_in_files_load_without_kerasloop(tmp_path):
    for name, model in {"a": sequential()[0], "b": functional()[0], "c": Subclassed()}.items():
        assert kerasloop.mix_in(kerasloop.mix_in(model)) is model
        model.compile("adam", "mse")
        model.fit_custom(X, Y, verbose=0, engine="eager")
        model.save(tmp_path / f"{name}.keras")
    assert type(keras.models.load_model(tmp_path / "c.keras")) is Subclassed
    script = (
        "import sys; sys.modules['kerasloop'] = None; import keras\n"
        "for name in 'ab':\n"
        "    model = keras.models.load_model(name + '.keras')\n"
        "    print(type(model).__name__, int(model.optimizer.iterations))"
    )
    assert run_python("-c", script, cwd=tmp_path).split() == ["Sequential", "1", "Functional", "1"]


@pytest.mark.parametrize("several", [False, True])
def test_pickle_deepcopy_and_export(tmp_path, several):
    optimizer = {"body": "adam", "head": "sgd"} if several else "adam"
    model = two_layers(optimizer=optimizer, jit_compile=False)
    model.fit_custom(X, Y, verbose=0)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert isinstance(twin, kerasloop.CustomFitModel)
        assert isinstance(twin, keras.Sequential)
        assert_close(twin, model, tolerance=0)
        assert_close(values(twin.optimizer.variables), values(model.optimizer.variables), 0)
    assert twin.fit_custom(X, Y, verbose=0).engine == "graph"
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close(exported.serve(X), model(X))
    assert len(keras.models.clone_model(model).weights) == 4


def test_a_dropped_model_is_freed():
    model = two_layers(optimizer={"body": "adam", "head": "sgd"})
    model.fit_custom(X, Y, validation_data=(X, Y), verbose=0)
    references = [weakref.ref(model), weakref.ref(model.weights[0].value)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_another_backend_is_refused_in_one_line():
    pytest.importorskip("jax")
    script = (
        "import keras, kerasloop\n"
        "try: kerasloop.mix_in(keras.Sequential()).fit_custom()\n"
        "except RuntimeError as error: print(error)"
    )
    output = run_python("-c", script, KERAS_BACKEND="jax")
    assert output == "`fit_custom` needs the TensorFlow backend; Keras uses jax.\n"


@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_an_unbuilt_model_is_built_as_fit_builds_it(engine):
    class Assigning(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight((), "zeros")
            self.gain.assign(2.0)
            self.shift = keras.Variable(np.ones(1, "float32"))

        def call(self, x):
            return self.gain * x[..., None] + self.shift

    results = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(
            keras.Sequential([Assigning(), layers.SimpleRNN(1, stateful=True)])
        )
        model.compile("sgd", "mse", run_eagerly=engine == "eager", jit_compile=False)
        history = getattr(model, method)(X, Y, batch_size=11, shuffle=False, verbose=0)
        results.append([model, history])
    assert_close(*results)


def test_python_control_flow_in_an_unbuilt_model_runs_eagerly():
    class Branching(Subclassed):
        def call(self, x):
            return self.out(self.hidden(x if x.numpy().sum() > 0 else -x))

    for optimizer in ("sgd", {"hidden": "sgd", "out": "sgd"}):
        model = kerasloop.mix_in(Branching())
        model.compile(optimizer, "mse")
        losses = model.fit_custom(X, Y, epochs=2, engine="eager", verbose=0).history["loss"]
        assert losses[1] < losses[0]
