"""Runs for one process or two, on JAX and PyTorch. A worker runs `processes.py TASK FOLDER`."""

import contextlib
import datetime
import functools
import importlib
import itertools
import json
import math
import os
import pathlib
import random
import signal
import sys

import adversarial
import keras
import numpy as np
import recipes
import runs
from helpers import (
    BACKEND,
    Listed,
    after_step,
    batches_of,
    regression,
    two_layers,
    user_warnings,
    values,
)
from keras import layers, ops
from keras.optimizers import SGD, Adam
from native import CustomStep, library

import kerasloop
from kerasloop import Update
from kerasloop.utils.wrapping import wrapped

X, Y = regression(23)
RANK = int(os.environ["RANK"]) if __name__ == "__main__" else None  # None is the one process.
DRAWS = int(os.environ.get("KERASLOOP_EXAMPLES", 8)) // (2 if BACKEND == "jax" else 1)
FIRST_SEED = int(os.environ.get("KERASLOOP_SEED", 0))


def scope(auto_shards=False):
    """On PyTorch, workers need no distribution."""
    if RANK is None or (BACKEND == "torch" and not auto_shards):
        return contextlib.nullcontext()
    return keras.distribution.DataParallel(auto_shard_dataset=auto_shards).scope()


def own(*shares):
    """Returns a worker's list of batches. The one process gets both workers' batches as one."""
    if RANK is not None:
        return shares[RANK]
    pairs = ([one for one in pair if one is not None] for pair in itertools.zip_longest(*shares))
    return [keras.tree.map_structure(lambda *parts: np.concatenate(parts), *p) for p in pairs]


def stream(*shares):
    batches = own(*shares)
    return lambda: iter(batches)


def split_at(row, x=X, y=Y, size=4):
    return batches_of(x[:row], y[:row], size), batches_of(x[row:], y[row:], size)


def outcome(model, history):
    steps = {key: np.nan_to_num(v, nan=-1).tolist() for key, v in history.steps.items()}
    weights = [value.tolist() for value in values(model.trainable_weights)]
    return {"weights": weights, "history": history.history, "steps": steps}


# Cases, each of which returns a model and its arguments


def same_arrays():
    """The last batch has three rows, and the first set ends on a single one."""
    model = two_layers(optimizer=Adam(0.01, global_clipnorm=0.1), metrics=["mae"])
    model.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)
    sets = {"same": (X[:5], Y[:5]), "first": stream(batches_of(X[:4], Y[:4]), [])}
    return model, {"x": X, "y": Y, "batch_size": 4, "validation_data": sets, "record_steps": True}


def own_arrays():
    """The chief's share ends two steps early. A count of rows shows that none is counted twice."""
    rows = keras.metrics.TruePositives(thresholds=0.0, name="rows")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")]))
    model.compile(SGD(0.1, 0.9), "mse", metrics=[rows])
    batches = own(*split_at(7, X, np.ones_like(Y)))
    x, y = map(np.concatenate, zip(*batches, strict=True))
    arrays = {"x": x, "y": y, "batch_size": 4, "shuffle": False}
    return model, {"x": lambda: batches} if RANK is None else arrays


def gan():
    model = adversarial.wgan(repeat=2, every=2, lazy=True)
    return model, {"x": stream([X[:4], X[4:8], X[8:10]], [X[10:14], X[14:18]])}


def counted():
    """Most of what is ignored is the second worker's, and only it has the label 0 at first."""
    labels = np.where(np.arange(23) > 15, 255, (np.arange(23) > 3) * (np.arange(23) % 3))[::-1]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(3)]))
    optimizer = SGD(0.5, gradient_accumulation_steps=2, clipvalue=0.2)
    model.compile(Update(optimizer, when=lambda _, data: ops.any(data[1] == 0)), loss)
    return model, {"x": stream(*split_at(12, X, labels)), "record_steps": True}


def two_tasks():
    """Each batch labels one head, so the other is idle while its gradients wait."""
    inputs = keras.Input((3,))
    outputs = {name: layers.Dense(1, name=name)(inputs) for name in "ab"}
    model = kerasloop.mix_in(keras.Model(inputs, outputs))
    model.compile(Adam(0.05, gradient_accumulation_steps=2), dict.fromkeys("ab", "mse"))
    shares = (zip(share, "abaa", strict=False) for share in split_at(4, X[:20], Y[:20]))
    return model, {"x": stream(*([(x, {key: y}) for (x, y), key in one] for one in shares))}


class Custom(kerasloop.CustomFitModel, CustomStep):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x)


def custom_step():
    model = Custom()
    model.compile(SGD(0.1, clipnorm=0.5), "mse", metrics=["mae"])
    return model, {"x": stream(*split_at(8, X[:20], Y[:20]))}


