"""`replace_fit`, and the warnings of `fit_custom` about a `fit` that it does not run."""

import copy
import functools
import inspect
import pickle

import forking
import keras
import numpy as np
import pytest
from helpers import (
    AUTO_ENGINE,
    EAGER,
    FIT_ENGINE,
    Calls,
    assert_close,
    regression,
    saved_step,
    two_layers,
    user_warnings,
)
from keras import layers
from sklearn.model_selection import cross_val_score

import kerasloop

X, Y = regression()
IN_ORDER = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
SETS = {"a": (X, Y), "b": (X, -Y)}


@keras.saving.register_keras_serializable(package="tests")
class Scaling(keras.Model):
    def fit(self, x, y, validation_data=None, **kwargs):
        return super().fit(x / 255, y, validation_data=validation_data, **kwargs)


@keras.saving.register_keras_serializable(package="tests")
class MixinAbove(kerasloop.CustomFitModel, Scaling):
    pass


@keras.saving.register_keras_serializable(package="tests")
class MixinBelow(kerasloop.CustomFitModel, keras.Model):
    def fit(self, x, y, **kwargs):
        return super().fit(x / 255, y, **kwargs)


def made(kind, optimizer="sgd"):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3,))
    model = kind(inputs, layers.Dense(1, name="head")(layers.Dense(2, name="body")(inputs)))
    (kerasloop.mix_in(model) if isinstance(optimizer, dict) else model).compile(optimizer, "mse")
    return model


def test_fit_becomes_the_loop_and_trains_as_before():
    expected, model = two_layers(mixed=False), two_layers(mixed=False)
    assert kerasloop.replace_fit(model, engine=FIT_ENGINE) is model
    arguments = X, Y, 4, 2, 0, None, 0.25, None, False
    assert_close(model.fit(*arguments), expected.fit(*arguments))
    assert_close(model, expected)
    assert model.history.engine == FIT_ENGINE
    assert "validation_data" in inspect.signature(model.fit).parameters
    assert not hasattr(two_layers().fit(X, Y, verbose=0), "engine")  # Other models keep theirs.


def test_options_are_defaults_and_callbacks_add_up(tmp_path):
    always, once = Calls(), Calls()
    model = kerasloop.replace_fit(
        two_layers(), max_steps=9, validation_data=SETS, callbacks=[always], **EAGER
    )
    history = model.fit(X, Y, 4, callbacks=once, checkpoint=tmp_path)
    assert (saved_step(tmp_path), len(history.history["val_b_loss"])) == (9, 2)
    model.fit(X, Y, 4, max_steps=2)
    assert [len(calls.of("train_batch_end")) for calls in (always, once)] == [11, 9]
    kerasloop.replace_fit(model, **EAGER).fit(X, Y, 4)
    assert (int(model.optimizer.iterations), list(model.history.history)) == (17, ["loss"])


def test_whatever_a_call_gives_wins_over_the_options(tmp_path):
    options = {"validation_data": SETS, "validation_steps": {"a": 1}, "checkpoint": tmp_path}
    model = kerasloop.replace_fit(two_layers(), **options, **EAGER)
    found = model.fit(X, Y, validation_split=0.5, checkpoint=None).history
    assert_close(found, two_layers().fit(X, Y, validation_split=0.5, verbose=0).history)
    assert list(model.fit(X, Y, validation_data=None, checkpoint=None).history) == ["loss"]
    assert list(tmp_path.iterdir()) == []


def test_a_none_that_an_overriding_fit_passes_on_does_not():
    model = kerasloop.replace_fit(made(Scaling), validation_data=SETS, **EAGER)
    assert "val_b_loss" in model.fit(X, Y).history


@pytest.mark.parametrize("give", [kerasloop.mix_in, kerasloop.replace_fit])
def test_completion_offers_the_new_methods(give):
    assert {"fit_custom", "optimizers", "layers", "loss"} <= set(dir(give(made(keras.Model))))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_step": 1}, "no option 'max_step'"), ({"x": X}, "'x'"), ({"engine": "?"}, "engine")],
)
def test_a_bad_option_is_refused_at_once(options, message):
    model = two_layers(mixed=False)
    with pytest.raises((TypeError, ValueError), match=message):
        kerasloop.replace_fit(model, **options)
    assert type(model) is keras.Sequential


@pytest.mark.parametrize("kind", [Scaling, MixinAbove, MixinBelow])
def test_an_overridden_fit_is_warned_of_once_and_honoured_by_replace_fit(kind):
    expected, bypassed, model = made(kind), kerasloop.mix_in(made(kind)), made(kind)
    history = expected.fit(X * 255, Y, **IN_ORDER)
    with user_warnings() as warned:
        for _ in range(2):
            bypassed.fit_custom(X, Y, **EAGER)
    assert len(warned) == 1
    assert "replace_fit" in warned[0]
    with user_warnings() as warned:
        assert_close(kerasloop.replace_fit(model).fit(X * 255, Y, **IN_ORDER), history)
    assert (warned, model.history.engine) == ([], AUTO_ENGINE)
    assert_close(model, expected)


