"""Two replicas, and two real workers, beside one device."""

import functools
import json
import signal
import subprocess
import sys

import keras
import pytest
import replicated
import tensorflow as tf
from helpers import ROOT, assert_close, run_python, two_layers

pytestmark = pytest.mark.slow

NAMES = [case.__name__ for case in replicated.CASES]
SECONDS = 240

LAUNCHER = """
import json, socket, subprocess, sys, os
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
[s.close() for s in sockets]
workers = []
for index in range(2):
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    with open(f"out-{index}", "w") as out, open(f"err-{index}", "w") as err:
        env = os.environ | {"TF_CONFIG": config}
        workers.append(subprocess.Popen(sys.argv[2:], env=env, stdout=out, stderr=err))
try:
    print(json.dumps([worker.wait(int(sys.argv[1])) for worker in workers]))
finally:
    [worker.kill() for worker in workers]
"""


@functools.cache
def isolation():
    """TensorFlow's server listens on every interface, so give it none but its own loopback."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


def run_isolated(*arguments, cwd):
    return run_python(*arguments, cwd=cwd, prefix=isolation(), no_proxy="127.0.0.1")


def two_workers(folder, task):
    """Returns each worker's exit code, output and errors."""
    worker = sys.executable, replicated.__file__, task, folder
    codes = json.loads(run_isolated("-c", LAUNCHER, SECONDS, *worker, cwd=folder))
    texts = [[(folder / f"{kind}-{i}").read_text() for i in range(2)] for kind in ("out", "err")]
    return codes, *texts


def result_in(output):
    return json.loads(output.partition("RESULT ")[2])


@functools.cache
def on_one_device(name):
    return replicated.train(getattr(replicated, name))


def assert_like_one_device(results):
    for name in NAMES:
        try:
            assert_close(
                results[name]["weights"],
                on_one_device(name)["weights"],
                1e-6 if name == "uneven" else 1e-5,
            )
            assert_close(results[name]["history"], on_one_device(name)["history"])
        except AssertionError as error:
            error.add_note(f"In the case {name}.")
            raise
    assert results["clipped"]["weights"] == [[[-1.0]]]
    assert results["once_a_pass"]["weights"] == [[[2.0]] * 24]


def test_two_replicas_match_one_device_and_resume_exactly(tmp_path):
    results = result_in(run_python(replicated.__file__, "mirrored", tmp_path))
    assert_like_one_device(results)
    assert results["resumed"][0] == results["resumed"][1]
    model = two_layers(
        optimizer={"body": keras.optimizers.SGD(0.1), "head": keras.optimizers.Adam(0.01)}
    )
    model.fit(replicated.X[:20], replicated.Y[:20], 4, shuffle=False, verbose=0)
    assert_close(results["fit"], model.get_weights())


def test_two_workers_match_one_device_stop_together_and_only_the_chief_writes(tmp_path):
    codes, outputs, errors = two_workers(tmp_path, "cases")
    assert codes == [0, 0], [text[-3000:] for text in errors]
    chief, other = map(result_in, outputs)
    assert chief == other
    assert_like_one_device(chief)
    assert chief["zip"][0] == chief["zip"][1]
    assert (chief["stops"]["callback"], chief["stops"]["early stopping"]) == (3, 8)
    assert "Epoch 2/9" in outputs[0]
    assert "early stopping" in outputs[0].partition("RESULT")[0]
    assert outputs[1].startswith("RESULT")
    assert {path.name for path in tmp_path.glob("[fl]*")} == {"files-0", "log-0.csv"}
    assert {path.name for path in (tmp_path / "files-0").iterdir()} == {"model.keras", "train"}


def test_workers_resume_exactly_after_a_sigterm_to_one_and_the_death_of_one(tmp_path):
    codes, outputs, errors = two_workers(tmp_path, "SIGTERM")
    assert codes == [-signal.SIGTERM] * 2, [text[-3000:] for text in errors]
    assert outputs == ["step 0\nstep 1\nstep 2\n"] * 2
    codes, outputs, errors = two_workers(tmp_path, "SIGKILL")
    assert codes == [1, -signal.SIGKILL]
    assert outputs[1].startswith("step 3\n")
    assert "ConnectionError: Training stopped because another worker died" in errors[0]
    codes, outputs, errors = two_workers(tmp_path, "finish")
    assert codes == [0, 0], [text[-3000:] for text in errors]
    for resumed, unbroken in map(result_in, outputs):
        assert resumed == unbroken


def test_the_example_starts_two_workers_that_learn(tmp_path):
    output = run_isolated(ROOT / "examples/two_workers.py", "--epochs", 5, cwd=tmp_path)
    assert output.count("Epoch 5/5") == 1
    assert float(output.split()[-1]) > 0.85


def test_other_strategies_are_refused():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope():
        model = two_layers()
    with pytest.raises(ValueError, match="made under `OneDeviceStrategy`"):
        model.fit_custom(replicated.X, replicated.Y)
    model = two_layers()
    with strategy.scope(), pytest.raises(ValueError, match="compile the model in its scope"):
        model.fit_custom(replicated.X, replicated.Y)
