"""The real effect of every built-in callback, and of two from other libraries."""

import ast
import csv
import http.server
import io
import json
import pathlib
import threading
import urllib.parse
import warnings

import keras
import numpy as np
import optuna
import pytest
from helpers import (
    BLOCKWISE,
    EAGER,
    FIT_ENGINE,
    Calls,
    Tape,
    assert_close,
    compiled_for,
    constant_model,
    counting,
    in_new_process,
    needs_keras,
    regression,
    saved_steps,
    scalars,
    targets,
    two_layers,
    user_warnings,
    values,
)
from keras import callbacks as builtin
from keras import layers
from optuna_integration import KerasPruningCallback
from tqdm.keras import TqdmCallback

import kerasloop

X, Y = regression()


def scripted(*losses):
    """Returns validation data on which `constant_model` has these losses, one a validation."""
    batches = iter([targets(loss**0.5) for loss in losses])
    return lambda: [next(batches)]


def rows_of(path, **dialect):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, **dialect))


def builtin_callbacks_trained_with(source):
    """Returns the built-in classes that are instantiated in a function that calls `fit_custom`."""
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return {
        ast.unparse(node.func).removeprefix("builtin.")
        for function in functions
        if "fit_custom" in ast.unparse(function)
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("builtin.")
    }


def test_no_builtin_callback_is_left_untested():
    names = {name for name, value in vars(builtin).items() if isinstance(value, type)}
    found = builtin_callbacks_trained_with(pathlib.Path(__file__).read_text())
    assert names - found == {"Callback"}  # It does nothing but be subclassed.
    in_words = "def test():\n    model.fit_custom('builtin.History()')  # builtin.CSVLogger()"
    assert builtin_callbacks_trained_with(in_words) == set()


def test_epoch_callbacks_do_what_they_do_in_fit(tmp_path):
    results = []
    for method in ("fit", "fit_custom"):
        model = two_layers(
            optimizer=keras.optimizers.SGD(0.05, use_ema=True), **compiled_for(FIT_ENGINE)
        )
        history = builtin.History()
        callbacks = [
            builtin.SwapEMAWeights(swap_on_epoch=True),
            builtin.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            builtin.ReduceLROnPlateau(patience=1, min_delta=10, cooldown=1),
            builtin.CSVLogger(tmp_path / f"{method}.csv"),
            history,
        ]
        returned = getattr(model, method)(
            X, Y, 8, 5, 0, callbacks, validation_data=(X, Y), shuffle=False
        )
        assert returned is history
        rows = [
            {k: float(v) for k, v in row.items()} for row in rows_of(tmp_path / f"{method}.csv")
        ]
        results.append([model, history, rows])
    assert_close(*results)
    assert history.history["learning_rate"][-1] < 0.001


def test_early_stopping_restores_the_best_weights():
    model, weights = two_layers(), []
    keep = builtin.LambdaCallback(on_epoch_end=lambda *_: weights.append(model.get_weights()))
    stopper = builtin.EarlyStopping(patience=2, restore_best_weights=True)
    history = model.fit_custom(
        X,
        Y,
        epochs=9,
        validation_data=(X, -Y),
        callbacks=builtin.CallbackList([keep, stopper]),
        **EAGER,
    )
    assert history.epoch == [0, 1, 2]
    assert_close(model.get_weights(), weights[0], tolerance=0)


def test_a_budget_ends_on_the_averaged_weights():
    results = []
    for limit in ({"epochs": 2}, {"epochs": 9, "max_steps": 6}):
        model = two_layers(optimizer=keras.optimizers.SGD(0.1, use_ema=True))
        swap = builtin.SwapEMAWeights(swap_on_epoch=True)
        model.fit_custom(X, Y, 8, callbacks=[swap], shuffle=False, **limit, **EAGER)
        results.append(model)
    assert_close(*results, tolerance=0)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_step_interval_saves_at_the_same_steps_as_fit(tmp_path, stride):
    saved = {}
    for method in ("fit", "fit_custom"):
        model = Tape(steps_per_execution=stride)
        path = tmp_path / method / "{epoch}-{batch}.weights.h5"
        saver = builtin.ModelCheckpoint(path, save_weights_only=True, save_freq=7)
        getattr(model, method)(
            np.ones((12, 1)), batch_size=1, epochs=3, callbacks=[saver], verbose=0
        )
        saved[method] = {}
        for file in path.parent.iterdir():
            model.load_weights(file)
            saved[method][file.name] = int(model.count)
    assert saved["fit_custom"] == saved["fit"] != {}


