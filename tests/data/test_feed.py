"""Which batches are trained on, and when they are drawn."""

import functools
import itertools
import threading
import traceback
import warnings

import keras
import numpy as np
import pytest
from helpers import (
    ENGINES,
    Calls,
    Listed,
    SlowTape,
    Tape,
    after_step,
    call_in_step,
    constant_model,
    counting,
    epoch_lengths,
    numbered,
    only_on,
    targets,
    user_warnings,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from sources import ONE_SHOT, SOURCES, Numbered, StopAt, arrays

import kerasloop

_shared_tape = functools.cache(Tape)


@pytest.fixture
def tape():
    return _shared_tape().rewind()


def reference(length, restarts, steps_per_epoch, epochs, last_step):
    """Returns the batches of each epoch."""
    stream = itertools.cycle(range(length)) if restarts else iter(range(length))
    stream = itertools.islice(stream, last_step)
    found = [list(itertools.islice(stream, steps_per_epoch or length)) for _ in range(epochs)]
    return [epoch for epoch in found if epoch]


@pytest.mark.slow
@settings(max_examples=300)
@given(
    kind=st.sampled_from(sorted(SOURCES)),
    length=st.integers(1, 30),
    steps_per_epoch=st.none() | st.integers(1, 35),
    epochs=st.none() | st.integers(1, 4),
    max_steps=st.none() | st.integers(1, 70),
    max_time=st.sampled_from([None, 3600]),
    block=st.none() | st.integers(1, 9),
    stop_at=st.none() | st.integers(1, 50),
    stride=st.sampled_from([1, 1, 3]),
)
def test_the_trained_batches_match_a_plain_reference(
    kind, length, steps_per_epoch, epochs, max_steps, max_time, block, stop_at, stride
):
    model = _shared_tape().rewind()
    epochs = epochs or (None if max_steps or not max_time else 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The training data ran out")
        model.steps_per_execution = 1 if stop_at else stride
        history = model.fit_custom(
            SOURCES[kind](length),
            batch_size=2,
            shuffle=False,
            verbose=0,
            steps_per_epoch=steps_per_epoch,
            epochs=epochs,
            max_steps=max_steps,
            max_time=max_time,
            max_block_steps=block,
            callbacks=[StopAt(stop_at)] if stop_at else None,
        )
        model.steps_per_execution = 1
    last_step = min(filter(None, (max_steps, stop_at)), default=None)
    epochs = epochs or max_steps or 1
    expected = reference(length, kind not in ONE_SHOT, steps_per_epoch, epochs, last_step)
    assert model.trained() == [batch for epoch in expected for batch in epoch]
    assert epoch_lengths(history) == list(map(len, expected))


@pytest.mark.parametrize("kind", sorted(set(SOURCES) - set(ONE_SHOT)))
@pytest.mark.parametrize("steps", [4, 10])
def test_epochs_of_fixed_length_wrap_round(tape, kind, steps):
    options = {"batch_size": 2, "epochs": 4, "shuffle": False, "verbose": 0}
    with user_warnings() as warned:
        history = tape.fit_custom(SOURCES[kind](10), steps_per_epoch=steps, **options)
    assert (epoch_lengths(history), warned) == ([steps] * 4, [])
    assert tape.trained() == [step % 10 for step in range(4 * steps)]


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_source_that_cannot_restart_ends_training_with_one_warning(tape, steps, wrapped):
    batches, calls = counting(5), Calls()
    source = (lambda: batches) if wrapped else batches
    with user_warnings() as warned:
        history = tape.fit_custom(
            source, epochs=3, steps_per_epoch=steps, callbacks=calls, verbose=0
        )
    assert (history.epoch, tape.trained()) == ([0], [0, 1, 2, 3, 4])
    assert len(calls.of("epoch_end")) == len(calls.of("train_end")) == len(warned) == 1
    assert "ran out after 5 steps" in warned[0]


def test_a_last_epoch_that_is_cut_short_is_warned_of_too(tape):
    with pytest.warns(UserWarning, match="ran out after 5 steps"):
        history = tape.fit_custom(counting(5), steps_per_epoch=3, epochs=2, verbose=0)
    assert epoch_lengths(history) == [3, 2]


def test_a_generator_that_lasts_as_planned_gives_no_warning(tape):
    with user_warnings() as warned:
        tape.fit_custom(counting(5), verbose=0)
    assert warned == []


def test_two_calls_draw_just_what_they_use(tape):
    drawn = []
    batches = counting(drawn=drawn)
    tape.fit_custom(batches, steps_per_epoch=3, verbose=0)
    tape.fit_custom(batches, max_steps=3, verbose=0)
    assert tape.trained() == drawn == [0, 1, 2, 3, 4, 5]


def test_batches_read_ahead_of_an_early_stop_go_to_the_next_call(tape):
    batches = map(numbered, range(40))
    for stop_at in (3, 2):
        tape.fit_custom(batches, callbacks=[StopAt(stop_at)], verbose=0)
    tape.fit_custom(batches, steps_per_epoch=2, verbose=0)
    tape.fit_custom(batches, verbose=0)
    assert tape.trained() == list(range(40))


@only_on("tensorflow", "jax")  # On PyTorch no source is read ahead.
@pytest.mark.parametrize("make", [iter, lambda batches: map(tuple, batches)])
def test_each_iterator_keeps_its_own_for_any_model(make):
    drawn, models = [], [SlowTape(), SlowTape()]
    first, second = make(counting(12, drawn)), make(counting(12))
    stop = after_step(lambda batch: setattr(models[0], "stop_training", batch >= 2))
    stop.async_safe = True
    with user_warnings():  # The stop may come a step late.
        for batches in (first, second):
            models[0].fit_custom(batches, callbacks=[stop], max_block_steps=2, verbose=0)
    before = models[0].trained()[: models[0].trained().index(0, 1)]
    assert len(drawn) > len(before)
    models[1].fit_custom(first, verbose=0)
    assert before + models[1].trained() == list(range(12))


@only_on("tensorflow", "torch")  # JAX takes any label.
@pytest.mark.parametrize("engine", ENGINES)
def test_the_next_call_begins_after_the_batch_at_which_a_step_failed(engine):
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,)), layers.Dense(2, "softmax")]))
    model.compile("sgd", "sparse_categorical_crossentropy")
    batches = ((np.ones((1, 1)), np.array([9 * (index == 30)])) for index in range(50))
    with pytest.raises(Exception, match="Raised at batch 30 of"):
        model.fit_custom(batches, engine=engine, verbose=0)
    model.optimizer.iterations.assign(0)
    model.fit_custom(batches, engine=engine, verbose=0)
    assert int(model.optimizer.iterations) == 19


