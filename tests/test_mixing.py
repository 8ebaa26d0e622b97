"""Saving and copying a model that was mixed in."""

import copy
import pickle
import sys

import keras
import pytest
from fit_cases import Subclassed, X, Y, functional, sequential
from helpers import BACKEND, FIT_ENGINE, assert_close, compiled_for, run_python, two_layers, values

import kerasloop


@pytest.mark.slow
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
    model = two_layers(optimizer=optimizer, **compiled_for(FIT_ENGINE))
    model.fit_custom(X, Y, verbose=0)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert isinstance(twin, kerasloop.CustomFitModel)
        assert isinstance(twin, keras.Sequential)
        assert_close(twin, model, tolerance=0)
        assert_close(values(twin.optimizer.variables), values(model.optimizer.variables), 0)
    assert twin.fit_custom(X, Y, verbose=0).engine == FIT_ENGINE
    assert len(keras.models.clone_model(model).weights) == 4
    if BACKEND == "tensorflow":
        model.export(tmp_path / "exported", verbose=False)
        exported = sys.modules["tensorflow"].saved_model.load(str(tmp_path / "exported"))
        assert_close(exported.serve(X), model(X))
