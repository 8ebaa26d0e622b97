"""The callbacks of W&B and MLflow, read back from what they stored."""

import collections
import json
import logging

import classic
import keras
import mlflow
import pytest
import wandb
from helpers import Kill, assert_close, raising, regression, two_layers, user_warnings
from keras.optimizers import SGD, schedules
from mlflow.keras import MlflowCallback
from wandb.integration.keras import WandbMetricsLogger, WandbModelCheckpoint

import kerasloop

X, Y = regression(40)
SETS = {"near": (X, Y), "far (negated)": (X, -Y)}
IN_ORDER = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}


def two_rates():
    return two_layers(optimizer={"body": SGD(2**-5), "head": SGD(2**-6)})


def decaying():
    return SGD(schedules.ExponentialDecay(0.05, 1, 0.9))


@pytest.fixture(scope="module", autouse=True)
def wandb_service():
    yield
    wandb.teardown()


@pytest.fixture
def in_wandb(tmp_path, monkeypatch):
    """Returns a function that trains in an offline run, and returns the rows that it logged."""
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))

    def run(train):
        with wandb.init(dir=tmp_path, mode="offline") as one:
            path = one.settings.sync_file
            train()
        return list(rows_in(path))

    return run


def rows_in(path):
    """Reads W&B's journal: chunks of 32 KiB, whose pieces each have a header of seven bytes."""
    with open(path, "rb") as file:
        content, at, record = file.read(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            items, record = (
                wandb.proto.wandb_internal_pb2.Record.FromString(record).history.item,
                b"",
            )
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            if row:
                yield {key: value for key, value in row.items() if not key.startswith("_")}


def test_wandb_logs_every_set_and_rate_without_cutting_a_block(in_wandb, blocks, tmp_path):
    def train():
        saver = WandbModelCheckpoint(tmp_path / "model.keras")
        callbacks.extend([WandbMetricsLogger(), saver])
        model.fit_custom(X, Y, validation_data=SETS, callbacks=callbacks, **IN_ORDER)

    model, callbacks = two_rates(), []
    rows = in_wandb(train)
    expected = model.history.history | {"epoch": [0, 1]}
    expected |= {"learning_rate_body": [2**-5] * 2, "learning_rate_head": [2**-6] * 2}
    found = {key.removeprefix("epoch/"): [row[key] for row in rows] for key in rows[0]}
    assert_close(found, expected)
    assert (blocks, callbacks[0].global_step) == ([1, 19, 20], 40)
    assert_close(keras.models.load_model(tmp_path / "model.keras"), model)


@pytest.mark.parametrize(
    ("frequency", "optimizer", "longest"), [("batch", SGD, 20), (8, SGD, 20), (8, decaying, 8)]
)
def test_wandb_by_batch_logs_what_it_does_in_fit(in_wandb, blocks, frequency, optimizer, longest):
    def rows(method):
        train = getattr(two_layers(optimizer=optimizer()), method)
        return in_wandb(lambda: train(X, Y, callbacks=[WandbMetricsLogger(frequency)], **IN_ORDER))

    expected = rows("fit")
    assert len(expected) == (42 if frequency == "batch" else 8)
    assert_close(rows("fit_custom"), expected)
    assert max(blocks) == longest


def test_wandb_goes_on_counting_after_a_resume(in_wandb, tmp_path):
    def train(*callbacks):
        loggers.append(WandbMetricsLogger(5))
        options = {"checkpoint": kerasloop.Checkpoint(tmp_path / "run", 7), **IN_ORDER}
        two_rates().fit_custom(X, Y, callbacks=[loggers[-1], *callbacks], **options)

    loggers = []
    with pytest.raises(Kill):
        in_wandb(lambda: train(raising(Kill, 9)))
    rows = [row for row in in_wandb(train) if "batch/batch_step" in row]
    assert [row["batch/batch_step"] for row in rows] == list(range(10, 40, 5))
    assert (loggers[-1].global_step, rows[0]["batch/learning_rate_head"]) == (40, 2**-6)


@pytest.fixture(scope="module")
def tracking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/runs.db")
        patch.setenv("MLFLOW_EXPERIMENT_ID", mlflow.create_experiment("tests", folder.as_uri()))
        yield


@pytest.fixture
def in_mlflow(tracking, caplog):
    """Returns a function that trains in a run, and returns its metrics by step, and its params."""

    def run(train):
        with mlflow.start_run() as one:
            train()
        mlflow.flush_async_logging()
        client, metrics = mlflow.MlflowClient(), collections.defaultdict(dict)
        data = client.get_run(one.info.run_id).data
        for key in data.metrics:
            for entry in sorted(client.get_metric_history(one.info.run_id, key), key=time_of):
                metrics[key][entry.step] = entry.value
        assert [r.message for r in caplog.records if r.levelno >= logging.ERROR] == []
        return dict(metrics), data.params

    return run


def time_of(entry):
    return entry.timestamp


@pytest.mark.parametrize("module", ["keras", "tensorflow"])
def test_mlflow_logs_every_set_and_rate_without_cutting_a_block(in_mlflow, blocks, module):
    model, logger = two_rates(), getattr(mlflow, module).MlflowCallback()
    metrics, params = in_mlflow(
        lambda: model.fit_custom(X, Y, validation_data=SETS, callbacks=[logger], **IN_ORDER)
    )
    logs = model.history.history
    expected = {key: dict(enumerate(logs[key])) for key in ("loss", "val_loss", "val_near_loss")}
    expected |= {
        "val_far _negated__loss": dict(enumerate(logs["val_far (negated)_loss"])),
        "validation_near_loss": {0: logs["val_near_loss"][-1]},
        "validation_far _negated__loss": {0: logs["val_far (negated)_loss"][-1]},
        "learning_rate_body": {0: 2**-5, 1: 2**-5},
        "learning_rate_head": {0: 2**-6, 1: 2**-6},
    }
    assert_close(metrics, expected)
    assert [v for k, v in params.items() if k.endswith("_head_learning_rate")] == [str(2**-6)]
    assert blocks == [1, 19, 20]


def accumulating():
    return SGD(gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("interval", "optimizer", "longest"),
    [(1, SGD, 20), (6, SGD, 20), (6, decaying, 6), (6, accumulating, 1)],
)
def test_mlflow_by_step_logs_what_it_does_in_fit(in_mlflow, blocks, interval, optimizer, longest):
    def metrics(method):
        train = getattr(two_layers(optimizer=optimizer()), method)
        logger = MlflowCallback(False, interval)
        return in_mlflow(lambda: train(X, Y, callbacks=[logger], **IN_ORDER))[0]

    expected, found = metrics("fit"), metrics("fit_custom")
    assert sorted(found["loss"]) == sorted(expected["loss"]) != []
    if optimizer is not accumulating:  # That logs each step twice, in no certain order.
        assert_close(found["loss"], expected["loss"])
    rates = {step: 0.05 * 0.9**step if optimizer is decaying else 0.01 for step in found["loss"]}
    assert_close(found["learning_rate"], rates)
    assert max(blocks) == longest


def test_mlflow_gets_no_rate_of_an_optimizer_that_the_step_does_not_use(in_mlflow):
    gan, options = classic.classic_gan(), {"callbacks": [MlflowCallback()], "verbose": 0}
    metrics, _ = in_mlflow(lambda: gan.fit_custom(X, **options))
    assert sorted(metrics) == sorted(gan.history.history)


def test_names_that_mlflow_cannot_tell_apart_are_refused(in_mlflow):
    options = {"validation_data": {"a+": (X, Y), "a&": (X, Y)}, "callbacks": [MlflowCallback()]}
    with pytest.raises(ValueError, match=r"both 'val_a&_loss' and 'val_a\+_loss'"):
        in_mlflow(lambda: two_layers().fit_custom(X, Y, verbose=0, **options))


@pytest.mark.parametrize("module", ["keras", "tensorflow"])
def test_autologging_is_warned_of_and_the_named_callback_logs(in_mlflow, module):
    autolog = getattr(mlflow, module).autolog
    autolog()
    try:
        with pytest.warns(UserWarning, match=r"mlflow\.keras\.MlflowCallback\(\)"):
            kerasloop.replace_fit(two_layers()).fit(X, Y, verbose=0)
        with user_warnings() as warned:
            metrics, _ = in_mlflow(
                lambda: two_layers().fit_custom(X, Y, callbacks=[MlflowCallback()], verbose=0)
            )
    finally:
        autolog(disable=True)
    with user_warnings() as warned_later:
        two_layers().fit_custom(X, Y, verbose=0)
    assert (sorted(metrics), warned, warned_later) == (["learning_rate", "loss"], [], [])
