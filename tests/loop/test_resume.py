"""Stopped runs beside unbroken ones, at zero tolerance."""

import json
import shutil
import time
from importlib.util import find_spec

import keras
import numpy as np
import pytest
import runs
from helpers import (
    BACKEND,
    BLOCKWISE,
    EAGER,
    Calls,
    Crash,
    Kill,
    SlowTape,
    Tape,
    after_step,
    assert_close,
    constant_model,
    counting,
    numbered,
    only_on,
    raising,
    regression,
    run_python,
    saved_step,
    saved_steps,
    saves,
    scalars,
    seed_everything,
    targets,
    two_layers,
    user_warnings,
)
from runs import Interrupter

from kerasloop import Checkpoint

X, Y = regression(20)


def crash_at(epoch):
    return raising(Crash, epoch + 1, "on_epoch_begin")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with user_warnings() as warned:
        result = runs.everything(tmp_path_factory.mktemp("unbroken"))
    assert warned == []
    rates = result["history"]["learning_rate_head"]
    assert result["epochs"] == [0, 1, 2, 3]
    assert rates[-1] < 0.5 * rates[0]
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at", "hook"),
    [(step, "on_train_batch_end") for step in range(1, 13)]
    + [
        (1, "on_test_batch_end"),
        (5, "on_test_batch_end"),
        (4, "on_test_begin"),
        (2, "on_epoch_end"),
    ],
)
def test_a_run_with_everything_on_resumes_from_any_step(unbroken, tmp_path, at, hook):
    with pytest.raises(KeyboardInterrupt):
        runs.everything(tmp_path, extra=[Interrupter(at, hook)])
    calls = Calls()
    assert runs.everything(tmp_path, extra=[calls]) == unbroken
    done = {"on_train_batch_end": at, "on_epoch_end": 6}.get(hook, 3 if at == 1 else 6)
    assert len(calls.of("train_batch_end")) == 12 - done


def test_a_finished_run_trains_nothing_and_gives_the_same(unbroken, tmp_path):
    assert runs.everything(tmp_path, epochs=2)["epochs"] == [0, 1]
    assert runs.everything(tmp_path) == unbroken
    calls = Calls()
    assert runs.everything(tmp_path, extra=[calls], epochs=99) == unbroken
    assert [name for name, _, _ in calls.calls] == ["train_begin", "train_end"]