def test_building_the_model_loses_no_batch():
    model, drawn = kerasloop.mix_in(keras.Sequential([layers.Dense(1)])), []
    model.compile("sgd", "mse")
    model.fit_custom(counting(drawn=drawn), max_steps=3, verbose=0, engine="eager")
    assert (drawn, int(model.optimizer.iterations)) == ([0, 1, 2], 3)


def test_a_source_may_reuse_its_arrays(tape):
    def in_place():
        batch = numbered(0)
        for index in range(50):
            batch[0][:] = index
            yield batch

    tape.fit_custom(in_place(), verbose=0)
    assert tape.trained() == list(range(50))


def test_a_source_sees_what_an_epoch_callback_did(tape):
    level = [None]
    set_level = keras.callbacks.LambdaCallback(on_epoch_begin=lambda e, _: level.__setitem__(0, e))
    batches = (numbered(level[0]) for _ in itertools.count())
    tape.fit_custom(batches, steps_per_epoch=20, epochs=3, callbacks=[set_level], verbose=0)
    assert tape.trained() == [0] * 20 + [1] * 20 + [2] * 20


def test_blocks_of_one_step_let_a_source_depend_on_the_model_and_on_batch_hooks(tape):
    begun = []
    batches = (numbered(100 * int(tape.count) + len(begun)) for _ in itertools.count())
    note = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda b, logs: begun.append(b))
    tape.fit_custom(batches, max_steps=9, max_block_steps=1, callbacks=[note], verbose=0)
    assert tape.trained() == [101 * step + 1 for step in range(9)]


@only_on("tensorflow")  # The others queue their steps on the device, from that thread.
def test_the_source_is_read_on_the_calling_thread_while_steps_run():
    reading, threads, overlapped = threading.Event(), set(), []

    class Waiting(Tape):
        def step(self, data):
            def wait():
                reading.clear()
                overlapped.append(reading.wait(0.5))

            call_in_step(wait)
            return super().step(data)

    def slow():
        for index in range(6):
            threading.Event().wait(0.11)
            threads.add(threading.current_thread())
            reading.set()
            yield numbered(index)

    Waiting().fit_custom(slow(), verbose=0)
    assert any(overlapped)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("source", [arrays, Numbered])
