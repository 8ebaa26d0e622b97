"""Runs for one device, two replicas or two workers. As a script: `replicated.py MODE FOLDER`."""

import contextlib
import json
import os
import pathlib
import signal
import sys
import time

import adversarial
import keras
import numpy as np
import recipes
import runs
import tensorflow as tf
from helpers import after_step, batches_of, regression, two_layers
from keras import layers
from keras.optimizers import SGD, Adam

import kerasloop
from kerasloop import Update

X, Y = regression(23)
SETS = {"a": (X[:9], Y[:9]), "b": lambda: batches_of(X, -Y, 11)}  # Each ends on a single row.


def one_weight(optimizer, **options):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,)), dense]))
    model.compile(optimizer, lambda y, y_pred: y_pred[:, 0], **options)
    return model


def uneven():
    model = two_layers(optimizer=Adam(0.01, weight_decay=0.1), metrics=["mae"])
    model.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)
    return model, {"x": X, "y": Y, "batch_size": 4, "validation_data": SETS}


def clipped():
    x = np.array([[6.0], [-2.0]])  # The replicas' gradients are +3 and -1.
    return one_weight(SGD(1.0, clipvalue=1.0)), {"x": x, "y": x, "epochs": 1}


def accumulating():
    optimizers = {
        "body": SGD(0.1, gradient_accumulation_steps=4, global_clipnorm=0.1),
        "head": Update(Adam(0.01, use_ema=True), every=2),
    }
    pipeline = tf.data.Dataset.from_tensor_slices((X[:21], Y[:21])).batch(4)
    return two_layers(optimizer=optimizers), {"x": pipeline}


def custom_losses():
    endless = (np.random.normal(size=(5, 3)) for _ in iter(int, 1))
    model = adversarial.wgan(repeat=2, every=2, lazy=True)
    return model, {"x": endless, "steps_per_epoch": 3, "validation_data": {"held": (X[:5],)}}


def masked():
    tokens = np.random.default_rng(0).integers(3, size=(10, 4))
    stack = [layers.Embedding(3, 3, mask_zero=True), layers.Dense(3, "softmax")]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile(SGD(0.5), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model, {
        "x": tokens,
        "y": tokens,
        "batch_size": 5,
        "sample_weight": np.arange(10.0)[:, None],
    }


def summed():
    model = two_layers(optimizer=SGD(0.01), loss=keras.losses.MeanSquaredError("sum"))
    model.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)
    return model, {"x": X[:7], "y": Y[:7], "batch_size": 3}


