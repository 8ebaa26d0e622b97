"""The lines that `plot_history` draws."""

import keras
import numpy as np
import pytest
from helpers import EAGER, assert_close, regression, two_layers
from matplotlib import pyplot

import kerasloop
from kerasloop.diagnostics.rate_sweep import RateSweep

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


def test_each_recorded_step_of_a_short_run_is_a_point():
    model = two_layers(optimizer={"body": kerasloop.Update("sgd", every=2), "head": "adam"})
    history = model.fit_custom(X, Y, 1, record_steps="layers", **EAGER)
    drawn, steps = lines_of(kerasloop.plot_history(history, by="step")), history.steps
    assert list(drawn) == ["loss", "learning_rate", "gradient_norm", "gradient_norm by layer"]
    assert drawn["loss"]["body"] == ([1, 3], list(steps["body_loss"][::2]))
    assert drawn["gradient_norm by layer"]["head"] == ([1, 2, 3, 4], [*steps["gradient_norm/head"]])
    assert len(kerasloop.plot_history(history, "layers", by="step").axes) == 1
    with pytest.raises(ValueError, match="`by` must be one of 'epoch', 'step'"):
        kerasloop.plot_history(history, by="batch")
    with pytest.raises(ValueError, match="Pass `record_steps=True`"):
        kerasloop.plot_history(model.fit_custom(X, Y, **EAGER), by="step")


@pytest.mark.parametrize("offset", [0, -2])
@pytest.mark.parametrize("healthy", [20, 70_000])
def test_a_long_run_with_a_diverged_tail_keeps_its_healthy_part_in_sight(offset, healthy):
    history, step = keras.callbacks.History(), np.arange(100_000)
    good = np.random.uniform(0.5, 1.5, len(step)) + offset
    loss = good * np.exp(np.clip((step - healthy) * 100 / healthy, 0, 80))
    history.steps = {"loss": np.where(step < 90_000, loss, np.nan), "gradient_norm/dead": 0 * step}
    history.steps["gradient_norm/alive"] = np.abs(good) * 10.0 ** -(step / 30_000)
    losses, layers = kerasloop.plot_history(history, by="step").axes
    bottom, top = losses.get_ylim()
    assert -12 < bottom < good[:healthy].min() < good[:healthy].max() < top < 12
    assert len(losses.lines[0].get_xdata()) <= 400
    assert losses.patches[0].get_x() == 90_000.5
    assert (layers.get_yscale(), layers.get_ylim()[0] < 0) == ("symlog", True)


@pytest.mark.parametrize("steps", [100, 100_000])
def test_a_sweep_shows_its_fall_and_its_suggestion_and_cuts_off_its_tail(steps):
    rates = np.geomspace(1e-7, 10, steps)
    losses = 1 + 1 / (1 + (rates / 1e-3) ** 2) + (rates / 0.3) ** 12
    losses[-1] = np.inf
    (axes,) = (sweep := RateSweep(rates, losses)).plot().axes
    assert (axes.get_xscale(), axes.get_ylim()) == ("log", pytest.approx((0.9, 3), abs=0.01))
    assert axes.lines[-1].get_xdata()[0] == sweep.suggestion == pytest.approx(1e-3, rel=0.2)
    assert max(len(line.get_xdata()) for line in axes.lines) <= 400
    for flat in (np.ones(steps), np.full(steps, np.nan)):
        assert RateSweep(rates, flat).plot().axes[0].get_title() == "The loss does not fall"
