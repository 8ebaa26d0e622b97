"""A small GAN of two updates, beside `fit` with a hand-written step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from measuring import Ratio, check_same_work, in_turns, row, table
from rows import Trainer

import kerasloop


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


def measure(rounds: int) -> None:
    real = np.random.default_rng(0).normal(size=(32_000, 16)).astype("float32")
    by_hand, model = HandWrittenGan(), kerasloop.mix_in(Gan())
    by_hand.compile()
    model.compile(
        {
            name: kerasloop.Update(keras.optimizers.Adam(1e-4), loss=f"{name}_loss")
            for name in ("critic", "generator")
        }
    )
    sides = {"fit": by_hand, "fit_custom": model}
    trainers = {side: Trainer(one, lambda: {"x": real}) for side, one in sides.items()}
    seconds = in_turns(trainers, rounds, Trainer.time_steps)
    steps = [int(by_hand.adams[1].iterations), int(model.optimizers["generator"].iterations)]
    check_same_work("GAN", steps, [m.history.history["critic_loss"][-1] for m in (by_hand, model)])
    table("GAN", "`fit_custom`", "engine")
    row(
        "two updates, beside a hand-written step", Ratio.of(*seconds.values()), model.history.engine
    )
