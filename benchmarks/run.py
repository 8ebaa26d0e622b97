"""Measures `fit_custom` beside `fit`, and prints Markdown tables. Ratios are times faster."""

import argparse
import pathlib

import cold
import engines
import everyday
import keras
import memory
import psutil
import recurrent
import replays
import saves
import tensorflow as tf
import warm
from rows import ROWS

SECTIONS = {
    "warm": lambda options: warm.measure(options.rows, options.rounds, options.chart),
    "callbacks": lambda options: everyday.measure_callbacks(options.rounds),
    "gan": lambda options: everyday.measure_gan(options.rounds),
    "cold": lambda options: cold.measure(options.rows, options.rounds),
    "long": lambda options: cold.measure(options.rows, options.rounds, steps=2000),
    "lengths": lambda options: cold.measure_lengths(options.rounds),
    "sizes": lambda options: cold.measure_sizes(options.rounds),
    "engines": lambda options: engines.measure(options.rounds),
    "recurrent": lambda options: recurrent.measure(options.rounds),
    "peaks": lambda options: memory.measure_peaks(),
    "growth": lambda options: memory.measure_growth(options.rounds),
    "endurance": lambda options: memory.measure_endurance(),
    "saves": lambda options: saves.measure(options.rounds),
    "history": lambda options: saves.measure_history(options.rounds),
    "replays": lambda options: replays.measure(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=pathlib.Path, default="runs/speed.png")
    arguments = parser.parse_args()
    print(f"Keras {keras.__version__}, TensorFlow {tf.__version__}, {psutil.cpu_count()} cores")
    for section in arguments.only:
        SECTIONS[section](arguments)