def zipped():
    data = kerasloop.Zip({"labelled": (X[:8], Y[:8]), "unlabelled": -X[:15]}, {"labelled": 4})
    return recipes.MeanTeacher.model(), {"x": data, "batch_size": 6}


def auto_sharded():
    """Each worker takes every second batch."""
    batches = batches_of(X[:20], Y[:20])
    data = Listed(own(batches[::2], batches[1::2]) if RANK is None else batches)
    return two_layers(), {"x": data, "shuffle": False}


def without_data():
    def loss(model, data, training):
        return ops.mean((model(ops.ones((1, 3))) - 1) ** 2)

    return two_layers(optimizer=Update("sgd", loss=loss)), {"steps_per_epoch": 3}


def drawn(number):
    """Draws a case, and the step after which it is also stopped and resumed."""
    draw = random.Random(number)
    options = {"gradient_accumulation_steps": 3, "global_clipnorm": 0.1, "use_ema": True}
    make = functools.partial(
        Adam, 0.01, **{k: v for k, v in options.items() if draw.random() < 0.5}
    )
    optimizer = draw.choice(
        [
            make,
            lambda: keras.optimizers.LossScaleOptimizer(make(), 2.0**125),
            lambda: {"body": make(), "head": Update(SGD(0.1), every=2)},
        ]
    )
    loss = keras.losses.MeanSquaredError(draw.choice(["mean", "sum", "mean_with_sample_weight"]))
    weights = np.arange(23, dtype="float32") % 3
    row, size = draw.randrange(24), draw.choice([3, 4])
    shares = split_at(row, X, np.c_[Y, weights], size)
    shares = [[(x, y[:, :1], y[:, 1]) for x, y in share] for share in shares]
    data = draw.choice(
        [
            lambda: {"x": X, "y": Y, "sample_weight": weights, "batch_size": size + 2},
            lambda: {"x": stream(*shares)},
            lambda: {"x": Listed(own(*shares)), "shuffle": False},
        ]
    )
    choices = {"steps_per_epoch": 5, "record_steps": True, "max_block_steps": 2}
    arguments = {key: value for key, value in choices.items() if draw.random() < 0.3}
    validates = draw.random() < 0.5

    def case():
        model = two_layers(optimizer=optimizer(), loss=loss, weighted_metrics=["mae"])
        sets = {"validation_data": {"own": stream(*shares[::-1])}} if validates else {}
        return model, data() | arguments | sets

    case.__name__ = f"drawn {number}"
    return case, draw.randrange(1, 6)


DRAWN = dict(map(drawn, range(FIRST_SEED * DRAWS, (FIRST_SEED + 1) * DRAWS)))
CASES = [same_arrays, own_arrays, gan, counted, two_tasks, custom_step, zipped, auto_sharded]
CASES += [without_data, *DRAWN]


def train(case, **options):
    with scope(auto_shards=case is auto_sharded):
        keras.utils.set_random_seed(0)
        model, arguments = case()
        return outcome(model, model.fit_custom(epochs=2, verbose=0, **arguments, **options))


def cases(folder):
    found = {case.__name__: train(case) for case in CASES}
    for case, stop in DRAWN.items():
        train(case, max_steps=stop, checkpoint=folder / case.__name__)
        found[f"{case.__name__}, resumed"] = train(case, checkpoint=folder / case.__name__)
    return found


# What else workers do


