"""A budget pauses a run, and never changes it."""

import keras
import pytest
import runs
from helpers import EAGER, Tape, counting, regression, saves, two_layers, user_warnings

X, Y = regression(12)


def train(folder, **options):
    """An epoch has 3 batches."""
    model, callbacks = two_layers(optimizer="adam"), options.pop("callbacks", [])
    callbacks += [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]
    options |= {"validation_data": lambda: [(X, Y)], "checkpoint": folder, **EAGER}
    history = model.fit_custom(X, Y, 4, callbacks=callbacks, **options)
    return runs.outcome(model, history) | {"steps": int(model.optimizer.iterations)}


@pytest.mark.parametrize("first", [3, 4])
@pytest.mark.parametrize("then", [{"epochs": 3}, {"max_steps": 9}])
def test_a_budget_that_is_lifted_or_raised_gives_the_unbroken_run(tmp_path, first, then):
    assert train(tmp_path, epochs=3, max_steps=first) == train(None, max_steps=first)
    resumed = train(tmp_path, **then)
    assert (resumed["steps"], resumed["epochs"]) == (9, [0, 1, 2])
    assert resumed == train(None, epochs=3)


def test_the_same_budget_closes_the_epoch_again_and_writes_nothing(tmp_path):
    first, written = train(tmp_path, max_steps=4), saves(tmp_path)
    with pytest.warns(UserWarning, match="trains nothing"):
        assert train(tmp_path, max_steps=4) == first
    assert (len(first["history"]["val_loss"]), saves(tmp_path)) == (2, written)


def test_what_the_closing_does_is_taken_back(tmp_path):
    def logged(folder, **options):
        stopper = keras.callbacks.EarlyStopping(min_delta=9)  # It stops after the second epoch.
        logger = keras.callbacks.CSVLogger(folder / "log.csv")
        return train(folder, callbacks=[stopper, logger], **options), (
            folder / "log.csv"
        ).read_text()

    logged(tmp_path, max_steps=4)
    resumed = logged(tmp_path, epochs=5)
    assert (resumed[0]["steps"], resumed) == (6, logged(tmp_path / "unbroken", epochs=5))


@pytest.mark.parametrize("is_same", [False, True], ids=["a new generator", "the same one"])
def test_a_generator_goes_on_to_its_end(tmp_path, is_same):
    batches = counting(12)
    Tape().fit_custom(batches, max_steps=4, checkpoint=tmp_path, **EAGER)
    model, batches = Tape(), batches if is_same else counting(12)
    with user_warnings() as warned:
        history = model.fit_custom(batches, checkpoint=tmp_path, **EAGER)
    assert (model.trained(), history.epoch, warned) == (list(range(12)), [0], [])


def test_a_phase_goes_on_in_the_iterator_where_a_finished_one_ended(tmp_path):
    def script(phases):
        model, batches = Tape(), counting()
        for phase in phases:
            model.fit_custom(batches, steps_per_epoch=3, checkpoint=tmp_path / phase, **EAGER)
        return model.trained()

    script("a")
    with pytest.warns(UserWarning, match="trains nothing"):
        assert script("ab") == list(range(6))
