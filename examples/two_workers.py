"""Starts two workers on this machine, which train one model together.

On real hosts there is no launcher: set `TF_CONFIG` on each, and run this script there.
TensorFlow's workers listen on every interface, so run it behind a firewall.
"""

import argparse
import json
import os
import socket
import subprocess
import sys


def work(epochs: int) -> None:
    import digits
    import keras
    import tensorflow as tf

    import kerasloop

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Before any other TensorFlow call.
    keras.utils.set_random_seed(0)
    training, validation, _ = digits.load()
    with strategy.scope():
        stack = [
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((8, 8)), *stack]))
        model.compile(
            keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
    history = model.fit_custom(*training, batch_size=100, epochs=epochs, validation_data=validation)
    if strategy.cluster_resolver.task_id == 0:
        print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.3f}")


def launch() -> int:
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        addresses = [f"127.0.0.1:{free.getsockname()[1]}" for free in (one, two)]
    workers = []
    for index in range(2):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        environment = os.environ | {"TF_CONFIG": json.dumps(config)}
        workers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
    try:
        return max(abs(worker.wait(timeout=300)) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    sys.exit(work(arguments.epochs) if "TF_CONFIG" in os.environ else launch())
