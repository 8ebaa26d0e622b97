"""What the callbacks of W&B, MLflow and KerasTuner cost a small model. Needs the `tools` extra."""

import os

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true"
)

import functools
import tempfile
from collections.abc import Callable

import keras
import keras_tuner
import mlflow
import wandb
from keras_tuner.src.engine.tuner_utils import TunerCallback
from measuring import Ratio, Stopwatch, in_turns, row, table, timed_steps
from rows import ROWS
from wandb.integration.keras import WandbMetricsLogger

ROUNDS = 7
STEPS, EPOCHS = 2000, 5


def each_step() -> keras.callbacks.Callback:
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)


def measure(makers: dict[str, Callable[[], keras.callbacks.Callback]]) -> None:
    x, y = ROWS["tabular"].workload.data(STEPS)
    model = ROWS["tabular"].trainer("fit_custom").model

    def train(*make: Callable[[], keras.callbacks.Callback], callbacks: list[Stopwatch]) -> None:
        callbacks = [*(one() for one in make), *callbacks]
        model.fit_custom(x, y, epochs=EPOCHS, verbose=0, callbacks=callbacks)
        mlflow.flush_async_logging()  # Or its thread would slow the next call.

    calls = {"none": train} | {name: functools.partial(train, one) for name, one in makers.items()}
    seconds = in_turns(calls, ROUNDS, timed_steps)
    table("callback", "time, against none")
    for name in makers:
        row(name, Ratio.of(seconds[name], seconds["none"]))


def main(folder: str) -> None:
    os.environ.update({f"WANDB_{name}_DIR": folder for name in ("CACHE", "CONFIG", "DATA")})
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    experiment = mlflow.create_experiment("benchmark", f"file://{folder}")
    tuner = keras_tuner.RandomSearch(lambda hp: None, "loss", directory=folder)
    with wandb.init(dir=folder, mode="offline"), mlflow.start_run(experiment_id=experiment):
        measure(
            {
                "`WandbMetricsLogger()`": WandbMetricsLogger,
                "`WandbMetricsLogger(100)`": lambda: WandbMetricsLogger(100),
                "`MlflowCallback()`": mlflow.keras.MlflowCallback,
                "`MlflowCallback(False, 100)`": lambda: mlflow.keras.MlflowCallback(False, 100),
                "KerasTuner's": lambda: TunerCallback(tuner, trial=None),
                "an empty batch hook, which forces blocks of one step": each_step,
            }
        )
    wandb.teardown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
