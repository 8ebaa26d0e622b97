"""Measures `fit_custom` on the backend and the device that Keras uses. Prints Markdown tables."""

import argparse
import importlib
import os
import statistics
import sys

import keras
from measuring import timed
from rows import ROWS

BACKEND = keras.config.backend()
# Each section's module, its function, and the options that it takes.
SECTIONS = {
    "warm": "warm.measure rows rounds batches engine",
    "cold": "cold.measure rows rounds",
    "everyday": "everyday.measure rounds",
    "large": "large.measure rounds",
}
if BACKEND == "tensorflow":
    SECTIONS["engines"] = "engines.measure rounds"


def device_name() -> str:
    library = sys.modules[BACKEND]
    if BACKEND == "tensorflow" and (cards := library.config.get_visible_devices("GPU")):
        return library.config.experimental.get_device_details(cards[0]).get("device_name", "a GPU")
    if BACKEND == "jax" and library.default_backend() != "cpu":
        return library.devices()[0].device_kind
    if BACKEND == "torch" and library.cuda.is_available():
        return library.cuda.get_device_name()
    return f"{os.cpu_count()} CPU cores"


def product_rate(size: int = 2048) -> float:
    """Returns the GFLOP/s of a large matrix product, which no training step can pass."""
    matrix = keras.random.normal((size, size), seed=0)
    seconds = [timed(lambda: float(keras.ops.matmul(matrix, matrix)[0, 0])) for _ in range(9)]
    return 2 * size**3 / statistics.median(seconds) / 1e9


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=["warm"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, help="of a warm row; a multiple of 50")
    parser.add_argument("--engine", default="auto", help="for `fit_custom` on the warm rows")
    options = vars(parser.parse_args(arguments))
    print(
        f"Keras {keras.__version__}, {BACKEND} {sys.modules[BACKEND].__version__}, {device_name()}"
    )
    print(f"A large matrix product runs at {product_rate():.0f} GFLOP/s.")
    for section in options["only"]:
        path, *names = SECTIONS[section].split()
        module, function = path.split(".")  # Imported late, since some need Unix.
        getattr(importlib.import_module(module), function)(*map(options.get, names))


if __name__ == "__main__":
    main()
