"""Epochs and budgets."""

import datetime

import pytest
from helpers import (
    FIT_ENGINE,
    Tape,
    after_step,
    assert_close,
    compiled_for,
    counting,
    regression,
    two_layers,
)

X, Y = regression()


def test_a_budget_lifts_the_limit_on_epochs_and_closes_the_last_one():
    model, data = Tape(), {"steps_per_epoch": 4, "validation_data": (X, Y), "verbose": 0}
    history = model.fit_custom(counting(), max_steps=10, **data)
    assert history.history["steps"] == [4, 8, 10]
    assert len(history.history["val_loss"]) == history.params["epochs"] == 3
    assert model.rewind().fit_custom(counting(), epochs=2, max_steps=10, **data).epoch == [0, 1]
    history = model.rewind().fit_custom(
        counting(), max_time=datetime.timedelta(seconds=0.2), **data
    )
    assert history.history["steps"][-1] == int(model.count) > 0
    assert len(history.history["val_loss"]) == len(history.epoch)
    assert type(history.params["epochs"]) is int


def test_a_step_count_of_minus_one_goes_on_until_the_data_ends_as_in_fit():
    tf = pytest.importorskip("tensorflow")
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
    options = {"steps_per_epoch": -1, "validation_data": rows, "validation_steps": -1, "epochs": 2}
    plain, model = two_layers(mixed=False), two_layers(**compiled_for(FIT_ENGINE))
    expected = plain.fit(rows, shuffle=False, verbose=0, **options)
    history = model.fit_custom(rows, verbose=0, **options)
    assert_close([model, history, history.params], [plain, expected, expected.params])
    stop = after_step(lambda batch: setattr(model, "stop_training", batch == 6))
    model.fit_custom(rows.repeat(), steps_per_epoch=-1, callbacks=[stop], verbose=0)
    assert int(model.optimizer.iterations) == 10 + 7
