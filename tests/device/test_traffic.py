"""What passes between the host and a simulated accelerator, beside `fit`.

They run with `KERAS_BACKEND=torch pytest -p simulation`.
"""

import gc
import itertools
import time

import keras
import numpy as np
import pytest
import simulation
import torch
from helpers import assert_close, batches_of, user_warnings
from keras import layers
from torch.utils.data import DataLoader, TensorDataset

import kerasloop

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(512, 64)).astype("float32"), RNG.normal(size=(512, 1)).astype("float32")
STEPS, ROWS = 8, 64


def network(**options):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((64,)), layers.Dense(64), layers.Dropout(0.5), layers.Dense(1)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("adam", "mse", **options)
    return model


def there(array):
    return torch.tensor(array).to(simulation.DEVICE)


def listed(batches):
    return {"x": (batch for batch in itertools.cycle(batches)), "steps_per_epoch": STEPS}


SOURCES = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": ROWS},
    "generator": lambda: listed(batches_of(X, Y, ROWS)),
    "batches on the device": lambda: listed(batches_of(there(X), there(Y), ROWS)),
    "loader": lambda: {"x": DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), ROWS)},
}


def traffic(method, source, **options):
    model, data = network(metrics=["mae"]), SOURCES[source]()
    model.train_on_batch(X[:ROWS], Y[:ROWS])
    gc.collect()
    with simulation.counting() as counted:
        getattr(model, method)(**data, epochs=2, shuffle=False, verbose=0, **options)
    return counted


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_there_are_no_more_transfers_waits_or_live_bytes_than_in_fit(source, validates):
    options = {"validation_data": (X, Y)} if validates else {}
    ours, theirs = traffic("fit_custom", source, **options), traffic("fit", source, **options)
    assert min(theirs["uploads"], theirs["waits"], theirs["peak bytes"]) > 0
    ours["peak bytes"] -= STEPS * 2 * 4  # The two logs of each step wait there for the block's end.
    assert {key: (count, theirs[key]) for key, count in ours.items() if count > theirs[key]} == {}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_data_on_the_device_stays_there(is_stream, dtype):
    model, x, y = network(), there(X.astype(dtype)), there(Y)
    data = listed(batches_of(x, y, ROWS)) if is_stream else {"x": x, "y": y, "batch_size": ROWS}
    with simulation.counting() as counted:
        model.fit_custom(**data, verbose=0)
    assert 0 < counted["bytes of downloads"] < Y[:ROWS].nbytes


def test_a_checkpoint_downloads_no_batch_before_its_save(tmp_path):
    def downloaded(steps):
        batches = iter(batches_of(there(X), there(Y), ROWS)[:steps])
        with simulation.counting() as counted:
            network().fit_custom(batches, checkpoint=tmp_path / str(steps), verbose=0)
        return counted["bytes of downloads"]

    assert downloaded(8) - downloaded(3) < X[:ROWS].nbytes


def test_the_engine_is_that_of_fit():
    assert network().fit_custom(X, Y, verbose=0).engine == "eager"


def test_arrays_on_the_device_train_and_resume_as_those_on_the_host(tmp_path):
    def train(place, epochs, folder):
        model, options = network(), {"checkpoint": folder, "validation_split": 0.25}
        return model, model.fit_custom(place(X), place(Y), 50, epochs, 0, **options)

    with user_warnings() as warned:
        train(there, 1, tmp_path)
        assert_close(train(np.array, 2, tmp_path), train(there, 2, None), tolerance=0)
    assert warned == []


def noisy(pause=0):
    for x, y in itertools.cycle(batches_of(X, Y, ROWS)):
        time.sleep(pause)
        yield there(x) + torch.randn(x.shape, device=simulation.DEVICE), y


def test_a_source_that_draws_on_the_device_is_swayed_by_no_clock_and_resumes(tmp_path):
    def train(steps, folder=None, pause=0):
        model = network()
        model.fit_custom(noisy(pause), max_steps=steps, checkpoint=folder, verbose=0)
        return model

    with user_warnings() as warned:
        train(5, tmp_path)
        assert_close([train(12, tmp_path), train(12, pause=0.005)], [train(12)] * 2, tolerance=0)
    assert warned == []


def test_a_validation_set_that_draws_on_the_device_leaves_dropout_alone():
    plain = network()
    plain.fit_custom(X, Y, epochs=2, verbose=0)
    validated = network()
    validated.fit_custom(X, Y, epochs=2, validation_data=noisy(), validation_steps=2, verbose=0)
    assert_close(validated, plain, tolerance=0)


class Summing(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.total = there(np.zeros(3, "int64"))

    def on_epoch_end(self, epoch, logs=None):
        self.total = self.total + there(np.arange(3)) * 2**40
        logs["total"] = self.total


class SummingWithState(Summing):
    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("kind", [Summing, SummingWithState])
def test_logs_and_callbacks_may_hold_tensors_of_the_device(tmp_path, kind):
    for epochs in (1, 3):
        model, summing = network(metrics=[keras.metrics.F1Score(threshold=0.5)]), kind()
        history = model.fit_custom(X, Y > 0, ROWS, epochs, 0, [summing], checkpoint=tmp_path)
    assert [one.tolist()[1] >> 40 for one in history.history["total"]] == [1, 2, 3]
    assert (summing.total.device, len(history.history["f1_score"])) == (simulation.DEVICE, 3)
