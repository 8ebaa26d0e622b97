"""What is saved when a run diverges or raises."""

import contextlib
import shutil

import keras
import numpy as np
import pytest
import runs
from helpers import (
    BLOCKWISE,
    EAGER,
    FIT_ENGINES,
    Calls,
    Crash,
    SlowTape,
    Tape,
    counting,
    needs_keras,
    numbered,
    only_on,
    raising,
    regression,
    saved_step,
    saves,
    two_layers,
    user_warnings,
)

builtin = keras.callbacks
X, Y = regression(12)


def with_rates(folder, jump, *callbacks, engine="eager"):
    model = two_layers(optimizer=keras.optimizers.SGD(0.05))
    rates = builtin.LearningRateScheduler(lambda epoch, _: jump if epoch >= 2 else 0.05)
    logger = builtin.CSVLogger(folder / "log.csv", append=True)
    options = {"callbacks": [rates, logger, *callbacks], "checkpoint": folder, "engine": engine}
    with user_warnings() as warned:
        history = model.fit_custom(X, Y, 4, 6, verbose=0, **options)
    return runs.outcome(model, history), (folder / "log.csv").read_text(), warned


@pytest.mark.parametrize("guard", [[], [builtin.TerminateOnNaN()]])
def test_a_diverged_run_is_not_saved_and_goes_on_once_it_is_mended(tmp_path, guard):
    *_, warned = with_rates(tmp_path, 1e30, *guard)
    assert ["has diverged" in text for text in warned] == [False, True]
    assert warned[0].startswith("The loss is not finite")
    assert [path.name[-1] for path in saves(tmp_path)] == ["1", "2"]
    assert with_rates(tmp_path, 0.01, *guard) == with_rates(tmp_path / "unbroken", 0.01)


@pytest.mark.parametrize("engine", FIT_ENGINES)
@pytest.mark.parametrize("raises", [False, pytest.param(True, marks=needs_keras("3.13"))])
def test_a_run_that_ends_on_a_bad_loss_with_finite_weights_is_not_finished(
    tmp_path, engine, raises
):
    def train(bad):
        model, guard = Tape(), builtin.TerminateOnNaN(**{"raise_error": True} if raises else {})
        batches = (numbered(bad if index == 4 else index) for index in range(9))
        options = {"callbacks": [guard], "checkpoint": tmp_path, "engine": engine, "verbose": 0}
        model.fit_custom(batches, steps_per_epoch=3, epochs=3, **options)
        return model.trained()

    ending = pytest.raises(RuntimeError) if raises else contextlib.nullcontext()
    with pytest.warns(UserWarning, match="loss is not finite"), np.errstate(all="ignore"), ending:
        train(np.inf)
    assert (saved_step(tmp_path), train(4)) == (3, list(range(9)))


def failing_at(bad):
    for index in range(99):
        noise = np.random.randint(100)
        if index == bad:
            raise Crash
        yield numbered(100 * index + noise)


@pytest.mark.parametrize("engine", FIT_ENGINES)
def test_an_error_in_the_source_saves_the_steps_before_it(tmp_path, engine):
    def train(bad, folder):
        keras.utils.set_random_seed(0)
        model, options = SlowTape(), {"checkpoint": folder, "engine": engine, "verbose": 0}
        model.fit_custom(failing_at(bad), steps_per_epoch=10, **options)
        return model.trained()

    for _ in range(2):
        with pytest.raises(Crash):
            train(7, tmp_path)
    assert (saved_step(tmp_path), len(saves(tmp_path))) == (7, 1)
    assert train(None, tmp_path) == train(None, None)


@pytest.mark.parametrize("engine", BLOCKWISE)
@pytest.mark.parametrize("fault", ["shape", pytest.param("integer", marks=only_on("jax"))])
def test_the_steps_before_a_batch_that_is_refused_are_made_and_saved(tmp_path, engine, fault):
    def train(folder, *bad):
        keras.utils.set_random_seed(0)
        model, batches = runs.network(), [(np.full((2, 3), i % 7), Y[:2]) for i in range(50)]
        batches[39 : 39 + len(bad)] = bad
        model.compile("sgd", "mse")
        history = model.fit_custom(iter(batches), checkpoint=folder, engine=engine, verbose=0)
        return runs.outcome(model, history)

    with pytest.raises(ValueError, match="batch 39 of the training data"):
        train(
            tmp_path, (np.ones((2, 5), int) if fault == "shape" else np.full((2, 3), 2**40), Y[:2])
        )
    assert (saved_step(tmp_path), train(tmp_path)) == (39, train(None))


