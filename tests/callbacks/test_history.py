"""The rows of a history."""

import keras
import numpy as np
import pandas as pd
from helpers import EAGER, constant_model, targets


def train(epochs, **options):
    model = constant_model(metrics=[keras.metrics.R2Score(None, name="r2")])
    sets = {"often": targets(2, 2), "seldom": targets(3, 3)}
    options |= {"validation_data": sets, "validation_freq": {"seldom": 2}, "epochs": epochs}
    return model.fit_custom(*targets(1, -1), **options, **EAGER)


def test_there_is_a_row_for_each_epoch_with_what_was_logged_in_it():
    def note(epoch, logs):
        logs |= {"epoch": 99} | ({"note": "last"} if epoch == 4 else {})

    history = train(
        5, initial_epoch=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)]
    )
    frame = pd.DataFrame(history.rows)
    assert (frame.columns[0], frame["epoch"].tolist()) == ("epoch", [2, 3, 4])
    np.testing.assert_equal(frame["val_seldom_loss"].tolist(), [np.nan, 9, np.nan])
    assert frame["val_often_loss"].tolist() == [4] * 3
    assert ["note" in row for row in history.rows] == [False, False, True]
    assert not any(map(keras.ops.is_tensor, frame["r2"]))
    assert train(0).rows == []


def test_a_resumed_run_has_the_rows_of_an_unbroken_one(tmp_path):
    train(3, checkpoint=tmp_path)
    np.testing.assert_equal(train(5, checkpoint=tmp_path).rows, train(5).rows)


def test_a_history_that_is_used_again_has_the_rows_of_its_epochs():
    history = keras.callbacks.History()
    train(2, callbacks=[history])
    train(1, callbacks=[history])
    assert [(row["epoch"], "val_seldom_loss" in row) for row in history.rows] == [(0, False)]
