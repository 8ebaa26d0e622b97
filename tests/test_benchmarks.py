"""The benchmark runs, and times what it says. No test here asks how long anything took."""

import gc
import weakref

import chart
import keras
import measuring
import pytest
import run
import warm
from helpers import BACKEND, PLAIN_ENGINE, only_on, regression, two_layers, without_kernels
from rows import ROWS, Trainer


@pytest.mark.slow
def test_the_table_has_the_rows_that_were_asked_for(capsys):
    with without_kernels():
        run.main(["--rows", "tabular", "--rounds", "1", "--batches", "50"])
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (cells[0], cells[5], len(cells)) == ("tabular", PLAIN_ENGINE, 6 + (BACKEND == "torch"))


def test_tuned_fit_has_the_flags_that_were_quickest(monkeypatch):
    def seconds(trainer):
        is_compiled = trainer.model.jit_compile
        return 1 if is_compiled and trainer.model.steps_per_execution == 50 else 2

    monkeypatch.setattr(Trainer, "time_steps", seconds)
    flags = warm.best_flags(ROWS["tabular"], 50)
    assert warm.described(flags) == ("50 steps" if BACKEND == "jax" else "jit, 50 steps")


def test_the_chart_is_drawn_from_the_published_tables(tmp_path):
    page = "### JAX\n\n| row | `fit_custom` |\n| --- | --- |\n| mlp | 2.5 (2.1-3.0) |\n\nText."
    assert chart.medians(page, "JAX") == {"`fit_custom`": {"mlp": 2.5}}
    chart.draw(chart.PAGE.read_text(), tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 10_000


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
