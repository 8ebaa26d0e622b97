"""Who owns which variables, and the errors before any training."""

import keras
import numpy as np
import pytest
from adversarial import Gan, small
from helpers import EAGER, FIT_ENGINES, assert_close, regression, two_layers, values
from keras import layers

import kerasloop
from kerasloop import Update

X, Y = regression(8)


class Nested(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(3, name="first"), layers.Dense(3, name="second")]
        self.inner = keras.Sequential([layers.Dense(1, name="deep")], name="tail")
        self.gain = self.add_weight((), "ones", name="gain")

    def call(self, x):
        return self.gain * self.inner(self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize(
    ("name", "variables", "moved"),
    [
        ("blocks", lambda m: None, ["first", "second"]),
        ("deep", lambda m: None, ["deep"]),
        ("tail", lambda m: None, ["deep"]),
        ("gain", lambda m: None, ["gain"]),
        ("any", lambda m: ["inner", m.gain, m.blocks[1]], ["gain", "second", "deep"]),
    ],
)
def test_ways_to_name_variables(name, variables, moved):
    model = Nested()
    model.compile(
        {name: Update("sgd", variables(model)), "default": keras.optimizers.SGD(0.0)}, "mse"
    )
    model(X)
    before = values(model.weights)
    model.fit_custom(X, Y, verbose=0, engine="eager")
    for weight, value in zip(model.weights, before, strict=True):
        assert np.array_equal(weight, value) != any(part in weight.path for part in moved)


SHARED = keras.optimizers.SGD()


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        ({"typo": "sgd", "default": "sgd"}, "'typo' matches no .* on offer: .*'deep'.*'blocks'"),
        ({"bias": "sgd", "default": "sgd"}, "'bias' is ambiguous.*first/bias.*on offer"),
        (
            {"blocks": "sgd", "gain": "sgd"},
            "No optimizer claims .*deep/kernel.*'default'.*on offer",
        ),
        ({"blocks": "sgd", "first": "sgd", "default": "sgd"}, "'blocks' and 'first'.*first/kernel"),
        ({"blocks": SHARED, "default": SHARED}, "'blocks' and 'default' have the same optimizer"),
        ({"default": Update("sgd", loss="nothing")}, "'default' is 'nothing', which is no method"),
        ({"default": Update("sgd", loss=lambda y, y_pred: 0)}, "'default' must take"),
        ({"a": Update("sgd", small(3, 1)), "default": "sgd"}, "'a' claims variables that are not"),
        ({"a": Update("sgd", 3)}, "`variables` of the update 'a' must be"),
        ({"a/b": "sgd"}, "keys of `optimizer`"),
        ({}, "at least one optimizer"),
    ],
)
def test_ownership_errors(optimizers, message, built):
    model = Nested()
    if built:
        model(X)
    with pytest.raises((TypeError, ValueError), match=message):
        model.compile(optimizers, "mse")
        model.fit_custom(X, Y, verbose=0)
    assert model.gain.numpy() == 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", FIT_ENGINES)
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: None, "'generator' must return .* NoneType"),
        (lambda loss: 1.0, "'generator' must return .* float"),
        (lambda loss: (loss, loss), "'generator' must return .* tuple"),
        (lambda loss: keras.ops.stack([loss, loss]), r"'generator' must return .* shape \(2,\)"),
        (lambda loss: {"other": loss}, "without the entry 'generator'.*'other'"),
        (lambda loss: {"generator": loss, "note": "text"}, "'generator' returned the entry 'note'"),
        (lambda loss: {"generator": loss, "critic": loss}, "'critic', which collides"),
        (
            lambda loss: {"generator": loss, "penalty": loss},
            "collide: .*'generator' logs 'penalty'",
        ),
        (lambda loss: {"generator": loss, "critic_loss": loss}, "collide: .* logs 'critic_loss'"),
        (lambda loss: {"generator": loss, "loss": loss}, "collide: 'loss'"),
        (
            keras.ops.stop_gradient,
            "'generator' gives no gradient to any of its variables: .*kernel",
        ),
    ],
)
def test_a_faulty_loss_is_named_before_any_update_moves(result, message, engine):
    model = Gan()
    faulty = Update("sgd", loss=lambda m, x, training: result(m.generator_loss(x, training)))
    model.compile({"critic": Update("sgd", loss="critic_loss"), "generator": faulty})
    before = values(model.weights)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit_custom(X, verbose=0, engine=engine)
    assert_close(values(model.weights), before, tolerance=0)


def test_a_frozen_group_is_skipped_until_it_is_unfrozen_and_compiled_again():
    model = two_layers()
    body = model.get_layer("body")
    start, body.trainable = body.get_weights(), False
    optimizers = {"body": keras.optimizers.Adam(), "head": keras.optimizers.Adam()}
    model.compile(optimizers, "mse")
    model.fit_custom(X, Y, verbose=0)
    assert_close(body.get_weights(), start, tolerance=0)
    body.trainable = True
    model.compile(optimizers, "mse")
    model.fit_custom(X, Y, verbose=0)
    assert not np.array_equal(body.kernel, start[0])
    assert [int(optimizer.iterations) for optimizer in optimizers.values()] == [1, 2]


class WithProperties(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self._first, self.last = layers.Dense(2), layers.Dense(1, name="head")

    def call(self, x):
        return self.last(self._first(x))

    trunk = head = property(lambda self: self._first)
    broken = property(lambda self: 1 / 0)


@pytest.mark.parametrize(("key", "moved"), [("trunk", [0, 1]), ("head", [2, 3])])
def test_a_key_may_name_a_property_unless_a_layer_has_that_name(key, moved):
    model = WithProperties()
    model(X)
    before = values(model.weights)
    model.compile({key: "sgd", "default": keras.optimizers.SGD(0.0)}, "mse")
    model.fit_custom(X, Y, **EAGER)
    pairs = enumerate(zip(before, values(model.weights), strict=True))
    assert [index for index, pair in pairs if not np.array_equal(*pair)] == moved


@pytest.mark.parametrize("key", ["broken", "layers"])
def test_only_the_users_properties_with_weights_are_on_offer(key):
    model = WithProperties()
    model(X)
    with pytest.raises(ValueError, match=r"matches no layer.*on offer: 'head', 'trunk', 'dense"):
        model.compile({key: "sgd", "default": "sgd"}, "mse")
