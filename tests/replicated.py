"""Runs for one device, two replicas or two workers. A worker runs `replicated.py TASK FOLDER`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pathlib
import pickle
import signal
import sys
import time

import adversarial
import keras
import numpy as np
import recipes
import runs
import tensorflow as tf
from helpers import (
    after_step,
    assert_close,
    batches_of,
    noted,
    regression,
    two_layers,
    user_warnings,
)
from keras import layers
from keras.optimizers import SGD, Adam

import kerasloop
from kerasloop import Update
from kerasloop.updates import replicas
from kerasloop.utils.wrapping import patched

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
        "head": Update(keras.optimizers.LossScaleOptimizer(Adam(0.01, use_ema=True)), every=2),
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


def ignoring():
    """Most of what is ignored is the second worker's. Its loss needs the rows of both."""
    labels = np.where(np.arange(23) % 8 > 4, 255, np.arange(23) % 3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(3)]))
    update = Update(SGD(0.5, gradient_accumulation_steps=2), when=lambda _, data: has_zero(data[1]))
    model.compile(update, loss)
    return model, {"x": X, "y": labels, "batch_size": 4, "shuffle": False, "class_weight": {1: 2}}


def has_zero(labels):
    return keras.ops.any(labels == 0)


def without_data():
    def loss(model, data, training):
        return keras.ops.mean((model(keras.ops.ones((1, 3))) - 1) ** 2)

    return two_layers(optimizer=Update("sgd", loss=loss)), {"steps_per_epoch": 3}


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
    ignoring,
    without_data,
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


on_one_device = functools.cache(train)


def assert_like_one_device(found, case):
    alone = on_one_device(case)
    with noted(f"In the case {case.__name__}."):
        assert_close(found["weights"], alone["weights"], 1e-6 if case is uneven else 1e-5)
        assert_close(found["history"], alone["history"])
    on_paper = {clipped: [[[-1.0]]], once_a_pass: [[[2.0]] * 24]}
    assert case not in on_paper or found["weights"] == on_paper[case]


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


def resumable(strategy, folder, callbacks=(), **budget):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = runs.network()
        model.compile({"default": Adam(0.01), "head": SGD(0.1)}, "mse", metrics=["mae"])
    checkpoint = folder and kerasloop.Checkpoint(folder, every_steps=2)
    options = {"validation_data": (X[:5], Y[:5]), "checkpoint": checkpoint, **budget}
    return runs.outcome(model, model.fit_custom(X[:20], Y[:20], 5, 3, 0, callbacks, **options))


def begun_as_released(strategy, folder):
    """In the three steps of the stored run, both replicas drew the same dropout masks."""
    with patched(replicas, _SEEDS_APART=0):
        resumable(strategy, folder, max_steps=3)
    return resumable(strategy, folder)


def moving(scope, folder, steps):
    """Returns the weights and the history of a run on arrays, and of one on a stream."""
    found = []
    for name, data in {"arrays": (X, Y, 8), "stream": (lambda: batches_of(X, Y, 8),)}.items():
        with scope():
            model = two_layers(optimizer=Adam(0.01), metrics=["mae"])
        options = {"max_steps": steps, "checkpoint": folder and folder / name, "engine": "graph"}
        history = model.fit_custom(*data, verbose=0, **options)
        found.append(runs.outcome(model, history))
    return found


def zip_in_two_calls(strategy, folder, labelled):
    """Returns the weights of a resumed run, and of an unbroken one."""

    def weights(steps, checkpoint):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = recipes.MeanTeacher.model()
        data = kerasloop.Zip({"labelled": labelled(), "unlabelled": X[:12]}, 4)
        model.fit_custom(data, max_steps=steps, checkpoint=checkpoint, verbose=0)
        return [weight.tolist() for weight in model.get_weights()]

    weights(7, folder)
    return weights(12, folder), weights(12, None)


# Who reads what


class Noted:
    """An array on disk, as far as kerasloop can tell. It notes the rows that are read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.rows = array, array.shape, array.dtype, []

    def __array__(self):
        return self[:]

    def __getitem__(self, rows):
        self.rows += np.arange(len(self.array))[rows].tolist()
        return self.array[rows]


def rows_read(strategy, rank):
    """Returns the rows that this worker gathered in training. Its seed is not the other's."""
    with strategy.scope():
        model = two_layers()
    np.random.seed(rank)
    x = Noted(X[:20])
    forget = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: x.rows.clear())
    model.fit_custom(x, Y[:20], 4, 2, 0, [forget])
    return x.rows


def other_arrays(strategy, rank):
    """The chief's arrays end two steps earlier. One device gets both workers' batches as one."""
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = two_layers(metrics=["mae"])
    data = (*SHARES[rank], 4) if strategy else (joined_shares,)
    return runs.outcome(model, model.fit_custom(*data, epochs=2, shuffle=False, verbose=0))


Features = collections.namedtuple("Features", "words bag grid name")


def unusual_batches(scope):
    """Returns the means that a step finds in batches which are no plain arrays."""

    def loss(model, data, training):
        words, bag, grid, name = data["features"]
        assert (list(data), data["nothing"], grid.shape[1]) == (["features", "nothing"], None, 2)
        found = {
            "words": tf.reduce_sum(words, axis=1),
            "bag": tf.sparse.reduce_sum(bag, axis=1),
            "grid": tf.reduce_sum(grid.to_tensor(), axis=[1, 2]),
            "name": tf.strings.length(name),
        }
        return found | {"default": tf.reduce_sum(model(tf.ones((1, 3))))}

    def batches():
        for n in (1, 2):
            words = tf.ragged.constant([[1.0] * n, [2.0, 3.0]])
            grid = tf.RaggedTensor.from_uniform_row_length(tf.concat([words, words], 0), 2)
            features = Features(words, words.to_sparse(), grid, np.array(["é" * n, "\n"]))
            yield collections.OrderedDict(features=features, nothing=None)

    with scope():
        model = two_layers(optimizer={"default": Update("sgd", loss=loss)})
    return model.evaluate_custom(batches, verbose=0)


