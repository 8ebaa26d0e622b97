"""A GAN as it is written for plain Keras on TensorFlow."""

import keras
import tensorflow as tf
from adversarial import small

import kerasloop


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
