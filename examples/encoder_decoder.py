"""Stacked recurrent cells learn to reverse padded sequences of digits.

Stop it at any moment and start it again: it goes on from its checkpoint.
"""

import argparse
import pathlib

import keras
import numpy as np
from keras import layers

import kerasloop

PAD, START, VOCABULARY, LONGEST, UNITS = 0, 1, 12, 5, 64


def reversals(count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    source, target = np.full((2, count, LONGEST), PAD)
    for row, length in enumerate(np.random.randint(2, LONGEST + 1, count)):
        source[row, :length] = np.random.randint(START + 1, VOCABULARY, length)
        target[row, :length] = source[row, :length][::-1]
    so_far = np.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=START) * (target != PAD)
    return {"source": source, "so_far": so_far}, target


def pretrained_vectors() -> np.ndarray:
    """Learns vectors from which each token can be told. Real work would load GloVe, say."""
    embedding, tokens = layers.Embedding(VOCABULARY, 16), np.arange(VOCABULARY)
    model = kerasloop.mix_in(keras.Sequential([embedding, layers.Dense(VOCABULARY, "softmax")]))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit_custom(tokens, tokens, steps_per_epoch=100, batch_size=VOCABULARY, verbose=0)
    return embedding.get_weights()[0]


def stacked_cells(**options: bool) -> layers.RNN:
    layer = layers.RNN([layers.GRUCell(UNITS, dropout=0.05) for _ in range(2)], **options)
    layer.supports_masking = True  # Otherwise the mask ends here, and never reaches the loss.
    return layer


def translator(vectors: np.ndarray, train_embedding: bool) -> keras.Model:
    inputs = {
        name: keras.Input((LONGEST,), dtype="int32", name=name) for name in ("source", "so_far")
    }
    # The mask reaches the loss and the weighted metric, so that padding counts in neither.
    embedding = layers.Embedding(
        *vectors.shape, weights=[vectors], mask_zero=True, name="embedding"
    )
    embedding.trainable = train_embedding
    _, *states = stacked_cells(return_state=True)(embedding(inputs["source"]))
    decoder = stacked_cells(return_sequences=True)
    decoded = decoder(embedding(inputs["so_far"]), initial_state=keras.tree.flatten(states))
    return kerasloop.mix_in(keras.Model(inputs, layers.Dense(VOCABULARY)(decoded)))


def main(folder: pathlib.Path, epochs: int = 10, train_embedding: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = translator(pretrained_vectors(), train_embedding)
    model.compile(
        keras.optimizers.Adam(0.005, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    model.fit_custom(
        *reversals(6400),
        epochs=epochs,
        validation_data=reversals(320),
        callbacks=[keras.callbacks.TensorBoard(folder / "logs")],
        checkpoint=folder / "checkpoints",
    )
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-embedding", action="store_true")
    trains = parser.parse_args().train_embedding
    main(pathlib.Path("runs/reverse", "trained" if trains else "frozen"), train_embedding=trains)
