"""The models that are measured. All end in `Dense(10)` and train with Adam."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import kerasloop

Body = Callable[[keras.KerasTensor], keras.KerasTensor]


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int | None, ...]
    body: Body
    batches: int
    batch_size: int
    vocabulary: int | None = None  # If the inputs are tokens.

    def model(self, mixed: bool, **compile_options: object) -> keras.Model:
        keras.utils.set_random_seed(0)
        inputs = keras.Input(self.shape, dtype="int32" if self.vocabulary else "float32")
        model = keras.Model(inputs, layers.Dense(10)(self.body(inputs)))
        model = kerasloop.mix_in(model) if mixed else model
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"], **compile_options)
        return model

    def data(self, batches: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns inputs with labels that can be learned, though a fifth of them are noise."""
        rng = np.random.default_rng(0)
        rows = (batches or self.batches) * self.batch_size
        labels = rng.integers(10, size=rows)
        if self.vocabulary:
            tokens = rng.integers(self.vocabulary // 10, size=(rows, *self.shape))
            inputs = (tokens * 10 + labels[:, None]).astype("int32")
        else:
            inputs = rng.standard_normal((rows, *self.shape), dtype="float32")
            inputs += 0.5 * rng.standard_normal((10, *self.shape), dtype="float32")[labels]
        return inputs, np.where(rng.random(rows) < 0.2, rng.integers(10, size=rows), labels)


def chain(make: Callable[[], list[keras.Layer]]) -> Body:
    def body(x: keras.KerasTensor) -> keras.KerasTensor:
        for layer in make():
            x = layer(x)
        return x

    return body


def dense(*widths: int) -> Body:
    return chain(lambda: [layers.Flatten(), *(layers.Dense(w, "relu") for w in widths)])


def recurrent(kind: type, *widths: int) -> Body:
    last = len(widths) - 1
    return chain(lambda: [kind(w, return_sequences=i < last) for i, w in enumerate(widths)])


def embedded(vocabulary: int, width: int, body: Body | None = None) -> Body:
    rest = body or chain(lambda: [layers.GlobalAveragePooling1D()])
    return lambda tokens: rest(layers.Embedding(vocabulary, width)(tokens))


def transformer(width: int, blocks: int, heads: int) -> Body:
    def body(x: keras.KerasTensor) -> keras.KerasTensor:
        for _ in range(blocks):
            attended = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)(x, x)
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
            fed = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(fed))
        return layers.GlobalAveragePooling1D()(x)

    return body


def convolutional(*filters: int) -> Body:
    def make() -> list[keras.Layer]:
        pairs = [(layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D()) for n in filters]
        return [*(layer for pair in pairs for layer in pair), layers.Flatten(), layers.Dropout(0.5)]

    return chain(make)


def residual(*filters: int) -> Body:
    def convolve(x: keras.KerasTensor, width: int, size: int, stride: int) -> keras.KerasTensor:
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    def body(x: keras.KerasTensor) -> keras.KerasTensor:
        x = layers.ReLU()(convolve(x, filters[0], 3, 1))
        for width in filters:
            stride = 1 if width == x.shape[-1] else 2
            inner = convolve(layers.ReLU()(convolve(x, width, 3, stride)), width, 3, 1)
            x = layers.ReLU()(inner + (x if stride == 1 else convolve(x, width, 1, stride)))
        return layers.GlobalAveragePooling2D()(x)

    return body


def normalized(width: int) -> Body:
    return chain(
        lambda: [
            layers.Dense(width, "relu"),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Dense(width, "relu"),
        ]
    )


TABULAR = Workload((30,), dense(64, 64), 1800, 32)
MLP = Workload((28, 28), dense(128), 1800, 32)
TRANSFORMER = Workload((64,), embedded(8000, 128, transformer(128, 2, 4)), 50, 16, vocabulary=8000)
LSTM = Workload((28, 28), recurrent(layers.LSTM, 121, 121), 100, 32)
RESNET = Workload((32, 32, 3), residual(16, 32, 64), 30, 32)
CNN = Workload((28, 28, 1), convolutional(32, 64), 100, 64)
WIDE = Workload((784,), normalized(1024), 50, 256)
