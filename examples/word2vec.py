"""Skip-gram word2vec with a sampled NCE loss, on sentences that each keep to one topic.

Two runs give the same bits, and so does one that is stopped and started again.
"""

import math
import pathlib
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers, ops
from matplotlib import pyplot
from sklearn.decomposition import PCA

import kerasloop

TOPICS = [
    "cat dog horse mouse sheep goat fox owl",
    "red green blue yellow pink brown grey white",
    "bread cheese soup rice apple honey salt egg",
    "run jump swim climb walk crawl dance fly",
]
WORDS = " ".join(TOPICS).split()
TOPIC_OF = np.arange(len(WORDS)) // 8
WIDTH, NEGATIVES = 16, 8


def skip_grams(sentences: int = 4000) -> tuple[np.ndarray, np.ndarray]:
    """Returns each word with each of its neighbours, up to two places away."""
    topics = np.random.randint(len(TOPICS), size=(sentences, 1))
    text = 8 * topics + np.random.randint(8, size=(sentences, 6))
    left = np.concatenate([text[:, :-gap].ravel() for gap in (1, 2)])
    right = np.concatenate([text[:, gap:].ravel() for gap in (1, 2)])
    return np.concatenate([left, right]), np.concatenate([right, left])


class SkipGram(kerasloop.CustomFitModel, keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.centre = layers.Embedding(len(WORDS), WIDTH)
        self.context = layers.Embedding(len(WORDS), WIDTH, "zeros")
        self.bias = layers.Embedding(len(WORDS), 1, "zeros")
        self.seeds = keras.random.SeedGenerator()

    def nce_loss(self, data, training):
        words, neighbours = data
        negatives = keras.random.randint((NEGATIVES,), 0, len(WORDS), seed=self.seeds)
        centres = self.centre(words)[:, None]
        true = self.log_odds(centres, neighbours[:, None])
        noise = self.log_odds(centres, negatives[None])
        return ops.mean(ops.softplus(-true)) + NEGATIVES * ops.mean(ops.softplus(noise))

    def log_odds(self, centres, candidates):
        """That a candidate is a neighbour, and not one of the words drawn as noise."""
        scores = ops.sum(centres * self.context(candidates), axis=-1)
        return scores + self.bias(candidates)[..., 0] - math.log(NEGATIVES / len(WORDS))


def draw(vectors: np.ndarray, path: pathlib.Path) -> None:
    points = PCA(2).fit_transform(vectors)
    figure, axes = pyplot.subplots(figsize=(7, 7), layout="constrained")
    axes.scatter(*points.T, c=[f"C{topic}" for topic in TOPIC_OF])
    for topic, line in enumerate(TOPICS):  # A topic's words lie too close for a label each.
        centre = points[topic == TOPIC_OF].mean(axis=0)
        axes.annotate(
            line.replace(" ", "\n"), centre, (14, 0), textcoords="offset points", va="center"
        )
    axes.margins(0.2)
    figure.savefig(path)
    pyplot.close(figure)


def main(
    folder: pathlib.Path = pathlib.Path("runs/word2vec"),
    steps: int = 20_000,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> np.ndarray:
    keras.utils.set_random_seed(0)
    model = SkipGram()
    model.compile({"default": kerasloop.Update(keras.optimizers.SGD(0.3), loss=model.nce_loss)})
    board = keras.callbacks.TensorBoard(folder / "logs", histogram_freq=1, update_freq=500)
    model.fit_custom(
        *skip_grams(),
        batch_size=64,
        steps_per_epoch=2000,
        max_steps=steps,
        callbacks=[board, *callbacks],
        checkpoint=kerasloop.Checkpoint(folder / "checkpoints", every_steps=1000),
    )
    vectors = model.centre.get_weights()[0]
    draw(vectors, folder / "embedding.png")
    return vectors


if __name__ == "__main__":
    main()
