"""A two-layer LSTM that is handed its states, on an endless signal cut into uneven chunks.

It learns to repeat the signal three steps late. For the first three steps of a chunk, only the
states from the chunk before can tell it the answer.
"""

from collections.abc import Iterator

import keras
import numpy as np
from keras import layers, ops

import kerasloop

STREAMS, UNITS, DELAY = 16, 32, 3


def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    signal = np.zeros((STREAMS, DELAY, 1))
    while True:
        fresh = np.random.choice([-1.0, 1.0], (STREAMS, np.random.randint(5, 20), 1))
        signal = np.concatenate([signal[:, -DELAY:], fresh], axis=1)
        yield fresh, signal[:, :-DELAY]


class Echo(kerasloop.CustomFitModel, keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.lstms = [
            layers.LSTM(UNITS, return_sequences=True, return_state=True) for _ in range(2)
        ]
        self.readout = layers.Dense(1)
        # Hidden and cell states by layer. As weights, they are saved with the model.
        self.hidden = self.add_weight((2, STREAMS, UNITS), "zeros", trainable=False)
        self.cell = self.add_weight((2, STREAMS, UNITS), "zeros", trainable=False)

    def call(self, signal, hidden, cell):
        states = []
        for index, lstm in enumerate(self.lstms):
            signal, *state = lstm(signal, initial_state=[hidden[index], cell[index]])
            states.append(state)
        hidden, cell = map(ops.stack, zip(*states, strict=True))
        return self.readout(signal), hidden, cell

    def chunk_loss(self, data, training):
        signal, delayed = data
        echo, hidden, cell = self(signal, self.hidden, self.cell)
        self.hidden.assign(hidden)
        self.cell.assign(cell)
        errors = ops.square(echo - delayed)
        return {"default": ops.mean(errors), "error_at_start": ops.mean(errors[:, :DELAY])}


def main(epochs: int = 10) -> keras.callbacks.History:
    keras.utils.set_random_seed(0)
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, decay_steps=1, decay_rate=0.997)
    optimizer = keras.optimizers.Adam(rate, clipvalue=0.5)
    model = Echo()
    model.compile(optimizer={"default": kerasloop.Update(optimizer, loss=model.chunk_loss)})
    return model.fit_custom(chunks(), steps_per_epoch=100, epochs=epochs)


if __name__ == "__main__":
    main()
