"""Runs that tests stop and resume. As a script: `runs.py FOLDER STOP NAME...`."""

import contextlib
import json
import os
import pathlib
import signal
import sys
import warnings

import adversarial
import keras
import numpy as np
import pytest
import recipes
from helpers import BACKEND, EAGER, Tape, batches_of, constant_model, regression, targets, values
from keras import layers

import kerasloop
from kerasloop import Update

X, Y = regression(22)


class Interrupter(keras.callbacks.Callback):
    """Sends its own process a real signal at the given calls of a hook."""

    def __init__(self, at, hook="on_train_batch_end", number=signal.SIGINT):
        super().__init__()
        self.calls = 0

        def count(*_, **__):
            self.calls += 1
            if self.calls == at:
                os.kill(os.getpid(), number)

        setattr(self, hook, count)

    def state_dict(self):
        return {}  # It counts the calls in this process.

    def load_state_dict(self, state):
        pass


class Before(keras.callbacks.Callback):
    """Acts just before the run's given step, counted from 1."""

    def __init__(self, step, action):
        super().__init__()
        self.steps, self.step, self.action = 0, step, action

    def on_train_batch_begin(self, batch, logs=None):
        self.steps += 1
        if self.steps == self.step:
            self.action()


def network():
    stack = [layers.Dense(4, "tanh", name="body"), layers.BatchNormalization(), layers.Dropout(0.3)]
    stack += [layers.Dense(1, name="head")]
    return kerasloop.mix_in(keras.Sequential([keras.Input((3,)), *stack]))


def everything(folder, engine="eager", extra=(), epochs=9, every_steps=None):
    """Has all that a checkpoint must keep switched on at once. It stops early, after epoch 4."""
    keras.utils.set_random_seed(0)
    model = network()
    accumulating = keras.optimizers.Adam(0.05, gradient_accumulation_steps=2)
    updates = {"default": accumulating, "head": Update(keras.optimizers.SGD(0.1, 0.9), every=2)}
    model.compile(updates, "mse", metrics=["mae"])
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("val_far_loss", 0.5, patience=1, cooldown=2),
        keras.callbacks.EarlyStopping("val_far_loss", patience=3, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(folder / "best.keras", "val_far_loss", save_best_only=True),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        *extra,
    ]
    history = model.fit_custom(
        X[:14],
        Y[:14],
        batch_size=4,
        steps_per_epoch=3,
        epochs=epochs,
        validation_data={"near": (X[14:], Y[14:]), "far": (X[:4], -Y[:4])},
        callbacks=callbacks,
        checkpoint=kerasloop.Checkpoint(folder / "run", every_steps),
        engine=engine,
        verbose=0,
    )
    best = keras.models.load_model(folder / "best.keras")
    return {
        **outcome(model, history),
        "log": (folder / "log.csv").read_text(),
        "best": [value.tolist() for value in values(best.weights + best.optimizer.variables)],
    }


def outcome(model, history):
    variables = model.variables + model.optimizer.variables
    for name in ("d_optimizer", "g_optimizer"):
        variables += getattr(model, name).variables if hasattr(model, name) else []
    numbers = [value.tolist() for value in values(variables)]
    return {"variables": numbers, "history": history.history, "epochs": history.epoch}


def noisy_batches(normal):
    while True:
        yield normal(size=(4, 3)), normal(size=(4, 1))


class Reshuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rows = np.arange(20)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.rows[4 * index : 4 * index + 4]
        return X[rows] + np.random.normal(size=(4, 3)), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.rows)


class Stateful:
    def __init__(self):
        self.rng, self.position, self.drawn = np.random.default_rng(0), 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position, self.drawn = self.position + 1, self.drawn + 1
        return self.rng.normal(size=(4, 3)), np.random.normal(size=(4, 1))

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "position": self.position}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.position = state["rng"], state["position"]


def grain_batches():
    import grain

    return grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(1).repeat(2).batch(4)


def pipeline():
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(9).batch(2).prefetch(2)


