"""Draws the pictures of "When training goes wrong": a rate sweep, and a run that diverges."""

import argparse
import pathlib

import digits
import keras
from keras import layers

import kerasloop


def classifier(optimizer: keras.Optimizer) -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(64, "relu", name=name) for name in ("first", "second")]
    stack = [keras.Input((8, 8)), layers.Flatten(), *hidden, layers.Dense(10, name="head")]
    model = kerasloop.mix_in(keras.Sequential(stack))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(steps: int, folder: pathlib.Path) -> keras.callbacks.History:
    (x, y), _, _ = digits.load()
    folder.mkdir(parents=True, exist_ok=True)
    sweep = kerasloop.find_learning_rate(classifier(keras.optimizers.SGD()), x, y)
    sweep.plot().savefig(folder / "sweep.png", dpi=90)

    # A rate that keeps rising first kills the ReLUs, and then the loss.
    rising = keras.optimizers.schedules.ExponentialDecay(1e-2, steps // 5, 10)
    model = classifier(keras.optimizers.SGD(rising, weight_decay=0.005))
    history = model.fit_custom(x, y, 40, steps_per_epoch=steps, record_steps="layers")
    kerasloop.plot_history(history, by="step").savefig(folder / "steps.png", dpi=90)
    print(f"The pictures are in {folder}.")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--folder", type=pathlib.Path, default=pathlib.Path("runs/troubleshooting"))
    main(**vars(parser.parse_args()))