@pytest.mark.parametrize("engine", BLOCKWISE)
def test_terminate_on_nan_stops_at_the_same_step_as_fit(engine, capsys):
    x, y = regression(400)
    y[301] = np.nan
    options = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
    plain, model = two_layers(mixed=False), two_layers()
    plain.fit(x, y, callbacks=[builtin.TerminateOnNaN()], **options)
    model.fit_custom(x, y, callbacks=[builtin.TerminateOnNaN()], engine=engine, **options)
    assert int(model.optimizer.iterations) == int(plain.optimizer.iterations) == 151
    assert capsys.readouterr().out == "Batch 150: Invalid loss, terminating training\n" * 2


def test_the_automatic_mode_knows_sets_outputs_and_updates():
    inputs = keras.Input((3,))
    outputs = [layers.Dense(1, "sigmoid", name=name)(inputs) for name in "pq"]
    model = kerasloop.mix_in(keras.Model(inputs, outputs))
    model.compile(
        keras.optimizers.SGD(0.2),
        ["bce", "bce"],
        metrics=[[keras.metrics.AUC(name="auc")], ["mae"]],
    )
    data = X, [Y > 0, Y > 0]
    wanted = {"val_hard_p_auc": max, "val_hard_q_mae": min, "val_hard_loss": min, "q_loss": min}
    stoppers = [builtin.EarlyStopping(key, patience=9) for key in wanted]
    logs = model.fit_custom(
        *data, batch_size=2, epochs=3, validation_data={"hard": data}, callbacks=stoppers, **EAGER
    ).history
    for stopper, (key, best) in zip(stoppers, wanted.items(), strict=True):
        assert min(logs[key]) < max(logs[key])
        assert (stopper.best, stopper.mode) == (best(logs[key]), "auto")


def test_a_missing_monitor_gets_one_warning_that_lists_the_keys():
    stopper = builtin.EarlyStopping("val_typo")
    with user_warnings() as warned:
        constant_model().fit_custom(
            *targets(1), epochs=3, validation_data={"a": targets(1)}, callbacks=[stopper], **EAGER
        )
    assert len(warned) == 1
    assert all(key in warned[0] for key in ("'val_typo'", "'loss'", "'val_a_loss'"))


def test_a_missing_monitor_hides_no_warning_of_a_custom_hook():
    class Complaining(builtin.EarlyStopping):
        def on_epoch_end(self, epoch, logs=None):
            warnings.warn("The data is not available.", stacklevel=1)

    with pytest.warns(UserWarning) as caught:
        constant_model().fit_custom(*targets(1), callbacks=[Complaining("typo")], **EAGER)
    assert [str(one.message) for one in caught if one.category is UserWarning][1:] == [
        "The data is not available."
    ]


@pytest.mark.parametrize("named", [False, True])
def test_an_epoch_without_validation_overwrites_no_best_file_and_loses_no_column(tmp_path, named):
    key = "val_rare_loss" if named else "val_loss"
    data = {"often": targets(1), "rare": scripted(1, 5)} if named else scripted(1, 5)
    stopper = builtin.EarlyStopping(key, patience=2)
    callbacks = [
        builtin.ModelCheckpoint(tmp_path / "best.keras", key, save_best_only=True),
        builtin.ModelCheckpoint(tmp_path / f"each/{{{key}:.0f}}.keras"),
        builtin.ReduceLROnPlateau(key),
        stopper,
        builtin.CSVLogger(tmp_path / "log.csv", separator=";"),
    ]
    with user_warnings() as warned:
        constant_model().fit_custom(
            *targets(1),
            epochs=4,
            validation_data=data,
            validation_freq={"rare": 2} if named else 2,
            callbacks=callbacks,
            **EAGER,
        )
    assert (warned, saved_steps(tmp_path / "best.keras"), stopper.wait) == ([], 2, 1)
    assert sorted(path.stem for path in (tmp_path / "each").iterdir()) == ["1", "5"]
    assert [row[key][:3] for row in rows_of(tmp_path / "log.csv", delimiter=";")] == [
        "NA",
        "1.0",
        "NA",
        "5.0",
    ]


