"""`fit_custom` beside Keras's `fit`."""

import keras
import numpy as np
import pytest
from fit_cases import (
    CustomLossAndMetrics,
    Subclassed,
    X,
    Y,
    assert_trains_as_in_fit,
    functional,
    masked,
    multi_output,
    of_class,
    sequential,
)
from helpers import (
    AUTO_ENGINE,
    BACKEND,
    BLOCKWISE,
    FIT_ENGINE,
    FIT_ENGINES,
    assert_close,
    compiled_for,
    regression,
    two_layers,
    values,
)
from keras import layers

import kerasloop

SLOW_CASES = [(sequential, engine) for engine in BLOCKWISE]
SLOW_CASES += [(make, FIT_ENGINE) for make in (masked, multi_output, of_class(Subclassed))]
SLOW_CASES += [(of_class(CustomLossAndMetrics), FIT_ENGINE)]
CASES = [(functional, engine) for engine in sorted({"eager", AUTO_ENGINE})]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES]


@pytest.mark.parametrize(("make", "engine"), CASES)
def test_renaming_fit_changes_nothing(make, engine):
    assert_trains_as_in_fit(make, engine)


@pytest.mark.slow
@pytest.mark.parametrize("engine", BLOCKWISE)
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


def test_validation_split_and_derived_batch_size():
    options = {"validation_split": 0.25, "steps_per_epoch": 4, "shuffle": False, "verbose": 0}
    plain, model = two_layers(mixed=False), two_layers(**compiled_for(FIT_ENGINE))
    assert_close(model.fit_custom(X, Y, **options), plain.fit(X, Y, **options))
    assert_close(model, plain)


@pytest.mark.parametrize("engine", FIT_ENGINES)
def test_an_unbuilt_model_is_built_as_fit_builds_it(engine):
    class Assigning(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight((), "zeros")
            self.gain.assign(2.0)
            is_stateless = BACKEND != "tensorflow"  # There a variable needs an initializer.
            self.shift = keras.Variable("ones" if is_stateless else np.ones(1), (1,), "float32")

        def call(self, x):
            return self.gain * x[..., None] + self.shift

    results = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        rnn = layers.SimpleRNN(1, stateful=BACKEND == "tensorflow")  # Elsewhere `fit` fails.
        model = kerasloop.mix_in(keras.Sequential([Assigning(), rnn]))
        model.compile("sgd", "mse", **compiled_for(engine))
        history = getattr(model, method)(X, Y, batch_size=11, shuffle=False, verbose=0)
        results.append([model, history])
    assert_close(*results)


def test_python_control_flow_in_an_unbuilt_model_runs_eagerly():
    class Branching(Subclassed):
        def call(self, x):
            return self.out(self.hidden(x if keras.ops.convert_to_numpy(x).sum() > 0 else -x))

    for optimizer in ("sgd", {"hidden": "sgd", "out": "sgd"}):
        model = kerasloop.mix_in(Branching())
        model.compile(optimizer, "mse")
        losses = model.fit_custom(X, Y, epochs=2, engine="eager", verbose=0).history["loss"]
        assert losses[1] < losses[0]
