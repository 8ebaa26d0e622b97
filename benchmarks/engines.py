"""The automatic choice beside both engines, on models that had no part in making its rule."""

from keras import layers
from measuring import Ratio, in_turns, row, table, timed
from models import Workload, attention, chain, convolutional, dense, embedded, normalized, recurrent

SECONDS_A_CALL = 0.7


def text_convolution() -> list[layers.Layer]:
    return [layers.Conv1D(48, 5, activation="relu"), layers.GlobalMaxPooling1D()]


FURTHER = {
    "8 Dense 32, batch 16": Workload((12,), dense(*[32] * 8), 0, 16),
    "Dense 384, 192, batch 96": Workload((200,), dense(384, 192), 0, 96),
    "Dense 1536, 768, batch 384": Workload((512,), dense(1536, 768), 0, 384),
    "Dense 96, batch norm, dropout, batch 48": Workload((40,), normalized(96), 0, 48),
    "Conv2D 24, 48, batch 24": Workload((20, 20, 3), convolutional(24, 48), 0, 24),
    "Conv2D 4, batch 8": Workload((10, 10, 1), convolutional(4), 0, 8),
    "Embedding, Conv1D 48, batch 40": Workload(
        (40,), embedded(3000, 24, chain(text_convolution)), 0, 40, 3000
    ),
    "Embedding 8,000 by 32, batch 256": Workload((50,), embedded(8000, 32), 0, 256, 8000),
    "Embedding, GRU 48, batch 24": Workload(
        (30,), embedded(2000, 24, recurrent(layers.GRU, 48)), 0, 24, 2000
    ),
    "SimpleRNN 40, 40, batch 12": Workload((40, 6), recurrent(layers.SimpleRNN, 40, 40), 0, 12),
    "LSTM 192, batch 96": Workload((16, 32), recurrent(layers.LSTM, 192), 0, 96),
    "attention 96, batch 12": Workload((48, 20), attention(96, 1, 3), 0, 12),
}


def measure(rounds: int) -> None:
    table("model", "auto chose", "its speed over the other engine's", "within 15% of the better")
    for name, workload in FURTHER.items():
        model, (x, y) = workload.model(mixed=True), workload.data(20)

        def train(engine: str, steps: int, data=(x, y, workload.batch_size), model=model) -> str:
            return model.fit_custom(*data, steps_per_epoch=steps, engine=engine, verbose=0).engine

        chosen = train("auto", 2)
        other = "graph" if chosen == "xla" else "xla"
        steps = max(3, int(SECONDS_A_CALL * 10 / timed(lambda train=train: train("auto", 10))))
        calls = {e: lambda e=e, n=steps, train=train: train(e, n) for e in (other, "auto")}
        ratio = Ratio.of(*in_turns(calls, rounds).values())
        row(name, chosen, ratio, "yes" if ratio.median >= 1 / 1.15 else "no")
