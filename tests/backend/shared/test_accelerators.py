"""The device does not wait for the host. Events set the order here, and no clock does."""

import itertools
import sys
import threading
import types

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    Crash,
    Tape,
    after_step,
    assert_close,
    call_in_step,
    counting,
    numbered,
    only_on,
    regression,
    saved_step,
    saved_steps,
    two_layers,
    user_warnings,
)
from keras import ops

import kerasloop
from kerasloop import backend
from kerasloop.runners import runner_class

library = sys.modules[BACKEND]
X, Y = regression(48)
ONE_BY_ONE = {"max_block_steps": 1, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    """JAX queues its work anywhere. TensorFlow is told of a GPU, and torch needs a simulation."""
    monkeypatch.setattr("kerasloop.loop.steps._WORTH_OVERLAP_SECONDS", 0)
    if BACKEND == "tensorflow":
        found = [types.SimpleNamespace(device_type="GPU")]
        monkeypatch.setattr(library.config, "get_visible_devices", lambda *_: found)
    elif BACKEND == "torch" and ops.zeros(()).is_cpu:
        pytest.skip("needs `-p simulation`")


def replace_jobs(monkeypatch, change):
    start, jobs = runner_class.start, []

    def changed(*arguments):
        jobs.append(start(*arguments))
        return change(len(jobs) - 1, jobs[-1])

    monkeypatch.setattr(runner_class, "start", changed)


@pytest.mark.parametrize("method", ["fit_custom", "evaluate_custom"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_next_block_is_launched_before_the_logs_of_this_one_come(
    monkeypatch, method, is_stream
):
    monkeypatch.setattr("kerasloop.data.batch.MAX_BLOCK_BYTES", 1)  # Each batch is large.
    launched, in_time = [threading.Event() for _ in range(6)], []

    def slow_logs(index, job):
        def result():
            in_time.append(index in (0, 5) or launched[index + 1].wait(20))  # The first is timed.
            return job.result()

        return job._replace(launch=lambda: (job.launch(), launched[index].set()), result=result)

    replace_jobs(monkeypatch, slow_logs)
    model = two_layers()
    data = (
        [((X[at : at + 8], Y[at : at + 8]) for at in range(0, 48, 8))] if is_stream else [X, Y, 8]
    )
    getattr(model, method)(*data, verbose=0)
    assert in_time == [True] * 6


@only_on("tensorflow", "jax")
def test_batches_are_read_and_staged_while_a_launch_blocks(monkeypatch):
    monkeypatch.setattr("kerasloop.data.batch.MAX_BLOCK_BYTES", 1)
    staged, stage, in_time = threading.Semaphore(0), runner_class.stage, []
    monkeypatch.setattr(runner_class, "stage", lambda *a: stage(*a) or staged.release())

    def blocking(index, job):
        def launch():
            in_time.append(index in (0, 5) or staged.acquire(timeout=20))
            job.launch()

        return job._replace(launch=launch)

    replace_jobs(monkeypatch, blocking)
    model = Tape()
    model.fit_custom(counting(), steps_per_epoch=6, verbose=0)
    assert (in_time, model.trained()) == ([True] * 6, list(range(6)))


@only_on("tensorflow", "jax")
def test_a_source_that_turns_to_the_model_waits_for_the_launch(monkeypatch):
    monkeypatch.setattr("kerasloop.data.batch.MAX_BLOCK_BYTES", 1)
    models, is_reading, seen = {"hidden": Tape()}, threading.Event(), []
    read = types.SimpleNamespace(count=lambda: int(models["hidden"].count))

    def late(index, job):
        return job._replace(launch=lambda: (index != 2 or is_reading.wait(20)) and job.launch())

    def batches():
        yield from counting(3)
        is_reading.set()
        seen.append(read.count())
        yield numbered(3)

    replace_jobs(monkeypatch, late)
    with pytest.warns(match="read ahead of its step"):
        models["hidden"].fit_custom(batches(), verbose=0)
    assert seen == [3]


@only_on("tensorflow")  # JAX may run the call before the launch returns, or after.
@pytest.mark.filterwarnings("ignore:One batch")
def test_a_step_may_call_keras_from_python_while_the_source_is_read(monkeypatch):
    monkeypatch.setattr("kerasloop.data.batch.MAX_BLOCK_BYTES", 1)
    is_reading, has_called, steps = threading.Event(), threading.Event(), itertools.count()

    weight = keras.Variable(0.0)

    def call_keras():
        if next(steps) == 1 and is_reading.wait(20):
            weight.value  # noqa: B018 (Keras looks for a scope.)
            has_called.set()

    class Calling(Tape):
        def step(self, data):
            call_in_step(call_keras)
            return super().step(data)

    def batches():
        yield from counting(2)
        is_reading.set()
        yield numbered(2 * has_called.wait(20))

    (model := Calling()).fit_custom(batches(), verbose=0)
    assert model.trained() == [0, 1, 2]


def test_late_logs_reach_the_record_the_warning_and_the_history():
    def train(*callbacks):
        y = np.where(np.arange(48)[:, None] == 21, np.nan, Y)
        with user_warnings() as warned:
            history = two_layers().fit_custom(
                X, y, 4, callbacks=callbacks, record_steps=True, **ONE_BY_ONE
            )
        return history, history.steps, warned

    late = train()
    assert "at batch 5 of epoch 1. That batch holds NaN in y" in late[2][0]
    assert_close(late, train(after_step(lambda _: None)), tolerance=0, equal_nan=True)


def test_a_callback_that_saves_every_few_steps_sees_the_model_at_those(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{batch}.keras", save_freq=5)
    two_layers().fit_custom(X, Y, 4, callbacks=[saver], **ONE_BY_ONE)
    assert {path.stem: saved_steps(path) for path in tmp_path.iterdir()} == {"5": 5, "10": 10}


def test_a_save_after_an_error_has_the_logs_of_the_block_that_ran_on(tmp_path):
    def batches(fails):
        for index in range(12):
            if fails and index == 7:
                raise Crash
            yield X[4 * index :][:4], Y[4 * index :][:4]

    def train(folder, fails=False):
        model, options = two_layers(), {"checkpoint": folder, "record_steps": True}
        history = model.fit_custom(batches(fails), **options, **ONE_BY_ONE)
        return model, history, history.steps

    with pytest.raises(Crash):
        train(tmp_path, fails=True)
    assert saved_step(tmp_path) == 7
    assert_close(train(tmp_path), train(None), tolerance=0)


@pytest.fixture
def sent(monkeypatch):
    """Gets the bytes of each batch, or column of batches, that goes to the device."""
    sizes, name = [], "device_put" if BACKEND == "jax" else "pad"
    send = getattr(library, name)

    def noting(array, *args, **kwargs):
        sizes.extend([array.nbytes] if isinstance(array, np.ndarray) else [])
        return send(array, *args, **kwargs)

    monkeypatch.setattr(library, name, noting)
    if BACKEND == "jax":
        monkeypatch.setattr(library, "default_backend", lambda: "gpu")
    return sizes


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("block", [1, None])
def test_only_the_batches_are_sent(sent, block):
    model = Tape()
    model.fit_custom(counting(11), max_block_steps=block, verbose=0)
    sent.clear()  # A first call also shows one batch to the trace.
    model.rewind().fit_custom(counting(11), max_block_steps=block, verbose=0)
    assert (sum(sent), model.trained()) == (11 * 2 * numbered(0)[0].nbytes, list(range(11)))


@only_on("jax")
def test_a_batch_that_is_on_the_device_does_not_pass_through_numpy(monkeypatch):
    for module in (backend, sys.modules["kerasloop.runners.jax"]):
        monkeypatch.setattr(module, "is_on_device", lambda x: isinstance(x, library.Array))
    batches = [tuple(map(ops.array, numbered(index))) for index in range(4)]
    put, given = library.device_put, []
    monkeypatch.setattr(
        library, "device_put", lambda x, *a, **k: given.append(x) or put(x, *a, **k)
    )
    model = Tape()
    model.fit_custom(iter(batches), verbose=0)
    assert model.trained() == list(range(4))
    assert set(map(id, given)) == {id(leaf) for batch in batches for leaf in batch}


STEPS = {
    "argmin": lambda x: ops.take(x, ops.argmin(x[:, 0] * keras.random.normal((), seed=1))[None], 0),
    "argsort": lambda x: ops.take(x, ops.argsort(x[:, 0]), 0),
    "top-k": lambda x: ops.take_along_axis(x, ops.top_k(x, 2)[1], 1),
}


@only_on("tensorflow")
@pytest.mark.parametrize("case", [*STEPS, "NaN", "lengths"])
def test_the_engine_is_xla_as_in_fit_where_a_cpu_would_take_the_graph(monkeypatch, case):
    def engine():
        shape = (None, 3) if case == "lengths" else (3,)
        stack = [keras.layers.Dense(3), keras.layers.Lambda(STEPS.get(case, ops.sin))]
        model = kerasloop.mix_in(keras.Sequential([keras.Input(shape), *stack]))
        model.compile("sgd", lambda y, y_pred: ops.mean(y_pred))
        x = {"NaN": X * np.nan, "lengths": X[:, None]}.get(case, X)
        with user_warnings():
            return model.fit_custom(iter([(x, Y)]), verbose=0).engine

    with_accelerator = engine()
    monkeypatch.undo()
    assert (with_accelerator, engine()) == ("xla", "graph")


@only_on("tensorflow")
def test_a_block_of_one_batch_is_staged(monkeypatch, sent):
    monkeypatch.setattr("kerasloop.data.batch.MAX_BLOCK_BYTES", 1)
    start, late = runner_class.start, []

    def noting(runner, *arguments):
        before = len(sent)
        job = start(runner, *arguments)
        late.append(len(sent) > before)
        return job

    monkeypatch.setattr(runner_class, "start", noting)
    two_layers().fit_custom(X, Y, 8, verbose=0)
    assert late == [True, True, False, False, False, False]


@only_on("tensorflow")
def test_a_block_is_filled_from_a_dataset_on_the_host(monkeypatch):
    from kerasloop.data import tfdata

    fill, places = tfdata._fill, set()
    monkeypatch.setattr(tfdata, "_fill", lambda *a: places.add(library.zeros(1).device) or fill(*a))
    with library.device("CPU:1"):  # In the place of a GPU.
        Tape().fit_custom(library.data.Dataset.range(40).batch(1), verbose=0)
    assert [place[-5:] for place in places] == ["CPU:0"]
