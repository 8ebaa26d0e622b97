"""An error shows the user's frames, as in Keras."""

import json
import pathlib
import traceback

import keras
import numpy as np
import pytest
from helpers import EAGER, ENGINES, FIT_ENGINE, counting, only_on, regression, two_layers

import kerasloop

X, Y = regression()
PACKAGE = str(pathlib.Path(kerasloop.__file__).parent)


def frames_of(error):
    found = traceback.extract_tb(error.__traceback__)
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return [*found, *(frames_of(cause) if cause else [])]


def failure(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("It raised nothing.")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("optimizer", ["sgd", {"body": "sgd", "head": "sgd"}])
def test_a_shape_error_shows_only_the_call(engine, optimizer):
    model = kerasloop.replace_fit(two_layers(optimizer=optimizer))
    for call in (model.fit, model.fit_custom):
        error = failure(call, X[:, :2], Y, engine=engine, verbose=0)
        assert "shape" in str(error)
        assert [frame.name for frame in frames_of(error)] == ["failure"]


def test_a_wrong_shape_after_a_right_one_is_told_as_clearly():
    model = two_layers()
    model.fit_custom(X, Y, verbose=0)
    error = failure(model.fit_custom, X[:, :2], Y, verbose=0)
    assert "incompatible with the layer" in str(error)
    assert "Graph execution" not in "".join(traceback.format_exception(error))


@only_on("tensorflow")
def test_a_failed_operation_lists_no_frame_of_the_loop():
    model = two_layers(loss="sparse_categorical_crossentropy")
    error = failure(model.fit_custom, X, np.full(len(X), 7), engine=FIT_ENGINE, verbose=0)
    assert ("label value of 7" in str(error), __file__ in str(error)) == (True, True)
    assert PACKAGE + "/" not in str(error)


def test_the_users_frames_stay_with_what_they_call_and_their_cause():
    def parse():
        json.loads("{")

    def batches():
        yield X, Y
        try:
            parse()
        except ValueError as error:
            raise OSError("unreadable") from error

    error = failure(two_layers().fit_custom, batches(), **EAGER)
    names = [frame.name for frame in frames_of(error)]
    assert names[:5] == ["failure", "batches", "batches", "parse", "loads"]
    assert error.__notes__ == ["Raised while reading batch 1 of the training data."]


def test_compile_and_keras_methods_hide_them_too():
    model = two_layers(optimizer={"body": "sgd", "head": "sgd"})
    errors = [failure(call, X[:, :2], Y, verbose=0) for call in (model.fit, model.evaluate)]
    errors.append(failure(model.compile, {"legs": "sgd"}, "mse"))
    files = [[frame.filename for frame in frames_of(error)] for error in errors]
    # Under Keras's own `fit`, the frame of the filter remains, like that of Keras's filter.
    assert {file for some in files for file in some if file.startswith(PACKAGE)} <= {
        f"{PACKAGE}/diagnostics/tracebacks.py"
    }


def test_disable_traceback_filtering_shows_them():
    keras.config.disable_traceback_filtering()
    try:
        error = failure(two_layers().fit_custom, counting(1), **EAGER)
    finally:
        keras.config.enable_traceback_filtering()
    assert np.isin(["fit_custom", "_train_block"], [frame.name for frame in frames_of(error)]).all()