def test_appending_to_a_log_with_other_columns_keeps_them_apart(tmp_path):
    logger, model = builtin.CSVLogger(tmp_path / "log.csv", append=True), constant_model()
    for name, target in [("b", 1), ('a,"é"', 2), ("b", 3)]:
        sets = {name: targets(target)}
        model.fit_custom(*targets(0), validation_data=sets, callbacks=[logger], **EAGER)
    rows = rows_of(tmp_path / "log.csv")
    assert [row["val_b_loss"] for row in rows] == ["1.0", "NA", "9.0"]
    assert [row['val_a,"é"_loss'] for row in rows] == ["NA", "4.0", "NA"]


def test_a_best_only_checkpoint_at_a_step_interval(tmp_path):
    saver = builtin.ModelCheckpoint(tmp_path / "a.keras", "loss", save_best_only=True, save_freq=4)
    data = targets(3, 1, 9, rows=4)
    constant_model().fit_custom(*data, batch_size=1, shuffle=False, callbacks=[saver], verbose=0)
    assert saved_steps(tmp_path / "a.keras") == 8


def test_backup_and_restore_with_an_unbuilt_model(tmp_path):
    def run(*callbacks):
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(keras.Sequential([layers.Dense(1)]))
        model.compile("adam", "mse")
        return model, model.fit_custom(X, Y, epochs=4, shuffle=False, callbacks=callbacks, **EAGER)

    crash = builtin.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
    with pytest.raises(ZeroDivisionError):
        run(builtin.BackupAndRestore(tmp_path / "backup"), crash)
    model, history = run(builtin.BackupAndRestore(tmp_path / "backup"))
    assert history.epoch == [2, 3]
    assert_close(model, run()[0])


@pytest.mark.parametrize("restorer", ["fit", "fit_custom"])
def test_a_restored_epoch_is_not_the_next_calls_first(tmp_path, restorer):
    model, options = two_layers(run_eagerly=True), {"x": X, "y": Y, "verbose": 0}
    model.fit_custom(
        epochs=3, callbacks=[builtin.BackupAndRestore(tmp_path, delete_checkpoint=False)], **options
    )
    train = getattr(model, restorer)
    assert train(epochs=4, callbacks=[builtin.BackupAndRestore(tmp_path)], **options).epoch == [3]
    assert model.fit_custom(epochs=3, **options).epoch == [0, 1, 2]


def test_tensorboard_gets_every_set_every_rate_and_the_asked_steps(tmp_path):
    pytest.importorskip("tensorflow")
    optimizers = {"body": keras.optimizers.SGD(0.5), "head": keras.optimizers.SGD(0.25)}
    board, calls = builtin.TensorBoard(tmp_path, update_freq=5, histogram_freq=1), Calls()
    options = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
    sets = {"a": (X, Y), "b": (X, -Y)}
    history = two_layers(optimizer=optimizers).fit_custom(
        X, Y / 9, validation_data=sets, callbacks=[board], **options
    )
    training, validation = scalars(tmp_path / "train"), scalars(tmp_path / "validation")
    for name in sets:
        assert_close(
            list(validation[f"epoch_{name}_loss"].values()), history.history[f"val_{name}_loss"]
        )
    assert training["epoch_learning_rate_body"] == {0: 0.5, 1: 0.5}
    assert training["epoch_learning_rate_head"] == {0: 0.25, 1: 0.25}
    optimizers = {"body": keras.optimizers.SGD(0.5), "head": keras.optimizers.SGD(0.25)}
    two_layers(optimizer=optimizers).fit_custom(X, Y / 9, callbacks=[calls], **options)
    losses = [logs["loss"] for _, logs in calls.of("train_batch_end")]
    assert_close(training["batch_loss"], {step: losses[step - 1] for step in (5, 10, 15, 20)})