SHARES = [X[:7], Y[:7]], [X[7:], Y[7:]]  # The chief's ends two steps earlier.


def joined_shares():
    pairs = itertools.zip_longest(*(batches_of(*one) for one in SHARES))
    return [tuple(map(np.concatenate, zip(*filter(None, pair), strict=True))) for pair in pairs]


def uneven_shares(strategy, folder=None, callbacks=()):
    """Without a strategy, one device gets both workers' batches as one."""

    def share(context):
        rows = tf.data.Dataset.from_tensor_slices(tuple(SHARES[context.input_pipeline_id]))
        return rows.batch(4).filter(lambda *_: True)  # Nobody knows its length.

    def first_only(context):
        return share(context).take(1 - context.input_pipeline_id)

    with strategy.scope() if strategy else contextlib.nullcontext():
        model = two_layers(optimizer=Adam(0.01), metrics=["mae"])
    if strategy:
        data, first = map(strategy.distribute_datasets_from_function, (share, first_only))
        whole = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)
        whole = strategy.experimental_distribute_dataset(whole)
    else:
        data, first, whole = joined_shares, (X[:4], Y[:4]), lambda: batches_of(X, Y, 6)
    history = model.fit_custom(
        data,
        epochs=3,
        verbose=0,
        callbacks=callbacks,
        validation_data={"shares": data, "first": first, "whole": whole},
        checkpoint=folder,
        engine="graph",
    )
    return runs.outcome(model, history)


def varying_lengths(strategy):
    """Only the second worker's batches vary in length, so the two trace differently."""

    def share(context):
        lengths = [2, 3, 3, 3, 3, 4] if context.input_pipeline_id else [2] * 6
        rows = tf.data.Dataset.from_tensor_slices(lengths)
        return rows.map(lambda n: (tf.ones((2, n, 1)), tf.fill((2, n, 1), float(n)))).repeat()

    with strategy.scope():
        stack = [layers.Dense(1), layers.BatchNormalization(synchronized=True), layers.Rescaling(0)]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((None, 1)), *stack]))
        model.compile("sgd", "mae")
    data = strategy.distribute_datasets_from_function(share)
    return model.fit_custom(data, steps_per_epoch=30, verbose=0).history["loss"][0]


def failing_share(strategy):
    def share(context):
        divisors = tf.data.Dataset.from_tensor_slices([1, 1 - context.input_pipeline_id])
        return divisors.map(lambda n: (X[:2] * tf.cast(1 // n, "float32"), Y[:2]))

    with strategy.scope():
        model = two_layers()
    try:
        model.fit_custom(strategy.distribute_datasets_from_function(share), verbose=0)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def bad_row(strategy):
    """Returns the warnings for a NaN that only the second worker reads."""
    x = X[:4].copy()
    x[3, 1] = np.nan
    with strategy.scope(), user_warnings() as warned:
        two_layers().fit_custom(x, Y[:4], shuffle=False, verbose=0)
    return warned


@dataclasses.dataclass
class Record:
    x: np.ndarray


def unsendable(strategy):
    with strategy.scope():
        model = two_layers()
    try:
        model.fit_custom(lambda: [(Record(X), Y)], verbose=0)
    except (TypeError, RuntimeError) as error:
        return str(error)


def sharing(strategy, rank, folder):
    resumed = []
    for stop in (3, 5):  # After the chief's share has ended, and before.
        with contextlib.suppress(KeyboardInterrupt):
            uneven_shares(strategy, folder / str(stop), callbacks=[runs.Interrupter(stop)])
        resumed.append(uneven_shares(strategy, folder / str(stop)))
    return {
        "rows": rows_read(strategy, rank),
        "other arrays": other_arrays(strategy, rank),
        "unusual": unusual_batches(strategy.scope),
        "failing": failing_share(strategy),
        "bad row": bad_row(strategy),
        "unsendable": unsendable(strategy),
        "unbroken": uneven_shares(strategy),
        "resumed": resumed,
        "varying": varying_lengths(strategy),
    }


def worker(folder, task):
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    pickle.load = pickle.loads = pickle.Unpickler = None  # Nothing that a peer sends may get there.
    if task == "cases":
        results = {case.__name__: train(case, strategy.scope) for case in CASES}
        members = enumerate([runs.Reshuffling, lambda: (X[:20], Y[:20])])
        results["zips"] = [zip_in_two_calls(strategy, folder / str(i), one) for i, one in members]
        return results | {"stops": stops(strategy, rank, folder)}
    if task == "sharing":
        return sharing(strategy, rank, folder)
    if task == "finish":
        moving(strategy.scope, folder / "moving", 8)
        steps = []
        released = resumable(strategy, folder / "released", [after_step(steps.append)])
        outcomes = resumable(strategy, folder / "run"), resumable(strategy, None)
        return *outcomes, released, begun_as_released(strategy, folder / "alike"), len(steps)
    stopper = runs.Interrupter(3, number=getattr(signal, task))
    tell = after_step(lambda batch: print("step", batch, flush=True) or time.sleep(0.05))
    return resumable(strategy, folder / "run", [tell, *[stopper] * rank])


if __name__ == "__main__":
    print("RESULT", json.dumps(worker(pathlib.Path(sys.argv[2]), sys.argv[1])), flush=True)