def test_the_warning_points_at_the_call():
    with pytest.warns(UserWarning, match=r"`Scaling\.fit`") as caught:
        kerasloop.mix_in(made(Scaling)).fit_custom(X, Y, **EAGER)
    assert caught[0].filename == __file__


def test_a_fit_that_calls_the_loop_is_not_warned_of():
    class Redirected(kerasloop.CustomFitModel, keras.Model):
        def fit(self, *args, **kwargs):
            return self.fit_custom(*args, **kwargs)

    aliased = two_layers()
    aliased.fit = functools.partial(aliased.fit_custom, max_steps=1)
    with user_warnings() as warned:
        for model in (made(Redirected), aliased):
            model.fit(X, Y, **EAGER)
    assert warned == []


def wrapped(fit, calls):
    @functools.wraps(fit)
    def patch(*args, **kwargs):
        calls.append(1)
        return fit(*args, **kwargs)

    return patch


def test_a_fit_that_is_set_on_the_model_is_warned_of_and_the_cure_works():
    model, calls = kerasloop.replace_fit(two_layers()), []
    model.fit = wrapped(model.fit, calls)
    with user_warnings() as warned:
        model.fit(X, Y, **EAGER)
    assert (warned, calls) == ([], [1])
    with pytest.warns(UserWarning, match="does not run `model.fit`"):
        model.fit_custom(X, Y, **EAGER)


@pytest.mark.parametrize("owner", [keras.Model, keras.Model.__mro__[1]])
@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_a_patch_on_keras_is_warned_of_by_its_package(monkeypatch, owner, method):
    monkeypatch.setattr(owner, "fit", wrapped(owner.fit, []))
    with pytest.warns(UserWarning, match=f"fit`, from `{__name__}`"):
        getattr(kerasloop.replace_fit(two_layers()), method)(X, Y, **EAGER)


@pytest.mark.slow
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("optimizer", ["sgd", {"body": "adam", "head": "sgd"}])
@pytest.mark.parametrize("kind", [keras.Model, Scaling, MixinAbove])
def test_it_survives_compile_and_copies_but_is_not_saved(tmp_path, kind, optimizer, copier):
    model = kerasloop.replace_fit(made(kind), engine="eager")
    model.compile(optimizer, "mse")
    twin = copier(copier(model))
    assert_close(*(one.fit(X, Y, validation_data=SETS, **IN_ORDER) for one in (twin, model)), 0)
    assert twin.history.engine == "eager"
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_close(loaded, model, tolerance=0)
    assert isinstance(loaded, kind)
    assert isinstance(loaded, kerasloop.CustomFitModel) == (
        optimizer != "sgd" or kind is MixinAbove
    )
    assert not hasattr(loaded.fit(X, Y, verbose=0), "engine")


@pytest.mark.slow
def test_scikit_learn_cross_validates_as_with_fit():
    def scores(prepare):
        def build(X, y):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(2, "softmax")])
            model.compile(keras.optimizers.SGD(0.1), "categorical_crossentropy")
            models.append(prepare(model))
            return model

        models, classifier = [], keras.wrappers.SKLearnClassifier(build)
        x, y = regression(60)
        found = cross_val_score(classifier, x, y[:, 0] > 0, cv=2, params=IN_ORDER | {"epochs": 5})
        return list(found), models

    (expected, plain), (found, models) = scores(lambda model: model), scores(kerasloop.replace_fit)
    assert [hasattr(model.history, "engine") for model in models] == [True, True]
    assert_close([found, models], [expected, plain])
    assert np.mean(found) > 0.7


@pytest.mark.slow
def test_loading_several_optimizers_before_the_import_says_to_import_kerasloop(tmp_path):
    two_layers(optimizer={"body": "adam", "head": "sgd"}).save(tmp_path / "model.keras")
    script = "import keras; keras.models.load_model('model.keras', compile=False)"
    errors = forking.run(["-c", script], tmp_path)[2]
    headline = errors.strip().splitlines()[-1].partition("Full object config")[0]
    assert "import kerasloop first" in headline


@pytest.mark.parametrize(
    "name",
    [
        "callbacks.for_optimizer.ForOptimizer",
        "callbacks.reset_states.ResetStates",
        "callbacks.wrappers.ModelView",
        "checkpoint.options.Checkpoint",
        "data.zip.Zip",
        "diagnostics.plots.plot_history",
        "diagnostics.rate_sweep.RateSweep",
        "mixing._unpickle",
        "model.CustomFitModel",
        "replacing._unpickle",
        "updates.grad.grad",
        "updates.group.OptimizerGroup",
        "updates.ownership.WeightAt",
        "updates.update.Update",
    ],
)
def test_what_released_pickles_name_is_still_there(name):
    module, _, attribute = f"kerasloop.{name}".rpartition(".")
    assert pickle.loads(f"c{module}\n{attribute}\n.".encode()).__module__ == module
