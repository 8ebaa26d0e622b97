"""The automatic choice beside the other engine, on models that had no part in making its rule."""

import functools

from keras import layers
from measuring import Ratio, in_turns, row, table, timed_steps
from models import (
    Workload,
    chain,
    convolutional,
    dense,
    embedded,
    normalized,
    recurrent,
    residual,
    transformer,
)

SECONDS_A_CALL = 0.7


def separable() -> list[layers.Layer]:
    return [layers.SeparableConv1D(64, 7, activation="relu"), layers.GlobalMaxPooling1D()]


def both_ways() -> list[layers.Layer]:
    return [layers.Bidirectional(layers.LSTM(80, dropout=0.2))]


HELD_OUT = {
    "5 Dense 48, batch 20": Workload((18,), dense(*[48] * 5), 20, 20),
    "Dense 640, 320, batch 160": Workload((300,), dense(640, 320), 20, 160),
    "Dense 1280, 1280, batch 448": Workload((400,), dense(1280, 1280), 20, 448),
    "Dense 320, batch norm, dropout, batch 80": Workload((60,), normalized(320), 20, 80),
    "Conv2D 20, 40, batch 40": Workload((24, 24, 3), convolutional(20, 40), 20, 40),
    "Conv2D 3, batch 6": Workload((9, 9, 2), convolutional(3), 20, 6),
    "residual 8, 16, batch 12": Workload((16, 16, 3), residual(8, 16), 20, 12),
    "SeparableConv1D 64, batch 28": Workload((80, 24), chain(separable), 20, 28),
    "Embedding 20,000 by 48, batch 96": Workload((36,), embedded(20_000, 48), 20, 96, 20_000),
    "Embedding, bidirectional LSTM 80, batch 36": Workload(
        (24,), embedded(4000, 40, chain(both_ways)), 20, 36, 4000
    ),
    "GRU 224, batch 56": Workload((18, 40), recurrent(layers.GRU, 224), 20, 56),
    "transformer 96, 3 blocks, batch 20": Workload(
        (40,), embedded(5000, 96, transformer(96, 3, 3)), 20, 20, 5000
    ),
}


def measure(rounds: int) -> None:
    table("model", "auto chose", "its speed over the other engine's")
    for name, workload in HELD_OUT.items():
        model = workload.model(mixed=True)
        train = functools.partial(
            model.fit_custom, *workload.data(), workload.batch_size, verbose=0
        )
        chosen = train(steps_per_epoch=2).engine
        other = "graph" if chosen == "xla" else "xla"
        steps = max(3, int(SECONDS_A_CALL * workload.batches / timed_steps(train)))
        calls = {
            engine: functools.partial(train, steps_per_epoch=steps, engine=engine)
            for engine in (other, "auto")
        }
        row(name, chosen, Ratio.of(*in_turns(calls, rounds, timed_steps).values()))
