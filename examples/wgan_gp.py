"""A Wasserstein GAN with a gradient penalty learns to draw digits, with no hand-written step."""

import pathlib

import digits
import keras
import numpy as np
from keras import layers, ops
from matplotlib import pyplot

import kerasloop

CODE = 16


def network(inputs: int, last: layers.Layer) -> keras.Sequential:
    hidden = [layers.Dense(128, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, last])


class WganGp(kerasloop.CustomFitModel, keras.Model):
    def __init__(self, **kwargs) -> None:
        super().__init__(**kwargs)
        self.generator = network(CODE, layers.Dense(64, "sigmoid"))
        self.critic = network(64, layers.Dense(1))
        self.seeds = keras.random.SeedGenerator()

    def sample(self, count):
        return self.generator(keras.random.normal((count, CODE), seed=self.seeds))

    def critic_loss(self, real, training):
        count = ops.shape(real)[0]
        fake = self.sample(count)
        between = real + keras.random.uniform((count, 1), seed=self.seeds) * (fake - real)
        slopes = kerasloop.grad(self.critic)(between)
        penalty = ops.mean((ops.norm(slopes, axis=1) - 1) ** 2)
        distance = ops.mean(self.critic(real) - self.critic(fake))
        return {"critic": 10 * penalty - distance, "distance": distance, "penalty": penalty}

    def generator_loss(self, real, training):
        return -ops.mean(self.critic(self.sample(ops.shape(real)[0])))


def main(folder: pathlib.Path = pathlib.Path("runs/wgan"), epochs: int = 10) -> np.ndarray:
    keras.utils.set_random_seed(0)
    (images, _), _, _ = digits.load()
    model = WganGp()
    for_critic, for_generator = (keras.optimizers.Adam(1e-3, 0.5, 0.9) for _ in range(2))
    model.compile(
        optimizer={
            "critic": kerasloop.Update(for_critic, loss=model.critic_loss, repeat=5),
            "generator": kerasloop.Update(for_generator, loss=model.generator_loss),
        }
    )
    model.fit_custom(images.reshape(-1, 64), batch_size=60, steps_per_epoch=500, epochs=epochs)

    samples = ops.convert_to_numpy(model.sample(100)).reshape(100, 8, 8)
    grid = np.block(
        [list(row) for row in np.pad(samples, [(0, 0), (1, 1), (1, 1)]).reshape(10, 10, 10, 10)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    pyplot.imsave(folder / "samples.png", np.kron(grid, np.ones((5, 5))), cmap="gray_r")
    return samples


if __name__ == "__main__":
    main()