def custom_step():
    class Own(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Own([keras.Input((3,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": X[:9], "y": Y[:9], "batch_size": 4}


def once_a_pass():
    """Each sample has a weight of its own, which counts how often it was trained on."""
    table = layers.Embedding(24, 1, embeddings_initializer="zeros")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((), dtype="int32"), table]))
    model.compile(SGD(4.0), lambda y, y_pred: -y_pred[:, 0])
    rows = tf.data.Dataset.range(24).shuffle(24, seed=os.getpid()).batch(4)
    return model, {"x": rows.map(lambda row: (row, row))}


def zipped():
    """Its members' batches have 4 and 6 rows, then 3 and 6, or 4 and 5."""
    data = kerasloop.Zip({"labelled": (X[:7], Y[:7]), "unlabelled": -X[:17]}, {"labelled": 4})
    arguments = {"x": data, "batch_size": 6, "validation_data": (X[:6], Y[:6])}
    return recipes.MeanTeacher.model(), arguments


def eager():
    return two_layers(), {"x": X[:7], "y": Y[:7], "batch_size": 4, "engine": "eager"}


CASES = [
    uneven,
    clipped,
    accumulating,
    custom_losses,
    masked,
    summed,
    custom_step,
    once_a_pass,
    zipped,
    eager,
]
RECORDED = [uneven, clipped, accumulating, custom_losses, masked, summed]


def train(case, scope=contextlib.nullcontext, inside=False):
    keras.utils.set_random_seed(0)
    with scope():
        model, arguments = case()
    with scope() if inside else contextlib.nullcontext():
        options = {"epochs": 2, "verbose": 0, "engine": "graph", "record_steps": case in RECORDED}
        history = model.fit_custom(**options | arguments)
    logs = history.history | (model.evaluate_custom(SETS, verbose=0) if case is uneven else {})
    logs |= {f"steps {key}": np.nan_to_num(v, nan=-1).tolist() for key, v in history.steps.items()}
    return {"weights": [w.tolist() for w in model.get_weights()], "history": logs}


def stops(strategy, rank, folder):
    """Returns the step at which this worker stopped, for each cause that only one worker has."""
    with strategy.scope():
        model = one_weight(SGD(0.0))
    found, x = {}, np.ones((8, 1))

    def stop(batch):
        model.stop_training = rank == 1 and batch == 2

    writers = [
        keras.callbacks.ModelCheckpoint(folder / f"files-{rank}/model.keras"),
        keras.callbacks.CSVLogger(folder / f"log-{rank}.csv"),
        keras.callbacks.TensorBoard(folder / f"files-{rank}"),
        keras.callbacks.EarlyStopping("loss", patience=1, verbose=1),
    ]
    for cause, arguments in {
        "callback": {"callbacks": [after_step(stop)], "epochs": 9},
        "early stopping": {"callbacks": writers, "epochs": 9, "verbose": 1},
        "time": {"max_time": 0.5 if rank else 3600},
    }.items():
        model.optimizer.iterations.assign(0)
        model.fit_custom(x, x, 2, **{"verbose": 0, **arguments})
        found[cause] = int(model.optimizer.iterations.numpy())
    return found


def resumable(strategy, folder, callbacks=()):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = runs.network()
        model.compile({"default": Adam(0.01), "head": SGD(0.1)}, "mse", metrics=["mae"])
    checkpoint = folder and kerasloop.Checkpoint(folder, every_steps=2)
    history = model.fit_custom(
        X[:20], Y[:20], 5, 3, 0, callbacks, validation_data=(X[:5], Y[:5]), checkpoint=checkpoint
    )
    return runs.outcome(model, history)


def zip_in_two_calls(strategy, folder):
    """Returns the weights of a resumed run, and of an unbroken one."""

    def weights(steps, checkpoint):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = recipes.MeanTeacher.model()
        data = kerasloop.Zip({"labelled": runs.Reshuffling(), "unlabelled": X[:12]}, 4)
        model.fit_custom(data, max_steps=steps, checkpoint=checkpoint, verbose=0)
        return [weight.tolist() for weight in model.get_weights()]

    weights(7, folder)
    return weights(12, folder), weights(12, None)


def mirrored(folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    results = {case.__name__: train(case, strategy.scope, inside=case is uneven) for case in CASES}
    with contextlib.suppress(KeyboardInterrupt):
        resumable(strategy, folder / "run", [runs.Interrupter(7)])
    results["resumed"] = [resumable(strategy, folder / "run"), resumable(strategy, None)]
    with strategy.scope():
        model = two_layers(optimizer={"body": SGD(0.1), "head": Adam(0.01)})
    model.fit(X[:20], Y[:20], 4, shuffle=False, verbose=0)
    results["fit"] = [weight.tolist() for weight in model.get_weights()]
    return results


def worker(folder, task):
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    if task == "cases":
        results = {case.__name__: train(case, strategy.scope) for case in CASES}
        results["zip"] = zip_in_two_calls(strategy, folder / "zip")
        return results | {"stops": stops(strategy, rank, folder)}
    if task == "finish":
        return [resumable(strategy, folder / "run"), resumable(strategy, None)]
    stopper = runs.Interrupter(3, number=getattr(signal, task))
    tell = after_step(lambda batch: print("step", batch, flush=True) or time.sleep(0.05))
    return resumable(strategy, folder / "run", [tell, *[stopper] * rank])


if __name__ == "__main__":
    mode, root = sys.argv[1], pathlib.Path(sys.argv[2])
    result = mirrored(root) if mode == "mirrored" else worker(root, mode)
    print("RESULT", json.dumps(result), flush=True)