def with_data(make_data):
    def make():
        model = network()
        model.compile("adam", "mse")
        return model, {"x": make_data(), "validation_data": make_data(), "validation_steps": 2}

    return make


def arrays():
    model, _ = with_data(tuple)()
    return model, {"x": X[:20], "y": Y[:20], "batch_size": 4, "validation_split": 0.2}


def recurrent():
    stack = [
        keras.Input(batch_shape=(2, 3, 1)),
        layers.SimpleRNN(2, stateful=True),
        layers.Dense(1),
    ]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("adam", "mse")
    chunks = batches_of(X[..., None], Y, 2)
    return model, {"x": lambda: chunks, "validation_data": (batch for batch in chunks[:2])}


def varying():
    """Unbuilt, draws from Keras's global seed, and leaves XLA when the length changes."""
    noise = layers.Lambda(lambda x: x + keras.random.normal(keras.ops.shape(x)), lambda s: s)
    noise = layers.GaussianNoise(1.0) if BACKEND == "jax" else noise  # A trace has no global seed.
    stack = [noise, layers.GlobalAveragePooling1D(), layers.Dropout(0.3), layers.Dense(1)]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile("adam", "mse")
    lengths = [3, 3, 5] + [3] * 30
    return model, {"x": ((np.random.normal(size=(4, n, 2)), Y[:4]) for n in lengths)}


def gan():
    import classic  # It needs TensorFlow.

    return classic.classic_gan(), {"x": X[:20], "batch_size": 4}


class NoisyGan(adversarial.Gan):
    def fake(self, real):
        return self.generator(keras.random.normal((real.shape[0], 2), seed=self.seeds))


def updates():
    model = NoisyGan(lazy=True)
    critic = Update("adam", loss="critic_loss", repeat=2)
    model.compile({"critic": critic, "generator": Update("adam", loss="generator_loss", every=3)})
    return model, {"x": X[:20], "batch_size": 4, "validation_data": (X[:4],)}


def zipped():
    members = {"labelled": Reshuffling(), "unlabelled": X[:12], "unused": Stateful()}
    data = {"x": kerasloop.Zip(members, batch_size=4), "validation_data": (X[:4], Y[:4])}
    return recipes.MeanTeacher.model(), data


def torch_loader():
    """Its order and its noise come from torch's global generator, as dropout does on PyTorch."""
    torch = pytest.importorskip("torch")

    def noisy(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x + torch.randn(x.shape), y

    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, 5, shuffle=True, drop_last=True, collate_fn=noisy)


RUNS = {
    "arrays": arrays,
    "pipeline": with_data(pipeline),
    "generator": with_data(lambda: noisy_batches(np.random.default_rng(1).normal)),
    "global-generator": with_data(lambda: noisy_batches(np.random.normal)),
    "pydataset": with_data(Reshuffling),
    "grain": with_data(grain_batches),
    "stateful": with_data(Stateful),
    "recurrent": recurrent,
    "varying": varying,
    "gan": gan,
    "updates": updates,
    "zipped": zipped,
    "loader": with_data(torch_loader),
}


def run(name, engine, folder, extra=()):
    """Makes 24 steps in 3 epochs."""
    keras.utils.set_random_seed(0)
    model, data = RUNS[name]()
    history = model.fit_custom(
        **data,
        steps_per_epoch=8,
        epochs=3,
        callbacks=extra,
        checkpoint=folder,
        engine=engine,
        verbose=0,
    )
    return outcome(model, history) | {"engine": history.engine}


def recorded(folder, steps, *callbacks, every_steps=None, keep=1):
    """Returns the step record of a model that outputs 0, and the same as worked out on paper."""
    history = constant_model().fit_custom(
        *targets(*range(1000)),
        batch_size=1,
        shuffle=False,
        steps_per_epoch=10**6,
        max_steps=steps,
        callbacks=callbacks,
        checkpoint=kerasloop.Checkpoint(folder, every_steps, keep=keep),
        record_steps=True,
        verbose=0,
    )
    target = np.arange(steps) % 1000.0
    return history.steps, {
        "loss": target**2,
        "learning_rate": 0 * target,
        "gradient_norm": 2 * target,
    }


