"""KerasTuner, which calls `fit` itself."""

import keras
import keras_tuner
import pytest
from helpers import FIT_ENGINE, assert_close, regression, two_layers

import kerasloop

X, Y = regression(40)
SETS = {"negated": (X, -Y), "true": (X, Y)}
IN_ORDER = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}


def with_rate(rate):
    return two_layers(optimizer={"body": keras.optimizers.SGD(rate), "head": "sgd"})


def build(hp):
    return kerasloop.replace_fit(with_rate(hp.Choice("rate", [0.0, 0.05])), engine=FIT_ENGINE)


def test_the_objective_may_come_from_a_named_set(tmp_path, blocks):
    objective = keras_tuner.Objective("val_true_loss", "min")
    tuner = keras_tuner.GridSearch(build, objective, directory=tmp_path)
    tuner.search(X, Y, validation_data=SETS, **IN_ORDER)
    assert blocks == [1, 19, 20] * 2
    trials = tuner.oracle.get_best_trials(2)
    assert [trial.hyperparameters["rate"] for trial in trials] == [0.05, 0.0]
    for trial in trials:
        logs = with_rate(trial.hyperparameters["rate"]).fit(
            X, Y, validation_data=(X, Y), **IN_ORDER
        )
        assert_close(trial.score, min(logs.history["val_loss"]))
    assert_close(tuner.get_best_models()[0].evaluate(X, Y, 2, verbose=0), trials[0].score)


@pytest.mark.parametrize(("hook", "first"), [("on_batch_begin", 0), ("on_batch_end", 1)])
def test_a_tuners_own_batch_hook_sees_the_model_at_every_step(tmp_path, hook, first):
    def watch(self, trial, model, batch, logs):
        seen.append(int(model.optimizer.iterations))

    seen, kind = [], type("Watching", (keras_tuner.GridSearch,), {hook: watch})
    kind(build, "loss", max_trials=1, directory=tmp_path).search(X, Y, **IN_ORDER)
    assert seen == list(range(first, first + 40))
