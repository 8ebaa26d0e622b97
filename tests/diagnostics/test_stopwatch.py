"""`history.seconds`. The clock moves only where a test moves it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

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

from kerasloop.runners import runner_class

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


@only_on("tensorflow")  # Its steps run on the helper thread.
@pytest.mark.parametrize("is_hidden", [True, False])
def test_reading_counts_only_where_the_steps_wait_for_it(clock, monkeypatch, is_hidden):
    """The steps and the reading take turns by events, so that no real time decides."""
    monkeypatch.setattr("kerasloop.loop.steps._WORTH_OVERLAP_SECONDS", 0)
    monkeypatch.setattr("kerasloop.loop.steps._MOST_READ_SECONDS", 1e-9)  # One batch a read.
    is_read, steps, jobs = threading.Event(), itertools.count(), []
    submit = ThreadPoolExecutor.submit
    monkeypatch.setattr(
        ThreadPoolExecutor, "submit", lambda *a: jobs.append(submit(*a)) or jobs[-1]
    )

    def wait_in_second_step():
        if next(steps) == 1 and is_hidden:
            is_read.wait(60)

    class Waiting(Tape):
        def step(self, data):
            call_in_step(wait_in_second_step)
            return super().step(data)

    def batches():
        yield from map(numbered, range(2))
        if not is_hidden:
            jobs[0].result()  # Of the second step.
        clock.sleep(3)
        yield numbered(2)

    stage = runner_class.stage  # It comes after the reading.
    monkeypatch.setattr(runner_class, "stage", lambda *a: is_read.set() or stage(*a))
    seconds = Waiting().fit_custom(batches(), steps_per_epoch=3, verbose=0).seconds
    assert (seconds["reading"], sum(seconds.values())) == (0 if is_hidden else 3, 3)


def test_a_failed_call_has_its_seconds_too(clock):
    model = Tape()
    with pytest.raises(ZeroDivisionError):
        model.fit_custom(
            slow(clock, 2), callbacks=[after_step(lambda _: 1 / 0)], engine=AUTO_ENGINE
        )
    assert model.history.seconds["reading"] == 2
