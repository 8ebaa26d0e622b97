"""Starts two workers on this machine, which train one model together, on any backend.

On real hosts there is no launcher: docs/backends.md has the command for each backend.
TensorFlow's workers listen on every interface, so run them behind a firewall.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from typing import Any

import keras

BACKEND = keras.config.backend()
RANK = {"tensorflow": "TF_CONFIG", "jax": "KERAS_DISTRIBUTION_PROCESS_ID", "torch": "RANK"}[BACKEND]


def join() -> tuple[Any, bool]:
    """Returns the scope to train in, and whether this is the chief. Call it before all else."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        return strategy.scope(), strategy.cluster_resolver.task_id == 0
    keras.distribution.initialize()
    return keras.distribution.DataParallel().scope(), os.environ[RANK] == "0"


def work(epochs: int) -> None:
    import digits

    import kerasloop

    scope, is_chief = join()
    keras.utils.set_random_seed(0)
    training, validation, _ = digits.load()
    with scope:
        stack = [
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((8, 8)), *stack]))
        model.compile(
            keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        # Both have all the rows, so each takes half of every batch.
        history = model.fit_custom(*training, 100, epochs, validation_data=validation)
    if is_chief:
        print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.3f}")


def variables_of(rank: int, ports: list[int]) -> dict[str, str]:
    """Returns the environment that tells a worker who it is."""
    addresses = [f"127.0.0.1:{port}" for port in ports]
    if BACKEND == "tensorflow":
        task = {"type": "worker", "index": rank}
        return {RANK: json.dumps({"cluster": {"worker": addresses}, "task": task})}
    if BACKEND == "jax":
        return {
            RANK: str(rank),
            "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
            "KERAS_DISTRIBUTION_JOB_ADDRESSES": addresses[0],
            "JAX_COORDINATOR_BIND_ADDRESS": addresses[0],
            "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo",
            "JAX_NUM_CPU_DEVICES": "1",
        }
    return {
        RANK: str(rank),
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(ports[0]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # As under `torchrun`, the launcher has the store.
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # The loopback interface.
        "OMP_NUM_THREADS": "1",
    }


def launch(seconds: float = 300) -> int:
    """Runs this program twice, on the CPU: two workers cannot share one GPU."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    ports = [server.getsockname()[1] for server in servers]
    if BACKEND == "torch":
        from torch.distributed import TCPStore

        options = {"wait_for_workers": False, "master_listen_fd": servers[0].detach()}
        _store = TCPStore("127.0.0.1", ports[0], is_master=True, **options)
    for server in servers:
        server.close()
    shared = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *sys.argv]
    workers = [subprocess.Popen(command, env=shared | variables_of(n, ports)) for n in range(2)]
    try:
        return max(abs(worker.wait(seconds)) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    sys.exit(work(arguments.epochs) if RANK in os.environ else launch())
