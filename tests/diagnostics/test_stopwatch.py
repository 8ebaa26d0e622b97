"""`history.seconds`, and the hint. The clock moves only where a test moves it."""

import threading

import keras
import pytest
from helpers import (
    AUTO_ENGINE,
    EAGER,
    Listed,
    Tape,
    after_step,
    call_in_step,
    numbered,
    only_on,
)

from kerasloop.data.feed import Feed
from kerasloop.data.streams import StreamSource
from kerasloop.diagnostics.stopwatch import Stopwatch
from kerasloop.loop.inner import InnerLoop

PARTS = ["compiling", "reading", "steps", "callbacks", "validation", "saving"]


def slow(clock, seconds, count=3):
    data = Listed([numbered(index) for index in range(count)])
    data.before_read = lambda: clock.sleep(seconds)
    return data


def test_each_second_goes_to_its_part(clock, tmp_path):
    class Timed(Tape):
        def step(self, data):
            clock.sleep(1)
            return super().step(data)

        def save_own_variables(self, store):
            clock.sleep(1e4)
            super().save_own_variables(store)

    callbacks = [
        after_step(lambda _: clock.sleep(100)),
        keras.callbacks.LambdaCallback(on_train_end=lambda _: clock.sleep(300)),
        keras.callbacks.Callback(),
    ]
    callbacks[-1].on_test_begin = lambda _: clock.sleep(200)
    options = {"validation_data": slow(clock, 1000, 2), "checkpoint": tmp_path}
    model, started = Timed(), clock.now
    seconds = model.fit_custom(slow(clock, 10), callbacks=callbacks, **options, **EAGER).seconds
    assert (list(seconds), sum(seconds.values())) == (PARTS, clock.now - started)
    assert seconds.pop("saving") >= 1e4
    assert seconds.pop("steps") in (3, 4)  # On JAX, a step that builds is run again.
    assert seconds == {"compiling": 0, "reading": 30, "callbacks": 800, "validation": 2000}


@only_on("tensorflow", "jax")
def test_a_trace_counts_as_compiling_only_in_the_call_that_makes_it(clock):
    class Traced(Tape):
        def step(self, data):
            clock.sleep(5)
            call_in_step(lambda: clock.sleep(1))
            return super().step(data)

    model = Traced()
    first, second = (model.fit_custom(slow(clock, 0), verbose=0).seconds for _ in range(2))
    assert (first["compiling"] >= 5, first["steps"]) == (True, 2)
    assert (second["compiling"], second["steps"]) == (0, 3)


@pytest.mark.parametrize("is_hidden", [True, False])
def test_reading_counts_only_where_the_steps_wait_for_it(clock, is_hidden):
    """The steps and the reading take turns by events, so that no real time decides."""
    stopwatch, is_read, has_ended = Stopwatch(), threading.Event(), threading.Event()
    inner = InnerLoop(
        Feed(StreamSource("x", [], None), None, None, None), None, None, stopwatch, "reading"
    )

    def steps():
        if is_hidden:
            is_read.wait()

    def read():
        clock.sleep(3)
        if not is_hidden:
            inner._thread.submit(has_ended.set)  # It runs after the steps.
            has_ended.wait()
            clock.sleep(4)

    running = inner._read_beside(steps, read)
    is_read.set()
    running.result()
    inner.close()
    stopwatch.lap()
    assert stopwatch.seconds["reading"] in ([0] if is_hidden else [4, 7])
    assert sum(stopwatch.seconds.values()) == (3 if is_hidden else 7)


class Plotter(keras.callbacks.Callback):
    def __init__(self, clock, seconds):
        super().__init__()
        self.on_epoch_end = lambda *_: clock.sleep(seconds)


@pytest.mark.parametrize(
    ("read", "plots", "hint"),
    [
        (5, [5], "75% of these 20 s went to waiting for the training data. Try "),
        (1, [1, 16], "80% of these 20 s went to the callback Plotter 1. Try "),
        (1, [8, 9], None),
        (3, [], None),
    ],
)
def test_a_line_says_what_took_over_half_of_a_long_call(clock, capsys, read, plots, hint):
    callbacks = [Plotter(clock, seconds) for seconds in plots]
    for verbose in (0, 2):
        Tape().fit_custom(slow(clock, read), callbacks=callbacks, verbose=verbose, engine="eager")
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line[: len(hint or "")] for line in lines] == [hint] * bool(hint)


def test_a_failed_call_has_its_seconds_too(clock):
    model = Tape()
    with pytest.raises(ZeroDivisionError):
        model.fit_custom(
            slow(clock, 2), callbacks=[after_step(lambda _: 1 / 0)], engine=AUTO_ENGINE
        )
    assert model.history.seconds["reading"] == 2
