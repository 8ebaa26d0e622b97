"""Small models with losses of their own. None of them has a `call`."""

import keras
from keras import layers, ops

import kerasloop
from kerasloop import Update


def small(inputs, outputs, name=None):
    """With `inputs=None`, the network is built at its first call."""
    stack = [layers.Dense(4, "tanh"), layers.Dense(outputs)]
    return keras.Sequential([keras.Input((inputs,)), *stack] if inputs else stack, name=name)


@keras.saving.register_keras_serializable(package="tests")
class Gan(kerasloop.CustomFitModel, keras.Model):
    def __init__(self, lazy=False, **kwargs):
        super().__init__(**kwargs)
        self.generator, self.critic = small(not lazy and 2, 3), small(not lazy and 3, 1)
        self.seeds = keras.random.SeedGenerator(7)

    def fake(self, real):
        # From the batch and not a seed, so that every engine, and a loaded model, sees the same.
        return self.generator(ops.sin(7 * real[:, :2]))

    def both_losses(self, real, training):
        real_score, fake_score = self.critic(real), self.critic(self.fake(real))
        return {
            "critic": ops.mean(ops.softplus(-real_score) + ops.softplus(fake_score)),
            "generator": ops.mean(ops.softplus(-fake_score)),
            "real_score": ops.mean(real_score),
        }

    def critic_loss(self, real, training):
        fake = self.fake(real)
        slopes = kerasloop.grad(self.critic)((real + fake) / 2)
        penalty = ops.mean((ops.norm(slopes, axis=1) - 1) ** 2)
        distance = ops.mean(self.critic(fake) - self.critic(real))
        return {"critic": distance + 10 * penalty, "penalty": penalty}

    def generator_loss(self, real, training):
        return -ops.mean(self.critic(self.fake(real)))


def wgan(repeat=5, every=1, lazy=False, **options):
    keras.utils.set_random_seed(0)
    model = Gan(lazy)
    updates = {
        "critic": Update(
            keras.optimizers.Adam(0.01, epsilon=1e-3), loss="critic_loss", repeat=repeat
        ),
        "generator": Update(keras.optimizers.Adam(0.02), loss=model.generator_loss, every=every),
    }
    model.compile(optimizer=updates, **options)
    return model