def for_this_backend(labels):
    """Puts the backend's own engine in the place of TensorFlow's, which has the most."""
    if BACKEND == "tensorflow":
        names = labels.split()
    else:
        names = [f"{label.split('.')[0]}.auto" for label in labels.split() if "gan" not in label]
    needs = {"pipeline": "tensorflow", "loader": "torch"}
    return [name for name in dict.fromkeys(names) if find_spec(needs.get(name.split(".")[0], "os"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "labels"),
    [
        (
            5,
            "arrays.xla pipeline.graph global-generator.graph stateful.graph grain.xla updates.xla",
        ),
        (
            11,
            "arrays.graph pipeline.xla generator.xla pydataset.graph grain.graph varying.auto",
        ),
        (8, "generator.graph pydataset.xla stateful.xla gan.xla loader.xla zipped.graph"),
        (19, "global-generator.xla recurrent.xla recurrent.graph gan.graph loader.graph"),
    ],
)
def test_each_source_resumes_in_a_new_process(tmp_path, stop, labels):
    labels, expected = for_this_backend(labels), {}
    for label in labels:
        # The unbroken run leaves what a crash at `stop` would, which saves tracing it all again.
        def copy(label=label):
            while stop not in Checkpoint(tmp_path / "unbroken" / label).steps():
                time.sleep(0.01)  # It is written in the background.
            newest = saves(tmp_path / "unbroken" / label)[-1]
            marker = shutil.ignore_patterns("unfinished")  # The writer is about to remove it.
            shutil.copytree(newest, tmp_path / label / newest.name, ignore=marker)

        checkpoint = Checkpoint(tmp_path / "unbroken" / label, every_steps=stop)
        expected[label] = runs.run(*label.split("."), checkpoint, [runs.Before(stop + 1, copy)])
    run_python(runs.__file__, tmp_path, 0, *labels)
    for label in labels:
        result = json.loads((tmp_path / f"{label}.json").read_text())
        assert result.pop("steps") == 24 - stop
        assert result == expected[label], label


@pytest.mark.slow
def test_a_run_that_is_stopped_several_times(tmp_path):
    labels = for_this_backend("arrays.xla global-generator.graph loader.xla zipped.xla")
    for label in labels:
        with pytest.raises(KeyboardInterrupt):
            runs.run(*label.split("."), tmp_path / label, [Interrupter(5)])
    run_python(runs.__file__, tmp_path, 11, *labels)  # Stops at the last step of an epoch.
    for label in labels:
        assert runs.run(*label.split("."), tmp_path / label) == runs.run(*label.split("."), None)
    assert not list(tmp_path.glob("*.json"))


def test_a_crash_goes_back_to_the_last_interval(tmp_path):
    def train(model, *callbacks):
        options = {"checkpoint": Checkpoint(tmp_path, every_steps=2), "callbacks": callbacks}
        model.fit_custom(X, Y, 2, **options, **EAGER)
        return model

    with pytest.raises(Kill):
        train(two_layers(optimizer="adam"), raising(Kill, 7))
    calls = Calls()
    model = train(two_layers(optimizer="adam", seed=5), calls)
    assert [name for name, _, _ in calls.calls[:2]] == ["train_begin", "epoch_begin"]
    assert [index for index, _ in calls.of("train_batch_end")] == [6, 7, 8, 9]
    straight = two_layers(optimizer="adam")
    straight.fit_custom(X, Y, 2, **EAGER)
    assert int(model.optimizer.iterations) == 10
    assert_close(model, straight, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", BLOCKWISE)
def test_a_save_cuts_a_long_block_and_a_resume_goes_on_from_there(tmp_path, engine):
    class BlockEnds(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            ends.add(int(self.model.optimizer.iterations))

    def train(checkpoint):
        keras.utils.set_random_seed(0)
        model = runs.network()
        model.compile("adam", "mse", metrics=["mae"])
        ends.clear()
        options = {"callbacks": [BlockEnds()], "checkpoint": checkpoint, "engine": engine}
        return runs.outcome(model, model.fit_custom(*regression(1200), 2, verbose=0, **options))

    ends = set()
    unbroken = train(None)
    assert train(Checkpoint(tmp_path, every_steps=137, keep=9)) == unbroken
    assert ends >= {137, 274, 411, 548}
    assert len(ends) < 200
    for later in sorted(tmp_path.glob("kerasloop-0*"))[2:]:
        shutil.rmtree(later)
    assert train(tmp_path) == unbroken
    assert min(ends) > 274
    assert len(ends) < 150


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_numpys_global_generator_may_be_of_any_kind(tmp_path, bits):
    def train(epochs, folder):
        np.random.set_bit_generator(bits(0))
        model, noise = Tape(), lambda: (np.random.random((2, 1)) * 999 for _ in range(3))
        options = {"epochs": epochs, "validation_data": noise, "checkpoint": folder, **EAGER}
        return model.fit_custom(noise, **options).history, model.trained(), np.random.random()

    train(1, tmp_path)
    assert train(2, tmp_path) == train(2, None)


def test_a_source_with_state_may_share_a_generator_with_an_epoch_callback(tmp_path):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        model, hook = two_layers(), keras.callbacks.Callback()
        hook.on_epoch_end = lambda *_: np.random.random()
        options = {"epochs": epochs, "callbacks": [hook], "checkpoint": folder, **EAGER}
        return model.fit_custom(runs.Stateful(), steps_per_epoch=3, **options).history

    train(1, tmp_path)
    assert train(2, tmp_path) == train(2, None)


def test_so_may_one_that_is_replayed(tmp_path):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        model, hook = Tape(), keras.callbacks.Callback()
        hook.on_epoch_end = lambda *_: np.random.random()
        options = {"epochs": epochs, "callbacks": [hook], "checkpoint": folder, **EAGER}
        with user_warnings() as warned:
            model.fit_custom(lambda: map(numbered, np.random.permutation(99)[:3]), **options)
        return model.trained(), warned

    train(2, tmp_path)
    assert train(4, tmp_path) == train(4, None)


class Drawing(runs.Stateful):
    def __next__(self):
        x, y = super().__next__()
        return x, y + keras.ops.convert_to_numpy(keras.random.normal((4, 1)))


class Varying(runs.Stateful):
    def __next__(self):
        rows = self.rng.integers(1, 30)
        return self.rng.normal(size=(rows, 3)), np.ones((rows, 1))


@pytest.mark.parametrize("make", [Drawing, Varying])
def test_a_source_with_state_may_draw_from_keras_or_vary_in_rows(tmp_path, make):
    def train(epochs, folder, seed=0):
        seed_everything()
        source = make()
        source.rng = np.random.default_rng(seed)
        model, options = two_layers(), {"epochs": epochs, "checkpoint": folder, **EAGER}
        with user_warnings() as warned:
            return model.fit_custom(source, steps_per_epoch=3, **options).history, warned

    train(1, tmp_path)
    assert train(2, tmp_path, seed=1) == train(2, None)


def losses_by_epoch(*losses):
    return {"validation_data": (targets(loss**0.5) for loss in losses), "validation_steps": 1}


def test_the_best_file_survives_a_crash(tmp_path):
    def train(*callbacks):
        best = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
        options = {"epochs": 3, "callbacks": [best, *callbacks], "checkpoint": tmp_path}
        return constant_model().fit_custom(
            *targets(0), **losses_by_epoch(1, 5, 4), **options, **EAGER
        )

    with pytest.raises(Crash):
        train(crash_at(2))
    assert_close(train().history["val_loss"], [1, 5, 4])
    assert saved_steps(tmp_path / "best.keras") == 1


def test_patience_and_the_best_weights_survive_a_crash(tmp_path):
    def train(*callbacks):
        stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        options = {"epochs": 9, "callbacks": [stopper, *callbacks], "checkpoint": tmp_path}
        sets = {"validation_data": map(numbered, [1] + [2] * 8), "validation_steps": 1}
        model = Tape()
        return model, model.fit_custom(counting(), steps_per_epoch=1, **sets, **options, **EAGER)

    with pytest.raises(Crash):
        train(crash_at(3))
    model, history = train()
    assert (history.epoch, model.trained()) == ([0, 1, 2, 3], [0])


@pytest.mark.parametrize("on_epoch", [False, True])
def test_closing_changes_come_after_the_save(tmp_path, on_epoch):
    def train(folder, epochs, *callbacks):
        model = two_layers(optimizer=keras.optimizers.SGD(0.1, use_ema=True))
        callbacks = [keras.callbacks.SwapEMAWeights(on_epoch), *callbacks]
        history = model.fit_custom(
            X, Y, 8, epochs, callbacks=callbacks, validation_data=(X, Y), checkpoint=folder, **EAGER
        )
        return runs.outcome(model, history)

    assert train(tmp_path, 1) == train(tmp_path, 1) == train(None, 1)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, 3, Interrupter(2, "on_test_batch_end"))
    assert train(tmp_path, 3) == train(None, 3)


def test_step_counters_and_a_users_callback_state_go_on(tmp_path):
    pytest.importorskip("tensorflow")

    class Counter(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.state = {"steps": 0, "tests": 0, "epochs": ()}

        def on_epoch_begin(self, epoch, logs=None):
            self.state["epochs"] += (epoch,)

        def on_train_batch_end(self, batch, logs=None):
            self.state["steps"] += 1

        def on_test_begin(self, logs=None):
            self.state["tests"] += 1

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def train(*callbacks, in_validation=False):
        path, counter = tmp_path / "by-step/{epoch}-{batch}.weights.h5", Counter()
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=4)
        board = keras.callbacks.TensorBoard(tmp_path, update_freq=4, write_graph=False)
        options = {"validation_data": X, "checkpoint": tmp_path, "initial_epoch": 1, "epochs": 3}
        callbacks = [saver, board, counter, *callbacks]
        try:
            Tape().fit_custom(
                counting(), steps_per_epoch=5, callbacks=callbacks, **options, **EAGER
            )
        except KeyboardInterrupt:
            # As in `fit`, its writers are still TensorFlow's default, and would fail later tests.
            if in_validation:
                board.on_test_end({})
            board.on_train_end()
        return counter.state

    train(Interrupter(3))
    train(Interrupter(1, "on_test_batch_end"), in_validation=True)
    assert train() == {"steps": 10, "tests": 2, "epochs": (1, 2)}
    names = sorted(path.name for path in (tmp_path / "by-step").iterdir())
    assert names == ["2-4.weights.h5", "3-3.weights.h5"]
    assert scalars(tmp_path / "train")["batch_loss"] == {4: 3, 8: 7}


def test_max_steps_counts_the_steps_before_a_resume(tmp_path, capsys):
    for budget, epochs in [(6, [4, 6]), (6, [4, 6]), (11, [4, 8, 11])]:
        model = Tape()
        history = model.fit_custom(
            counting(), steps_per_epoch=4, max_steps=budget, checkpoint=tmp_path
        )
        assert (model.trained(), history.history["steps"]) == (list(range(budget)), epochs)
    output = capsys.readouterr().out
    assert output.count("The checkpointed run is finished") == 1
    assert "Reading 6 batches of the training data again" in output


@pytest.mark.parametrize("same_iterator", [False, True])
def test_max_time_pauses_without_closing_the_epoch(tmp_path, same_iterator):
    model, batches, calls = Tape(), counting(), 0
    options = {"steps_per_epoch": 5, "epochs": 2, "max_time": 1e-9, "checkpoint": tmp_path}
    with user_warnings() as warned:
        while int(model.count) < 10:
            model, batches = (model, batches) if same_iterator else (Tape(), counting())
            history = model.fit_custom(batches, **options, **EAGER)
            calls += 1
    assert (calls, model.trained(), warned) == (10, list(range(10)), [])
    assert history.history["steps"] == [5, 10]


def test_every_seconds(tmp_path, clock):
    options = {"steps_per_epoch": 9, "checkpoint": Checkpoint(tmp_path, every_seconds=50), **EAGER}
    callbacks = [after_step(lambda _: clock.sleep(20)), raising(Kill, 8)]
    with pytest.raises(Kill):
        Tape().fit_custom(counting(), callbacks=callbacks, **options)
    calls = Calls()
    Tape().fit_custom(counting(), callbacks=[calls], **options)
    assert calls.of("train_batch_end")[0][0] == 6


def late_interrupter(at):
    """Unlike any other batch hook, it lets the source be read ahead."""
    interrupter = Interrupter(at)
    interrupter.async_safe = True
    return interrupter


@only_on("tensorflow", "jax")  # On PyTorch no source is read ahead.
def test_a_source_with_state_is_saved_at_the_last_trained_batch_and_not_replayed(tmp_path):
    options = {"steps_per_epoch": 30, "checkpoint": tmp_path, "max_block_steps": 2, "verbose": 0}
    first, second = runs.Stateful(), runs.Stateful()
    with pytest.raises(KeyboardInterrupt):
        SlowTape().fit_custom(first, callbacks=[late_interrupter(20)], **options)
    step = saved_step(tmp_path)
    SlowTape().fit_custom(second, **options)
    assert first.drawn > step >= 20
    assert (second.position, second.drawn) == (30, 31 - step)  # One shows the step its shapes.


def test_other_batches_get_one_warning(tmp_path):
    options = {"steps_per_epoch": 2, "verbose": 0}
    with user_warnings() as warned:
        for epochs in (1, 2):
            unseeded = runs.noisy_batches(np.random.default_rng().normal)
            Tape().fit_custom(unseeded, epochs=epochs, checkpoint=tmp_path / "b", **options)
    assert len(warned) == 1
    assert "the training data did not give the same batches" in warned[0]


@only_on("tensorflow", "jax")
def test_another_engine_gets_a_warning(tmp_path):
    options = {"steps_per_epoch": 2, "verbose": 0}
    with pytest.warns(UserWarning, match="began on the xla engine"):
        unseeded = runs.Stateful()
        for epochs, engine in [(1, "xla"), (2, "eager")]:
            Tape().fit_custom(
                unseeded, epochs=epochs, checkpoint=tmp_path / "c", engine=engine, **options
            )


@only_on("tensorflow", "jax")
def test_a_source_whose_state_is_not_enough_gets_a_warning(tmp_path):
    class Forgetful(runs.Stateful):
        def load_state_dict(self, state):
            self.position = state["position"]

    options = {"steps_per_epoch": 9, "checkpoint": tmp_path, "max_block_steps": 2, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        SlowTape().fit_custom(Forgetful(), callbacks=[late_interrupter(2)], **options)
    with pytest.warns(UserWarning, match="did not go on with the same batch"):
        SlowTape().fit_custom(Forgetful(), **options)


def test_a_change_that_a_callback_makes_to_a_source_with_state_is_saved(tmp_path):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        model, held_out = two_layers(), runs.Stateful()
        peek = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: held_out.rng.random())
        options = {"validation_data": held_out, "validation_steps": 2, "checkpoint": folder}
        return model.fit_custom(X, Y, epochs=epochs, callbacks=[peek], **options, **EAGER).history

    train(1, tmp_path)
    assert train(2, tmp_path) == train(2, None)
