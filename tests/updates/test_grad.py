"""`kerasloop.grad`, beside derivatives worked out on paper."""

import keras
import numpy as np
import pytest
from helpers import ENGINES, assert_close, values
from keras import layers, ops

import kerasloop
from kerasloop import Update, grad

X = np.array([1.0, 2.0, -3.0], "float32")


def test_first_second_and_third_derivatives():
    def power(x):
        return x**4

    found = [grad(power)(X), grad(grad(power))(X), grad(grad(grad(power)))(X)]
    assert_close(found, [4 * X**3, 12 * X**2, 24 * X])


def test_only_the_first_argument_counts_even_if_the_function_holds_it_too():
    assert_close(grad(lambda x, y, *, scale: scale * x * y)(X, ops.array(X), scale=2), 2 * X)
    assert_close(grad(lambda x: grad(lambda z: z * x)(x) * x)(X), 2 * X)


def test_nested_inputs_and_outputs_and_an_input_that_is_not_used():
    found = grad(lambda x: [x["a"] * x["b"][0], 2 * x["a"]])({"b": [X, X[:2]], "a": 3 * X})
    assert_close(found, {"a": X + 2, "b": [3 * X, np.zeros(2)]})
    assert_close(grad(lambda x: ops.ones(2))(X), np.zeros(3))


def test_integers_and_what_is_no_function_are_refused():
    with pytest.raises(TypeError, match=r"must hold floats.* int32"):
        grad(abs)(np.ones(2, "int32"))
    with pytest.raises(TypeError, match="`function` must be a function"):
        grad(X)


class Counting(layers.Layer):
    """Gives `scale * x**2`, counts its calls, and adds the loss `scale`."""

    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), "ones")
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.adds_loss, self.built = False, True

    def call(self, x):
        self.calls.assign_add(1)
        if self.adds_loss:
            self.add_loss(self.scale * 1)
        return self.scale * x**2


@pytest.mark.parametrize("adds_loss", [False, True])
@pytest.mark.parametrize("how", [*ENGINES, "fit"])
def test_a_penalty_trains_validates_and_calls_its_layer_once(how, adds_loss):
    def penalty(model, x, training):
        return ops.mean(grad(model.part)(x)) + sum(model.part.losses)

    model = kerasloop.mix_in(keras.Model())
    model.part = Counting()
    model.part.adds_loss = adds_loss
    model.compile({"default": Update(keras.optimizers.SGD(0.125), loss=penalty)})
    x, options = np.full((2, 1), 2.0), {} if how == "fit" else {"engine": how}
    train = model.fit if how == "fit" else model.fit_custom
    logs = train(x, validation_data=(x,), verbose=0, **options).history
    slope = 4 + adds_loss  # Of the loss by the scale.
    assert values(model.weights) == [1 - slope / 8, 2]
    assert (logs["loss"], logs["val_loss"]) == ([slope], [slope * (1 - slope / 8)])


def weight_of_one(trainable=True):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", trainable=trainable)
    return kerasloop.mix_in(keras.Sequential([keras.Input((1,)), dense]))


@pytest.mark.parametrize("trainable", [True, False])
def test_variables_count_wherever_the_function_reads_them(trainable):
    model, x = weight_of_one(trainable), np.ones((1, 1), "float32")
    slope = grad(lambda v: ops.mean(model(x) ** 2))
    assert_close([slope(model.weights), grad(slope)(model.weights)], [[[[2]]], [[[2]]]])
    both = grad(lambda pair: model(pair[1]) * pair[0] ** 2)([model.weights[0], 2 * x])
    assert_close(both, [[[6]], [[1]]])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_penalty_on_the_gradient_by_the_weights_trains_them(engine):
    def penalty(model, x, training):
        (slope,) = grad(lambda _: ops.mean(model(x) ** 2))(model.trainable_variables)
        return ops.sum(slope**2)

    model, x = weight_of_one(), np.ones((1, 1))
    model.compile({"default": Update(keras.optimizers.SGD(1 / 16), loss=penalty)})
    logs = model.fit_custom(x, validation_data=(x,), engine=engine, verbose=0).history
    assert (values(model.weights), logs["loss"], logs["val_loss"]) == ([0.5], [4], [1])
