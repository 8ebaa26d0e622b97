"""Adapters that tell the loop what the callbacks of Keras and of other tools need."""

import keras

from kerasloop import _keras
from kerasloop.callbacks.adapters import builtin, csv_logger, monitors, older_keras, tools
from kerasloop.callbacks.adapters.base import CallbackAdapter
from kerasloop.callbacks.wrappers import innermost

# By package and class, so that no package need be imported.
_ADAPTERS: dict[str, type[CallbackAdapter]] = {
    "keras.BackupAndRestore": builtin.SaveFreqAdapter,
    "keras.CSVLogger": csv_logger.CSVLoggerAdapter,
    "keras.EarlyStopping": monitors.EarlyStoppingAdapter,
    "keras.ModelCheckpoint": monitors.ModelCheckpointAdapter,
    "keras.OrbaxCheckpoint": monitors.OrbaxAdapter,
    "keras.ProgbarLogger": builtin.LastStepAdapter,
    "keras.SwapEMAWeights": builtin.SwapEMAAdapter,
    "keras.TensorBoard": builtin.TensorBoardAdapter,
    "keras.TerminateOnNaN": builtin.LastStepAdapter,  # A block halts by itself at such a loss.
    "keras_tuner.TunerCallback": tools.TunerAdapter,
    "mlflow.MlflowCallback": tools.MlflowAdapter,
    "wandb.WandbMetricsLogger": tools.WandbAdapter,
    "wandb.WandbModelCheckpoint": monitors.ModelCheckpointAdapter,
}


def adapter_for(callback: keras.callbacks.Callback) -> CallbackAdapter:
    """Returns the callback in the adapter for its class, or for its nearest known base."""
    inner, callback = innermost(callback), older_keras.adapted(callback)
    for cls in type(inner).__mro__:
        if adapter := _ADAPTERS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}"):
            return adapter(callback, cls)
    general = monitors.MonitorAdapter if _keras.is_monitor(inner) else CallbackAdapter
    return general(callback, keras.callbacks.Callback)
