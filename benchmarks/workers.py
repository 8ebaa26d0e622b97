"""Two workers on this machine: the bytes that a step exchanges, and the time with a slow input.

The bytes are all that cross the loopback interface, so let nothing else use it. On Linux:

    unshare -rn sh -c 'ip link set lo up && python benchmarks/workers.py'
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf
from measuring import Ratio, row, table, timed

import kerasloop

INPUTS, BATCH_SIZES, STEPS = 784, (32, 256, 2048), 20
SLOW_BATCH_SIZE, SLOW_STEPS, ROW_SECONDS, ROUNDS = 64, 60, 0.001, 3
SECONDS = 900


def model_in(strategy: tf.distribute.Strategy) -> Any:
    keras.utils.set_random_seed(0)
    with strategy.scope():
        stack = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((INPUTS,)), *stack]))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def arrays(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((rows, INPUTS), "float32"), rng.integers(10, size=rows)


def sources(strategy: tf.distribute.Strategy, size: int) -> dict[str, dict[str, Any]]:
    x, y = arrays(2 * size)
    rows = tf.data.Dataset.from_tensor_slices((x, y))

    def share(context: tf.distribute.InputContext) -> tf.data.Dataset:
        own = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.repeat().batch(context.get_per_replica_batch_size(size))

    whole = rows.repeat().batch(size)
    return {
        "arrays": dict(zip("xy", arrays(STEPS * size), strict=True), batch_size=size),
        "`distribute_datasets_from_function`": {
            "x": strategy.distribute_datasets_from_function(share)
        },
        "`experimental_distribute_dataset`": {"x": strategy.experimental_distribute_dataset(whole)},
        "a plain dataset, which the chief sends": {"x": whole},
    }


def loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return sum(one.bytes_sent for name, one in counters.items() if name.startswith("lo"))


def bytes_per_step(model: Any, arguments: dict[str, Any]) -> int:
    """The first epoch builds and traces. The second is counted."""
    marks: list[int] = []
    mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(loopback_bytes()))
    model.fit_custom(**arguments, epochs=2, steps_per_epoch=STEPS, callbacks=[mark], verbose=0)
    return (marks[1] - marks[0]) // STEPS


def slow_training(strategy: tf.distribute.Strategy) -> Callable[[], Any]:
    """Each row takes a millisecond to arrive, as from a slow disk."""
    model = model_in(strategy)

    def share(context: tf.distribute.InputContext) -> tf.data.Dataset:
        size = context.get_per_replica_batch_size(SLOW_BATCH_SIZE)
        x, y = arrays(size)

        def batches() -> Any:
            for _ in range(SLOW_STEPS):
                time.sleep(size * ROW_SECONDS)
                yield x, y

        specs = tf.TensorSpec(x.shape), tf.TensorSpec(y.shape, tf.int64)
        return tf.data.Dataset.from_generator(batches, output_signature=specs)

    data = strategy.distribute_datasets_from_function(share)
    return lambda: model.fit_custom(data, verbose=0)


def work(task: str) -> Any:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    if task == "time":
        train = slow_training(strategy)
        train()
        return timed(train)
    model, found = model_in(strategy), {}
    for size in BATCH_SIZES:
        for name, arguments in sources(strategy, size).items():
            found.setdefault(name, []).append(bytes_per_step(model, arguments))
    return model.count_params(), found


def launch(count: int, task: str) -> Any:
    """Returns the chief's result."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    workers = []
    for index, server in enumerate(servers):
        server.close()
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = os.environ | {"TF_CONFIG": config, "no_proxy": "127.0.0.1"}
        environment["CUDA_VISIBLE_DEVICES"] = ""  # Two workers cannot share one GPU.
        command = [sys.executable, __file__, task]
        workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    try:
        outputs = [worker.communicate(timeout=SECONDS)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return json.loads(outputs[0])


def main() -> None:
    parameters, found = launch(2, "bytes")
    print(f"The gradients are {4 * parameters:,} bytes. Bytes a step, in both directions together:")
    table("source", *(f"batch size {size}" for size in BATCH_SIZES))
    for name, counts in found.items():
        row(name, *(f"{count:,}" for count in counts))
    one, two = zip(*((launch(1, "time"), launch(2, "time")) for _ in range(ROUNDS)), strict=True)
    print(f"\nWith a slow input, two workers take {Ratio.of([*two], [*one])} of one worker's time.")


if __name__ == "__main__":
    print(json.dumps(work(sys.argv[1]))) if len(sys.argv) > 1 else main()
