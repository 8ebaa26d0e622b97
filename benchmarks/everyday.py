"""Speed with what people really use: a live bar, validation and callbacks; and a small GAN."""

import contextlib
import fcntl
import os
import pathlib
import pty
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from measuring import Ratio, check_same_work, in_turns, row, table
from rows import ROWS, check_sides

import kerasloop


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """Sends the output to a real terminal that nobody looks at."""
    controller, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(["cat"], stdin=controller, **quiet),
        open(device, "w", encoding="utf-8") as screen,
        contextlib.redirect_stdout(screen),
    ):
        yield
    os.close(controller)


def measure_callbacks(rounds: int) -> None:
    x, y = ROWS["tabular"].workload.data(400)
    sets = {"a": (x[:6400], y[:6400]), "b": (x[6400:], y[6400:])}
    sides = {side: ROWS["tabular"].trainer(side) for side in ("fit", "fit_custom")}

    def equipped(side: str, folder: pathlib.Path) -> None:
        callbacks = [
            keras.callbacks.EarlyStopping(patience=9),
            keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.TerminateOnNaN(),
        ]
        data = sets if side == "fit_custom" else (x, y)  # `fit` gets the same rows as one set.
        sides[side](verbose=1, callbacks=callbacks, validation_data=data)

    with tempfile.TemporaryDirectory() as directory, terminal():
        calls = {f"{side} bare": trainer for side, trainer in sides.items()}
        calls |= {side: lambda side=side: equipped(side, pathlib.Path(directory)) for side in sides}
        seconds = in_turns(calls, rounds)
    check_sides("callbacks", sides)
    table("tabular", "`fit_custom`")
    row("bare", Ratio.of(seconds["fit bare"], seconds["fit_custom bare"]))
    row("live bar, two sets, four callbacks", Ratio.of(seconds["fit"], seconds["fit_custom"]))


class Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        keras.utils.set_random_seed(0)
        self.generator = keras.Sequential(
            [keras.Input((8,)), layers.Dense(64, "relu"), layers.Dense(16)]
        )
        self.critic = keras.Sequential(
            [keras.Input((16,)), layers.Dense(64, "relu"), layers.Dense(1)]
        )
        self.seeds = keras.random.SeedGenerator(0)

    def fake_score(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 8), seed=self.seeds)
        return self.critic(self.generator(noise))

    def critic_loss(self, real, training):
        return tf.reduce_mean(
            tf.nn.softplus(-self.critic(real)) + tf.nn.softplus(self.fake_score(real))
        )

    def generator_loss(self, real, training):
        return tf.reduce_mean(tf.nn.softplus(-self.fake_score(real)))


class HandWrittenGan(Gan):
    def __init__(self) -> None:
        super().__init__()
        self.adams = [keras.optimizers.Adam(1e-4) for _ in range(2)]
        self.means = [keras.metrics.Mean(f"{name}_loss") for name in ("critic", "generator")]

    def train_step(self, real):
        turns = [(self.critic_loss, self.critic), (self.generator_loss, self.generator)]
        for (loss_of, part), adam, mean in zip(turns, self.adams, self.means, strict=True):
            with tf.GradientTape() as tape:
                loss = loss_of(real, True)
            adam.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            mean.update_state(loss)
        return {mean.name: mean.result() for mean in self.means}


def measure_gan(rounds: int) -> None:
    real = np.random.default_rng(0).normal(size=(32_000, 16)).astype("float32")
    by_hand, model = HandWrittenGan(), kerasloop.mix_in(Gan())
    by_hand.compile()
    model.compile(
        {
            name: kerasloop.Update(keras.optimizers.Adam(1e-4), loss=f"{name}_loss")
            for name in ("critic", "generator")
        }
    )
    calls = {
        "fit": lambda: by_hand.fit(real, verbose=0),
        "fit_custom": lambda: model.fit_custom(real, verbose=0),
    }
    seconds = in_turns(calls, rounds)
    steps = [int(by_hand.adams[1].iterations), int(model.optimizers["generator"].iterations)]
    check_same_work("GAN", steps, [m.history.history["critic_loss"][-1] for m in (by_hand, model)])
    table("GAN", "`fit_custom`", "engine")
    row(
        "two updates, beside a hand-written step", Ratio.of(*seconds.values()), model.history.engine
    )
