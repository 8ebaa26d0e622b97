"""The benchmark runs, and times what it says. No test here asks how long anything took."""

import gc
import weakref

import keras
import measuring
import pytest
import run
from helpers import PLAIN_ENGINE, only_on, regression, two_layers
from rows import Trainer


@pytest.mark.slow
def test_the_table_has_the_rows_that_were_asked_for(tmp_path, capsys):
    chart = tmp_path / "chart.png"
    run.main(["--rows", "tabular", "--rounds", "1", "--batches", "50", "--chart", str(chart)])
    name, *figures, engine = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, len(figures), engine) == ("tabular", 3, PLAIN_ENGINE)
    assert chart.exists()


@pytest.mark.parametrize("mixed", [False, True])
def test_only_the_steps_are_timed(clock, monkeypatch, mixed):
    monkeypatch.setattr(measuring.time, "perf_counter", clock.read)
    x, y = regression(8)

    def passing(seconds):
        return lambda *_, **__: clock.sleep(seconds)

    time_passes = keras.callbacks.LambdaCallback(
        on_train_begin=passing(100), on_train_batch_end=passing(1), on_train_end=passing(100)
    )
    arguments = {"x": x, "y": y, "batch_size": 2, "callbacks": [time_passes]}
    assert Trainer(two_layers(mixed=mixed), lambda: arguments).time_steps() == 4


@only_on("tensorflow")
def test_no_iterator_of_fit_is_freed_while_the_clock_runs(monkeypatch):
    import tensorflow as tf

    made, make = [], tf.data.Dataset.__iter__

    def noting(dataset):
        made.append(weakref.ref(iterator := make(dataset)))
        return iterator

    monkeypatch.setattr(tf.data.Dataset, "__iter__", noting)
    with measuring.without_idle_waits():
        two_layers(mixed=False).fit(*regression(8), verbose=0)
        gc.collect()
        assert {iterator() is None for iterator in made} == {False}
    gc.collect()
    assert {iterator() is None for iterator in made} == {True}
