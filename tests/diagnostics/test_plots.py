"""The lines that `plot_history` draws."""

import keras
import numpy as np
import pytest
from helpers import EAGER, assert_close, regression, two_layers
from matplotlib import pyplot

import kerasloop

X, Y = regression(4)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def lines_of(figure):
    return {
        axes.get_title(): {
            text.get_text(): (list(line.get_xdata()), list(line.get_ydata()))
            for text, line in zip(axes.get_legend().texts, axes.lines, strict=True)
        }
        for axes in figure.axes
    }


def test_every_set_and_rate_is_a_line_at_its_true_epochs(tmp_path):
    for epochs in (3, 6):  # The epochs of a resumed run are right too.
        model = two_layers(optimizer={"body": "sgd", "head": "adam"}, metrics=["mae"])
        history = model.fit_custom(
            X,
            Y,
            epochs=epochs,
            initial_epoch=1,
            validation_data={"a": (X, Y), "a_b": (X, -Y)},
            validation_freq={"a": 2, "a_b": [3, 4]},
            callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)],
            checkpoint=tmp_path,
            engine="eager",
            verbose=0,
        )
    logs, panels = history.history, lines_of(kerasloop.plot_history(history))
    assert list(panels) == ["loss", "mae", "learning_rate"]
    assert panels["mae"] == {
        "training": ([2, 3, 4, 5, 6], logs["mae"]),
        "a": ([2, 4, 6], logs["val_a_mae"]),
        "a_b": ([3, 4], logs["val_a_b_mae"]),
    }
    assert panels["learning_rate"]["head"] == ([2, 3, 4, 5, 6], logs["learning_rate_head"])
    assert list(lines_of(kerasloop.plot_history(history, "mae"))) == ["mae"]
    with pytest.raises(ValueError, match=r"`metrics` must be some of 'loss', 'mae'"):
        kerasloop.plot_history(history, ["auc"])


def test_a_history_from_fit_is_drawn_unless_its_epochs_are_in_doubt():
    model = two_layers(mixed=False, run_eagerly=True)
    options = {"epochs": 2, "validation_data": (X, Y), "verbose": 0}
    panels = lines_of(kerasloop.plot_history(model.fit(X, Y, **options)))
    assert list(panels["loss"]) == ["training", "validation"]
    with pytest.raises(ValueError, match="'val_loss' has 1 values for 2 epochs"):
        kerasloop.plot_history(model.fit(X, Y, validation_freq=2, **options))


@pytest.mark.parametrize("classes", [2, 11])
def test_a_metric_with_a_value_for_each_class_is_drawn(classes):
    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(classes, "softmax")]))
    model.compile("sgd", "categorical_crossentropy", metrics=[keras.metrics.F1Score(name="f1")])
    y = np.eye(classes)[[0, 1, 1, 0]]
    history = model.fit_custom(X, y, epochs=2, validation_data=(X, y), **EAGER)
    lines, expected = lines_of(kerasloop.plot_history(history))["f1"], {}
    for label, key in [("training", "f1"), ("validation", "val_f1")]:
        scores = np.array(history.history[key])
        by_class = {f"{label} [{i}]": scores[:, i] for i in range(classes)}
        expected |= by_class if classes == 2 else {f"{label} (mean)": scores.mean(axis=1)}
    assert_close({label: values for label, (_, values) in lines.items()}, expected)
