"""What happens when a later Keras or TensorFlow lacks a private name."""

import keras
import pytest
from helpers import EAGER, regression, run_python, two_layers

X, Y = regression(8)
TESTED = r"tested with Keras 3\.\d+ to 3\.\d+ and TensorFlow 2"


@pytest.mark.slow
def test_a_saved_model_still_loads_and_training_names_the_tested_versions(tmp_path):
    model = two_layers(optimizer={"body": "adam", "head": "sgd"})
    model.fit_custom(X, Y, **EAGER)
    model.save(tmp_path / "model.keras")
    script = f"""
import keras, pytest
from keras.src.utils import python_utils
del python_utils.pythonify_logs
if keras.config.backend() == "tensorflow":
    from tensorflow.python.framework import op_callbacks
    del op_callbacks.add_op_callback
import helpers
model = keras.models.load_model("model.keras")
print(int(model.optimizers["body"].iterations))
with pytest.raises(RuntimeError, match=r"pythonify_logs.*{TESTED}"):
    model.fit_custom(*helpers.regression())
print(int(model.optimizers["body"].iterations))
"""
    assert run_python("-c", script, cwd=tmp_path).split() == ["1", "1"]


def test_a_callback_whose_state_has_another_name_is_not_saved_in_part(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    saver.last_batch_seen = vars(saver).pop("_last_batch_seen")
    with pytest.raises(RuntimeError, match=f"ModelCheckpoint._last_batch_seen.*{TESTED}"):
        two_layers().fit_custom(X, Y, callbacks=[saver], checkpoint=tmp_path, **EAGER)


def test_a_method_that_is_replaced_for_the_run_must_exist(monkeypatch):
    monkeypatch.delattr(keras.callbacks.SwapEMAWeights, "_tf_swap_variables")
    model = two_layers(optimizer=keras.optimizers.SGD(use_ema=True))
    with pytest.raises(RuntimeError, match=f"_tf_swap_variables.*{TESTED}"):
        model.fit_custom(X, Y, callbacks=[keras.callbacks.SwapEMAWeights()], **EAGER)