def error_of(call, *arguments, **options):
    try:
        call(*arguments, verbose=0, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def renamed():
    """Returns the weights after `fit` and after `fit_custom`, for scripts that both run."""
    scripts = {
        "own step": lambda: (custom_step()[0], Listed(own(*split_at(8, X[:16], Y[:16])))),
        "auto": lambda: (two_layers(), Listed(batches_of(X[:16], Y[:16]))),
    }
    if BACKEND == "torch":
        scripts |= {"own step": wrapped_step, "sampler": sampled, "updates": sampled_updates}
    found = {}
    for (name, script), method in itertools.product(scripts.items(), ["fit", "fit_custom"]):
        with scope(auto_shards=name == "auto"):
            keras.utils.set_random_seed(0)
            model, data = script()
            getattr(model, method)(data, epochs=2, shuffle=False, verbose=0)
            found.setdefault(name, []).append([w.tolist() for w in values(model.weights)])
    return found


def sampled(size=4, **options):
    """The workers begin with different weights, as they do if the script sets no seed."""
    tools = library.utils.data
    rows = tools.TensorDataset(*map(library.tensor, (X[:16], Y[:16])))
    sampler = tools.DistributedSampler(rows, 1 if RANK is None else 2, RANK or 0, shuffle=False)
    return two_layers(seed=RANK or 0, **options), tools.DataLoader(rows, size, sampler=sampler)


def sampled_updates():
    return sampled(optimizer={"body": SGD(0.1), "head": Adam(0.01)})


def wrapped_step():
    """It uses Keras's `DistributedDataParallel`, and torch's own clipping and optimizer."""

    class Wrapped(Custom):
        def train_step(self, data):
            self.ddp_model.zero_grad()
            loss = ((self.ddp_model(data[0]) - data[1]) ** 2).mean()
            loss.backward()
            trained = [weight.value for weight in self.trainable_weights]
            library.nn.utils.clip_grad_norm_(trained, 1.0)
            library.optim.SGD(trained, 0.1).step()
            return {"loss": loss}

    model, data = Wrapped(), sampled()[1]
    model.compile()
    return model, data


def stops(folder):
    """Returns the step at which this worker stopped, for each cause that only one worker has."""
    model, found = two_layers(optimizer=SGD(0.0)), {}

    def stop(batch):
        model.stop_training = RANK == 1 and batch == 2

    writers = [
        keras.callbacks.ModelCheckpoint(folder / f"files-{RANK}/model.keras"),
        keras.callbacks.CSVLogger(folder / f"log-{RANK}.csv"),
        keras.callbacks.EarlyStopping("loss", 1e-3, 1, verbose=1, restore_best_weights=True),
    ]
    for cause, arguments in {
        "callback": {"callbacks": [after_step(stop)], "epochs": 9},
        "early stopping": {"callbacks": writers, "epochs": 9, "verbose": 1},
        "time": {"max_time": 0.3 if RANK else 3600},
    }.items():
        model.optimizer.iterations.assign(0)
        model.fit_custom(X[:16], Y[:16], 4, **{"verbose": 0, **arguments})
        found[cause] = int(model.optimizer.iterations.numpy())

    def interrupting():  # No hook runs, so the workers do not agree after each step.
        for index in itertools.count():
            if RANK and index == 5:
                os.kill(os.getpid(), signal.SIGINT)
            yield X[:4], Y[:4]

    with contextlib.suppress(KeyboardInterrupt):
        model.fit_custom(interrupting, max_steps=10**6, verbose=0)
    return found | {"Ctrl-C": int(model.optimizer.iterations.numpy())}


def refusals():
    model, x = two_layers(), X[:4].copy()
    x[1, 2] = np.nan if RANK else 0
    with user_warnings() as warned:
        model.fit_custom(lambda: [(x, Y[:4])], verbose=0)
    found = {
        "bad row": warned,
        "nesting": error_of(model.fit_custom, lambda: [(X, Y, Y[:, 0])[: 2 + RANK]]),
        "failing": error_of(model.fit_custom, lambda: ((X // n, Y) for n in [1, 1 // (1 - RANK)])),
        "empty": error_of(model.fit_custom, Listed([])),
    }
    with scope(auto_shards=True):
        found["auto"] = error_of(two_layers().fit_custom, stream(*split_at(8)))
    return found


def built_by_step():
    class Late(kerasloop.CustomFitModel, keras.Model):
        def train_step(self, data):
            trained = self.dense(data).sum(), [weight.value for weight in self.dense.weights]
            self.optimizer.apply(library.autograd.grad(*trained), self.dense.weights)

    keras.utils.set_random_seed(RANK)
    model = Late()
    model.dense = layers.Dense(2)
    model.compile("sgd")
    model.fit_custom(X + RANK, batch_size=8, verbose=0)
    return values(model.weights)


def torch_only():
    """Returns the size of each reduction in six steps, and the sums of two kinds of masks."""
    sizes, masks = [], []

    def noting(reduce, tensor, **options):
        sizes.append(tensor.numel())
        return reduce(tensor, **options)

    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(100)]))
    model.compile(SGD(0.1, gradient_accumulation_steps=3), "mse")
    with wrapped([library.distributed], "all_reduce", noting):
        model.fit_custom(X[:12], Y[:12], 2, verbose=0)
    model.fit_custom(X[:2], Y[:2], verbose=0)  # Its gradients wait.

    def loss(model, data, training):
        masks.extend(one(ops.ones(64), training=True).tolist() for one in dropouts)
        return ops.mean(model(data))

    dropouts = layers.Dropout(0.5), layers.Dropout(0.5, seed=1)
    two_layers(optimizer=Update("sgd", loss=loss)).fit_custom(X[:4], verbose=0)
    layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["rows", "units"]))
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="rows").scope():
        refusal = error_of(two_layers().fit_custom, X, Y)
    alike = [*values(model.optimizer.variables), library.rand(3), *built_by_step()]
    alike = [one.tolist() for one in alike]
    return {"sizes": sizes, "masks": masks, "alike": alike, "model parallel": refusal}