def test_a_progbar_logger_replaces_the_display(capsys):
    Tape().fit_custom(counting(), steps_per_epoch=9, callbacks=[builtin.ProgbarLogger()], verbose=2)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 1
    assert lines[0].startswith("9/9 - ")


def test_remote_monitor():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            received.append(json.loads(urllib.parse.parse_qs(body)["data"][0]))
            self.send_response(200)
            self.end_headers()

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        server.timeout = 60
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        monitor = builtin.RemoteMonitor(f"http://127.0.0.1:{server.server_port}")
        constant_model().fit_custom(
            *targets(2), validation_data={"a": targets(1)}, callbacks=[monitor], **EAGER
        )
        thread.join()
    assert received == [{"epoch": 0, "loss": 4, "val_loss": 1, "val_a_loss": 1}]


def train_with_orbax(folder):
    saver = builtin.OrbaxCheckpoint(folder, save_freq=4, save_on_background=False)
    two_layers().fit_custom(X, Y, batch_size=4, callbacks=[saver], verbose=0)
    print(saved_steps(folder))


@pytest.mark.slow
@needs_keras("3.14")
def test_orbax_checkpoint(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    # In a process of its own, since Orbax leaves threads behind.
    assert in_new_process(train_with_orbax, tmp_path).split()[-1] == "4"


@pytest.mark.parametrize("verbose", [1, 2])
def test_tqdms_own_callback_counts_every_step(verbose):
    output = io.StringIO()
    bars = TqdmCallback(verbose=verbose, file=output)
    Tape().fit_custom(counting(), steps_per_epoch=7, epochs=2, callbacks=[bars], verbose=0)
    assert (bars.epoch_bar.n, bars.batch_bar.n) == (2, 7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_optuna_prunes_on_a_named_set():
    def objective(trial):
        model.fit_custom(
            *targets(0),
            epochs=5,
            validation_data={"a": targets(0), "b": scripted(1, 1, 9, 9, 9)},
            callbacks=[KerasPruningCallback(trial, "val_b_loss")],
            **EAGER,
        )
        return 0

    model = constant_model()
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=4))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].state is optuna.trial.TrialState.PRUNED
    assert study.trials[0].intermediate_values == {0: 1, 1: 1, 2: 9}


@pytest.mark.parametrize("method", ["fit", "fit_custom"])
def test_builtin_callbacks_reach_each_of_two_optimizers_in_every_keras(tmp_path, method):
    pytest.importorskip("tensorflow")
    optimizers = {"body": keras.optimizers.SGD(2**-4), "head": keras.optimizers.SGD(2**-10)}
    callbacks = [
        builtin.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch == 0 else rate),
        builtin.ReduceLROnPlateau("loss", 0.25, patience=2, min_delta=99, min_lr=2**-11),
        builtin.TensorBoard(tmp_path, write_graph=False),
    ]
    model = two_layers(optimizer=optimizers, run_eagerly=True)
    logs = getattr(model, method)(X, Y, 24, 6, 0, callbacks).history
    assert np.log2(logs["learning_rate_body"]).tolist() == [-5, -5, -5, -7, -7, -9]
    assert (logs["learning_rate_head"], len(logs)) == ([2**-11] * 6, 3)
    assert scalars(tmp_path / "train")["epoch_learning_rate_body"][5] == 2**-9


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "fit_custom"])
@pytest.mark.parametrize("on_epoch", [False, True])
def test_averages_of_two_optimizers_are_swapped_as_those_of_one(method, on_epoch):
    def averaging():
        return keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)

    results = []
    for optimizer in (averaging(), {"head": averaging(), "body": averaging()}):
        model = two_layers(optimizer=optimizer, run_eagerly=True)
        options = {"callbacks": [builtin.SwapEMAWeights(on_epoch)], "verbose": 0, "shuffle": False}
        history = getattr(model, method)(X, Y, 8, 2, validation_data=(X, Y), **options)
        results.append([history, values(model.weights)])
        model.train_on_batch(X, Y)
        results[-1].append(model.evaluate(X, Y, verbose=0, callbacks=[builtin.SwapEMAWeights()]))
    assert_close(*results)
