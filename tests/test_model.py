"""The mixin, beside a model without it."""

import gc
import inspect
import weakref

import keras
import pytest
from fit_cases import Subclassed, X, Y, assert_keras_methods_are_unchanged, sequential
from helpers import AUTO_ENGINE, assert_close, portable, run_python, two_layers, values, with_logs
from keras import layers

import kerasloop


def test_the_signature_starts_like_that_of_fit():
    ours = inspect.signature(kerasloop.CustomFitModel.fit_custom).parameters
    builtin = inspect.signature(keras.Model.fit).parameters
    added = ["max_steps", "max_time", "checkpoint", "engine", "max_block_steps", "record_steps"]
    assert list(ours) == [*builtin, *added]
    assert [name for name in builtin if ours[name].default != builtin[name].default] == ["epochs"]
    assert all(ours[name].kind is inspect.Parameter.KEYWORD_ONLY for name in added)


def test_public_names():
    names = "Checkpoint CustomFitModel Update Zip __version__ callbacks find_learning_rate grad"
    assert kerasloop.__all__ == [*names.split(), "mix_in", "plot_history", "replace_fit"]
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
    assert loaded.fit_custom(X, Y, verbose=0).engine == AUTO_ENGINE
    assert not isinstance(two_layers(mixed=False), kerasloop.CustomFitModel)


def test_the_wrong_order_of_bases_shows_the_right_one():
    with pytest.raises(TypeError, match=r"class Wrong\(kerasloop.CustomFitModel, keras.Model\)"):

        class Wrong(keras.Model, kerasloop.CustomFitModel):
            pass


def test_custom_methods_are_honoured_above_and_below_the_mixin():
    class Own(Subclassed):
        def compile(self, rate, *, note):
            super().compile(keras.optimizers.SGD(rate), "mse")
            self.note = note

        def train_step(self, *arguments):
            return with_logs(super().train_step(*arguments), own=1.0)

        @portable
        def test_step(self, data):
            return {"own": 2.0}

    class Below(kerasloop.CustomFitModel, Own):
        pass

    for model in (Below(), kerasloop.mix_in(Own())):
        model.compile(0.5, note="kept")
        logs = model.fit_custom(X, Y, validation_data=(X, Y), verbose=0, engine="eager").history
        assert (model.note, logs["own"], logs["val_own"]) == ("kept", [1.0], [2.0])


def test_a_dropped_model_is_freed():
    model = two_layers(optimizer={"body": "adam", "head": "sgd"})
    model.fit_custom(X, Y, validation_data=(X, Y), verbose=0)
    references = [weakref.ref(model), weakref.ref(model.weights[0].value)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_another_backend_is_refused_in_one_line():
    pytest.importorskip("jax")  # Keras's NumPy backend needs it.
    script = (
        "import keras, kerasloop\n"
        "model = kerasloop.mix_in(keras.Sequential())\n"
        "model.compile()\n"
        "try: model.fit_custom()\n"
        "except RuntimeError as error: print(error)"
    )
    output = run_python("-c", script, KERAS_BACKEND="numpy")
    assert output == "kerasloop trains on TensorFlow, JAX and PyTorch; Keras uses numpy.\n"


@pytest.mark.slow
def test_the_mixin_leaves_keras_methods_alone():
    assert_keras_methods_are_unchanged(sequential)