@pytest.mark.parametrize("steps", [None, 5])
def test_an_error_in_a_sources_hook_saves_its_pass(tmp_path, steps):
    def train(data, folder):
        keras.utils.set_random_seed(0)
        model, options = two_layers(), {"steps_per_epoch": steps, "checkpoint": folder, **EAGER}
        return runs.outcome(model, model.fit_custom(data, epochs=2, **options))

    broken = runs.Reshuffling()
    broken.on_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(broken, tmp_path)
    assert saved_step(tmp_path) == 5
    assert train(runs.Reshuffling(), tmp_path) == train(runs.Reshuffling(), None)


def test_an_error_in_a_validation_set_saves_the_epochs_steps(tmp_path):
    def train(bad, folder):
        keras.utils.set_random_seed(0)
        options = {"validation_data": failing_at(bad), "validation_steps": 2, "checkpoint": folder}
        return (
            Tape().fit_custom(counting(), steps_per_epoch=3, epochs=3, **options, **EAGER).history
        )

    with pytest.raises(Crash):
        train(3, tmp_path)
    assert saved_step(tmp_path) == 6
    assert train(None, tmp_path) == train(None, None)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return runs.everything(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "at", "step"),
    [
        ("on_train_batch_begin", 5, 4),
        ("on_train_batch_end", 5, 5),
        ("on_test_batch_end", 4, 6),
        ("on_epoch_end", 2, 6),  # After the rate was lowered, and the row was written.
        ("on_epoch_end", 4, 12),  # After the stop was asked for.
        ("on_epoch_begin", 2, 3),
    ],
)
def test_an_error_in_a_callback_saves_a_whole_state(unbroken, tmp_path, hook, at, step):
    with pytest.raises(Crash):
        runs.everything(tmp_path, extra=[raising(Crash, at, hook)])
    assert saved_step(tmp_path / "run") == step
    assert runs.everything(tmp_path) == unbroken


def test_weights_that_a_callback_changed_before_the_error_are_changed_once(tmp_path):
    def train(folder, *callbacks):
        model = two_layers()
        halve = builtin.LambdaCallback(lambda *_: 0, lambda *_: kernel.assign(kernel / 2))
        kernel, options = model.weights[0], {"callbacks": [halve, *callbacks], "checkpoint": folder}
        return runs.outcome(model, model.fit_custom(X, Y, epochs=2, **options, **EAGER))

    with pytest.raises(Crash):
        train(tmp_path, raising(Crash, 1, "on_epoch_end"))
    assert (saved_step(tmp_path), train(tmp_path)) == (1, train(None))


def with_state(callback):
    callback.state_dict, callback.load_state_dict = dict, print
    return callback


@pytest.mark.parametrize(
    "callbacks",
    [
        lambda: [raising(Crash, 5), Calls()],
        lambda: [Calls(), raising(Crash, 5, "on_train_batch_begin")],
        lambda: [with_state(raising(Crash, 5))],
    ],
    ids=["one has not heard of the step", "one has heard of the next", "its state may be torn"],
)
def test_a_state_that_is_not_whole_is_not_saved(tmp_path, callbacks):
    options = {"steps_per_epoch": 3, "epochs": 2, "checkpoint": tmp_path, **EAGER}
    with pytest.raises(Crash):
        Tape().fit_custom(counting(), callbacks=callbacks(), **options)
    assert saved_step(tmp_path) == 3


def test_a_step_that_fails_half_way_is_not_saved(tmp_path):
    class Failing(Tape):
        def step(self, data):
            return super().step(data) | {"ratio": 1 / (5 - int(self.count))}

    with pytest.raises(ZeroDivisionError):
        Failing().fit_custom(counting(), steps_per_epoch=3, epochs=2, checkpoint=tmp_path, **EAGER)
    assert saved_step(tmp_path) == 3


def test_the_error_reaches_the_user_even_if_the_save_fails(tmp_path):
    def batches():
        yield from counting(2)
        shutil.rmtree(tmp_path / "run")
        raise Crash

    with pytest.raises(Crash, match="could not be saved either"):
        Tape().fit_custom(batches(), checkpoint=tmp_path / "run", **EAGER)
