"""Small models with losses of their own. None of them has a `call`."""

import keras
import tensorflow as tf
from keras import layers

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
        return self.generator(tf.sin(7 * real[:, :2]))

    def both_losses(self, real, training):
        real_score, fake_score = self.critic(real), self.critic(self.fake(real))
        return {
            "critic": tf.reduce_mean(tf.nn.softplus(-real_score) + tf.nn.softplus(fake_score)),
            "generator": tf.reduce_mean(tf.nn.softplus(-fake_score)),
            "real_score": tf.reduce_mean(real_score),
        }

    def critic_loss(self, real, training):
        fake = self.fake(real)
        between = (real + fake) / 2
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = self.critic(between)
        penalty = tf.reduce_mean((tf.norm(tape.gradient(score, between), axis=1) - 1) ** 2)
        distance = tf.reduce_mean(self.critic(fake) - self.critic(real))
        return {"critic": distance + 10 * penalty, "penalty": penalty}

    def generator_loss(self, real, training):
        return -tf.reduce_mean(self.critic(self.fake(real)))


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


class ClassicGan(keras.Model):
    """Written for plain Keras, with its own `compile`, `metrics` and `train_step`."""

    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = small(2, 3), small(3, 1)
        self.seeds = keras.random.SeedGenerator(7)
        self.d_mean, self.g_mean = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")

    @property
    def metrics(self):
        return [self.d_mean, self.g_mean]

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn

    def train_step(self, real):
        real = keras.utils.unpack_x_y_sample_weight(real)[0]
        noise = keras.random.normal((tf.shape(real)[0], 2), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_real, on_fake = self.discriminator(real), self.discriminator(self.generator(noise))
            ones = tf.ones_like(on_real)
            d_loss = self.loss_fn(ones, on_real) + self.loss_fn(0 * ones, on_fake)
            g_loss = self.loss_fn(ones, on_fake)
        for optimizer, loss, part in [
            (self.d_optimizer, d_loss, self.discriminator),
            (self.g_optimizer, g_loss, self.generator),
        ]:
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        self.d_mean.update_state(d_loss)
        self.g_mean.update_state(g_loss)
        return {"d_loss": self.d_mean.result(), "g_loss": self.g_mean.result()}


def classic_gan(mixed=True):
    keras.utils.set_random_seed(0)
    model = kerasloop.mix_in(ClassicGan()) if mixed else ClassicGan()
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02), loss)
    return model