def sharded(folder, steps):
    """Returns the outputs of a model with its kernels in halves, and the most that a device held.

    That is in kernels, of which the model has four, one of them frozen.
    """
    with contextlib.ExitStack() as stack:
        if RANK is not None:
            mesh = keras.distribution.DeviceMesh((1, 2), ["rows", "units"])
            layouts = keras.distribution.LayoutMap(mesh)
            layouts[".*wide.*kernel"] = None, "units"
            parallel = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="rows")
            stack.enter_context(parallel.scope())
        keras.utils.set_random_seed(0)
        wide = [layers.Dense(1024, "tanh", name=f"wide_{n}", trainable=n != 1) for n in range(5)]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), *wide, layers.Dense(1)]))
        model.compile(SGD(0.001), "mse")
        largest = [0]

        def noting(call, *arguments, **options):
            result = call(*arguments, **options)
            shapes = (array.sharding.shard_shape(array.shape) for array in library.live_arrays())
            largest.append(max(map(math.prod, shapes)) / 1024**2)
            return result

        stack.enter_context(wrapped([layer.kernel for layer in wide], "_direct_assign", noting))
        messages = importlib.import_module("jax.experimental.multihost_utils")
        stack.enter_context(wrapped([messages], "broadcast_one_to_all", noting))
        history = model.fit_custom(X[:8], Y[:8], 4, max_steps=steps, verbose=0, checkpoint=folder)
        return history.history["loss"], max(largest)


def others(folder):
    with scope():
        found = {"stops": stops(folder), "refusals": refusals()}
    found["renamed"] = renamed()
    if BACKEND == "torch":
        return found | torch_only()
    sharded(folder / "sharded", 3)
    outcomes = sharded(folder / "sharded", 6), sharded(None, 6)
    return found | {"sharded": outcomes}


# Stopping, resuming and moving


def resumable(folder, callbacks=()):
    """Has dropout, moving means, waiting gradients, and a share that ends early."""
    with scope():
        keras.utils.set_random_seed(0)
        model = runs.network()
        optimizers = {"default": Adam(0.01, gradient_accumulation_steps=2), "head": SGD(0.1)}
        model.compile(optimizers, "mse", metrics=["mae"])
        checkpoint = folder and kerasloop.Checkpoint(folder, every_steps=2)
        x, y = (X[:8], Y[:8]) if RANK == 0 else (X[7:], Y[7:])
        history = model.fit_custom(x, y, 4, 3, 0, callbacks, checkpoint=checkpoint)
        return runs.outcome(model, history)


def moving(folder, steps):
    """Returns the ends of a run on arrays and of one on shares. A third has other shares."""
    found = []
    for name, data in {
        "arrays": (X[:20], Y[:20], 4),
        "shares": (stream(*split_at(8, X[:16], Y[:16], 2)),),
        "recut": (Listed(batches_of(X[:16], Y[:16])[RANK or 0 :: 1 if RANK is None else 2]),),
    }.items():
        with scope():
            model = two_layers(optimizer=Adam(0.01, gradient_accumulation_steps=4), metrics=["mae"])
            options = {"max_steps": steps, "checkpoint": folder and folder / name}
            found.append(outcome(model, model.fit_custom(*data, verbose=0, **options)))
    return found[:2], len(found[2]["history"]["loss"])


def worker(folder, task):
    if BACKEND == "torch":
        store = library.distributed.FileStore(str(folder / f"store-{task}"), 2)
        limit = datetime.timedelta(seconds=60)
        library.distributed.init_process_group("gloo", None, limit, 2, RANK, store)
    else:
        library.config.update("jax_cpu_collectives_implementation", "gloo")
        library.config.update("jax_num_cpu_devices", 1)
        address = os.environ["COORDINATOR"]
        library.distributed.initialize(address, 2, RANK, coordinator_bind_address=address)
    if task in ("cases", "others"):
        return globals()[task](folder)
    if task == "finish":
        moving(folder / "moving", 7)
        return resumable(folder / "run"), resumable(None)
    stopper = runs.Interrupter(3, number=getattr(signal, task))
    tell = after_step(lambda batch: print("step", batch, flush=True))
    return resumable(folder / "run", [tell, *[stopper] * RANK])


if __name__ == "__main__":
    print("RESULT", json.dumps(worker(pathlib.Path(sys.argv[2]), sys.argv[1])), flush=True)
    if BACKEND == "jax":
        library.distributed.shutdown()  # A forked process skips what `atexit` holds.
