"""The length of a block, and what must not depend on it: stops and shared generators."""

import itertools
import math
import random

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    EAGER,
    SlowTape,
    Tape,
    after_step,
    constant_model,
    counting,
    numbered,
    only_on,
    targets,
    user_warnings,
)
from native import library

from kerasloop.loop.steps import steps_per_block

ROWS = np.arange(600.0)[:, None]
OPTIONS = {"batch_size": 1, "shuffle": False, "verbose": 0}


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({}, 512),
        ({"most": 7}, 7),
        ({"most": 9999}, 512),
        ({"step_seconds": 0}, 1),
        ({"step_seconds": 0.03}, 17),  # The first count that passes half a second.
        ({"step_seconds": 5}, 1),
        ({"step_seconds": 2**-10, "seconds_left": 2**-6}, 16),
        ({"seconds_left": -1}, 1),
    ],
)
def test_a_block_ends_at_the_nearest_limit(limits, steps):
    none = {"most": math.inf, "seconds_left": math.inf, "step_seconds": 1e-6}
    assert steps_per_block(**none | limits) == steps


def setting(model, flag, value=True):
    return lambda *_, **__: setattr(model, flag, value)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(("epoch", "before"), [(None, 0), (0, 0), (1, 600)])
def test_a_stop_before_an_epochs_steps_allows_one_more_call_as_in_fit(epoch, before, stride):
    model = Tape(steps_per_execution=stride)
    model.fit_custom(ROWS, **OPTIONS)  # Now blocks are long from the first step.
    stop = setting(model, "stop_training")
    hook = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: epoch is None and stop(),
        on_epoch_begin=lambda index, _: index == epoch and stop(),
    )
    for method in ("fit", "fit_custom"):
        getattr(model.rewind(), method)(ROWS, epochs=3, callbacks=[hook], **OPTIONS)
        assert int(model.count) == before + stride


def test_a_stop_before_a_validation_allows_one_batch():
    model, hook = constant_model(), keras.callbacks.Callback()
    hook.on_test_begin = setting(model, "stop_evaluating")
    history = model.fit_custom(
        *targets(0), validation_data=(ROWS, ROWS + 3), epochs=3, callbacks=[hook], **OPTIONS
    )
    assert history.history["val_loss"] == [9, 9, 9]


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_a_stop_that_is_taken_back_ends_only_the_epoch(method):
    model = Tape(run_eagerly=True)
    hook = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setting(model, "stop_training", batch == 1)(),
        on_epoch_end=setting(model, "stop_training", False),
    )
    getattr(model, method)(ROWS, epochs=3, callbacks=[hook], **OPTIONS)
    assert model.trained() == [0, 1] * 3


@pytest.mark.parametrize("block", [1, None])
def test_a_stop_from_an_async_safe_hook_is_on_time_or_warned_of(block):
    model = Tape()
    hook = after_step(lambda batch: batch == 20 and setting(model, "stop_training")())
    hook.async_safe = True
    with user_warnings() as warned:
        model.fit_custom(ROWS, callbacks=[hook], max_block_steps=block, **OPTIONS)
    late = int(model.count) - 21
    assert [f"{late} more steps" in message for message in warned] == [True] * (late > 0)
    assert block is None or late == 0


DRAWS = {
    "numpy": lambda: np.random.randint(1000),
    "python": lambda: random.randrange(1000),
}
if BACKEND == "tensorflow":
    DRAWS["tensorflow"] = lambda: int(library.random.uniform((), 0, 1000, "int32"))


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("module", DRAWS)
def test_a_source_and_a_hook_take_turns_at_a_global_generator(module, hook):
    draw, model = DRAWS[module], Tape()
    model.fit_custom(counting(9), verbose=0)
    callback = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: draw()})
    keras.utils.set_random_seed(0)
    with user_warnings() as warned:
        batches = (numbered(draw()) for _ in itertools.count())
        model.rewind().fit_custom(batches, max_steps=50, callbacks=[callback], verbose=0)
    keras.utils.set_random_seed(0)
    numbers = [draw() for _ in range(100)]
    assert (model.trained(), warned) == (numbers[hook.endswith("begin") :: 2], [])


def test_so_do_a_source_and_an_eager_step():
    class Drawing(Tape):
        def step(self, data):
            np.random.randint(1000)
            return super().step(data)

    model = Drawing()
    np.random.seed(0)
    model.fit_custom((numbered(np.random.randint(1000)) for _ in range(30)), **EAGER)
    assert model.trained() == np.random.RandomState(0).randint(1000, size=60)[::2].tolist()


def test_they_take_turns_also_if_the_hook_begins_late():
    model, hook = Tape(), after_step(lambda batch: batch > 5 and np.random.randint(1000))
    np.random.seed(0)
    batches = (numbered(np.random.randint(1000)) for _ in range(12))
    model.fit_custom(batches, callbacks=[hook], verbose=0)
    numbers = np.random.RandomState(0).randint(1000, size=17).tolist()
    assert model.trained() == numbers[:7] + numbers[8::2]


@only_on("tensorflow", "jax")  # PyTorch runs Python at each step.
def test_a_source_is_read_ahead_of_an_async_safe_hook_whose_draws_leave_it_alone():
    drawn, leads, model = [], [], SlowTape()
    batches = (numbered(np.random.randint(1000)) for _ in counting(9, drawn))
    hook = after_step(lambda batch: leads.append(len(drawn) - batch - 1) or np.random.random())
    hook.async_safe = True
    np.random.seed(0)
    model.fit_custom(batches, callbacks=[hook], verbose=0)
    assert model.trained() == np.random.RandomState(0).randint(1000, size=9).tolist()
    assert max(leads) > 0