def test_each_pass_has_a_new_order_that_the_seed_fixes(tape, source):
    def orders(seed):
        keras.utils.set_random_seed(seed)
        data = source(8) if source is Numbered else np.arange(8.0)[:, None]
        tape.rewind().fit_custom(data, batch_size=1, epochs=3, verbose=0)
        return [tuple(tape.trained()[start : start + 8]) for start in (0, 8, 16)]

    first, second = orders(1), orders(2)
    assert first == orders(1)
    assert len({*first, *second}) == 6
    assert all(sorted(order) == list(range(8)) for order in first + second)


def test_shuffle_batch_keeps_rows_in_their_batch_and_gives_the_batches_a_new_order():
    class Spans(Tape):
        def step(self, data):
            is_one_chunk = keras.ops.all(data[0] // 10 == data // 10)
            return super().step(keras.ops.where(is_one_chunk, data, -1.0))

    tape = Spans()
    tape.fit_custom(np.arange(83.0)[:, None], batch_size=10, shuffle="batch", epochs=3, verbose=0)
    orders = {tuple(first // 10 for first in tape.trained()[at : at + 9]) for at in (0, 9, 18)}
    assert [sorted(order) for order in orders] == [list(range(9))] * 3
    assert len({first % 10 for first in tape.trained()}) > 1


def test_a_pass_may_change_its_length(tape):
    class Growing(Numbered):
        def on_epoch_end(self):
            self.length += 1

    lengths = iter([2, 5, 1])
    options = {"epochs": 3, "verbose": 0}
    assert epoch_lengths(tape.fit_custom(lambda: counting(next(lengths)), **options)) == [2, 5, 1]
    assert epoch_lengths(tape.rewind().fit_custom(Growing(2), **options)) == [2, 3, 4]


@pytest.mark.parametrize(("steps", "passes"), [(None, 3), (2, 1), (12, 6)])
def test_the_hooks_of_a_source_fire_once_a_pass_and_after_its_last_step(tape, steps, passes):
    class Watching(Numbered):
        def on_epoch_end(self):
            self.events.append(int(tape.count))

    training, validation = Watching(6), Numbered(2)
    tape.fit_custom(
        training, steps_per_epoch=steps, epochs=3, validation_data=validation, verbose=0
    )
    assert training.events == [e for done in range(passes) for e in ("begin", 6 * done + 6)]
    assert validation.events == ["begin", "end"] * 3


def test_an_empty_batch_is_skipped(tape):
    tape.fit_custom(iter([numbered(0), numbered(1), numbered(9, rows=0), numbered(2)]), verbose=0)
    assert tape.trained() == [0, 1, 2]


def test_endless_empty_batches_are_refused(tape):
    with pytest.raises(ValueError, match="1000 batches in a row that have no rows"):
        tape.fit_custom(itertools.repeat(numbered(0, rows=0)), max_time=1, verbose=0)


def test_a_graph_without_edges_is_no_empty_batch():
    class Silent(kerasloop.CustomFitModel, keras.Model):
        def build(self, _):
            self.w = self.add_weight((1, 1), "zeros")

        def call(self, graph):
            return self.w * keras.ops.sum(graph["nodes"])

    graphs = [{"nodes": np.ones((3, 1)), "edges": np.ones((n, 2))} for n in (2, 3, 0)]
    data = Listed([(x, np.full((1, 1), y)) for x, y in zip(graphs, [1.0, 1.0, 4.0], strict=True)])
    model = Silent()
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
    history = model.fit_custom(data, shuffle=False, verbose=0)
    assert (int(model.optimizer.iterations), history.history["mae"]) == (3, [2])


class Sampler:
    """Notes its epochs, and does not know its length."""

    def __init__(self, items):
        self.items, self.epochs = items, []

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        raise ValueError("The length is not known.")

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


@pytest.mark.parametrize("argument", ["sampler", "batch_sampler"])
def test_a_loaders_sampler_is_told_the_epoch(tape, tmp_path, argument):
    def train(**options):
        sampler = Sampler([0, 1] if argument == "sampler" else [[0], [1]])
        loader = torch.utils.data.DataLoader(torch.ones(2, 1), **{argument: sampler})
        history = tape.fit_custom(loader, checkpoint=tmp_path, verbose=0, **options)
        return sampler.epochs, history.params["steps"]

    torch = pytest.importorskip("torch")
    assert train(initial_epoch=2, epochs=4) == ([2, 3], None)
    assert train(epochs=5)[0] == [2, 3, 4]


def test_steps_per_execution_never_overruns_the_epoch():
    model, calls = Tape(steps_per_execution=4), Calls()
    model.fit_custom(counting(), steps_per_epoch=5, epochs=2, callbacks=[calls], verbose=0)
    assert model.trained() == list(range(10))
    assert [index for index, _ in calls.of("train_batch_begin")] == [0, 4, 0, 4]
    assert [(i, logs["steps"]) for i, logs in calls.of("train_batch_end")[:2]] == [(3, 4), (4, 5)]


def test_class_weights_work_for_every_source():
    model = constant_model()
    model.compile(keras.optimizers.SGD(0.0), lambda y, y_pred: y_pred[:, 0] + 1)
    x, y = targets(0, 1)
    one_hot = np.eye(2, dtype="float32")
    for source in (
        iter([(x, y)]),
        lambda: [(x, y[:, 0])],
        iter([(x, keras.ops.convert_to_tensor(one_hot))]),
    ):
        history = model.fit_custom(source, class_weight={0: 1, 1: 3}, verbose=0, engine="eager")
        assert history.history["loss"] == [2]
    with pytest.raises(ValueError, match="`class_weight` needs batches"):
        model.fit_custom(iter([(x, y, y)]), class_weight={0: 1}, verbose=0)


class Broken(Exception):
    pass


def breaking(good):
    yield from counting(good)
    raise Broken("the disk is gone")


class BreakingDataset(Numbered):
    def __getitem__(self, index):
        if index == 37:
            raise Broken("the disk is gone")
        return numbered(index)


@pytest.mark.parametrize(
    "make",
    [
        lambda: breaking(37),
        lambda: BreakingDataset(50),
        lambda: BreakingDataset(50, workers=2),
        lambda: BreakingDataset(50, workers=2, use_multiprocessing=True),
    ],
)
def test_an_error_in_the_source_comes_as_itself_after_the_batches_before_it(tape, make):
    with pytest.raises(Broken, match="batch 37 of the training data") as caught:
        tape.fit_custom(make(), steps_per_epoch=30, epochs=2, shuffle=False, verbose=0)
    assert 'raise Broken("the disk is gone")' in "".join(traceback.format_exception(caught.value))
    assert tape.trained() == list(range(37))
    assert tape.history.epoch == [0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((numbered(0)[0], np.zeros((1, 1))), r"batch 3 of {} has 2 rows of inputs and \[1\]"),
        (([[1], [2, 3]], [0, 0]), "Cannot read batch 3 of {}"),
    ],
)
def test_a_bad_batch_is_named_with_its_set(bad, message):
    model, options = constant_model(), {"verbose": 0, "engine": "eager"}
    with pytest.raises(ValueError, match=message.format("the training data")):
        model.fit_custom(iter([*counting(3), bad]), steps_per_epoch=2, epochs=2, **options)
    assert (int(model.optimizer.iterations), model.history.epoch) == (3, [0])
    sets = {"fine": targets(1), "odd": lambda: [*counting(3), bad]}
    with pytest.raises(ValueError, match=message.format("the validation set 'odd'")):
        model.fit_custom(*targets(1), validation_data=sets, **options)
    with pytest.raises(ValueError, match="the validation set 'none': it is empty"):
        model.fit_custom(*targets(1), validation_data={"none": lambda: []}, **options)
    assert model.fit_custom(*targets(2), **options).history["loss"] == [4]


def test_an_error_in_a_callback_leaves_the_model_and_history_usable(tape):
    def fail(batch):
        if int(tape.count) == 7:
            raise Broken

    source = Numbered(5, workers=2)
    with pytest.raises(Broken):
        tape.fit_custom(source, epochs=3, callbacks=[after_step(fail)], shuffle=False, verbose=0)
    assert tape.history.epoch == [0]
    tape.fit_custom(source, shuffle=False, verbose=0)
    assert tape.trained() == [0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3, 4]