class Annealing(keras.callbacks.Callback):
    """Has plain state, with which it sets the rate and a plain number of the model."""

    def __init__(self):
        super().__init__()
        self.epochs = 1

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        self.model.optimizers["default"].learning_rate = 0.1 / self.epochs
        self.model.beta = self.epochs / 2


def annealed(folder, *callbacks, **options):
    """An epoch has 3 batches, of a `Zip` whose smaller member has no short one."""

    def loss(model, data, training):
        (x, y), more = data["labelled"], data["more"]
        error = keras.ops.mean((model(x, training=training) - y) ** 2)
        return error + model.beta * keras.ops.mean(model(more) ** 2)

    keras.utils.set_random_seed(0)
    model, data = network(), kerasloop.Zip({"labelled": (X[:12], Y[:12]), "more": X[:5]}, 4)
    model.beta = 0.0
    model.compile({"default": Update("adam", loss=loss)})
    options = {"callbacks": [Annealing(), *callbacks], "checkpoint": folder, **EAGER, **options}
    return outcome(model, model.fit_custom(data, **options))


def adapted(folder, *callbacks, **options):
    """Has a frozen kernel of 4 MiB, which is shared. It repeats itself, so that it packs well."""
    keras.utils.set_random_seed(0)
    wide = layers.Dense(1024, "tanh", use_bias=False)
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1024,)), wide, layers.Dense(16)]))
    wide.kernel.assign(np.resize(np.arange(-2, 3) / 100, (1024, 1024)))
    wide.enable_lora(1)
    model.compile(keras.optimizers.SGD(0.01, gradient_accumulation_steps=2), "mse")
    x, options = np.resize(X, (12, 1024)), {"checkpoint": folder, **EAGER, **options}
    history = model.fit_custom(x, x[:, :16], 4, callbacks=callbacks, **options)
    return values(model.weights + model.optimizer.variables), history


def by_tokens(folder, *callbacks, **options):
    """Accumulates three batches. Two outputs ignore a class, and the second is first missing."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(x)
    model = kerasloop.mix_in(keras.Model(x, {k: layers.Dense(3, name=k)(hidden) for k in "ab"}))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=3), loss)
    labels = [{"a": [1, 0, 0, 2]}, {"a": [0, 0, 1, 0], "b": [2, 2, 1, 0]}, {"b": [0, 1, 0, 0]}]
    batches = [(X[:4], {key: np.array(y) for key, y in one.items()}) for one in labels]
    options = {"callbacks": callbacks, "checkpoint": folder, **EAGER, **options}
    return outcome(model, model.fit_custom(lambda: batches, **options))


def endless_grain():
    import grain

    return grain.MapDataset.source(np.arange(9.0)[:, None]).shuffle(1).repeat().batch(2)


STORED_SOURCES = {
    "chunks": lambda: {"x": np.arange(32.0)[:, None], "batch_size": 4, "shuffle": "batch"},
    "float64": lambda: {"x": (np.full((2, 1), index + 0.1) for index in range(99))},
    "endless-grain": lambda: {"x": endless_grain()},
}


def stored_source(name, folder, steps):
    keras.utils.set_random_seed(0)
    model, checkpoint = Tape(), folder and kerasloop.Checkpoint(folder, keep=1)
    model.fit_custom(**STORED_SOURCES[name](), max_steps=steps, checkpoint=checkpoint, **EAGER)
    return model.trained()


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*not .*exact")
    root, stop = pathlib.Path(sys.argv[1]), int(sys.argv[2])
    for label in sys.argv[3:]:
        with contextlib.suppress(KeyboardInterrupt):
            stopper = Interrupter(stop)
            result = run(*label.split("."), root / label, [stopper]) | {"steps": stopper.calls}
            (root / f"{label}.json").write_text(json.dumps(result))
