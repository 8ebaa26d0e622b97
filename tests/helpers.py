"""Tiny models and data, and ways to compare runs."""

import contextlib
import functools
import gc
import itertools
import os
import pathlib
import re
import resource
import signal
import subprocess
import sys
import time
import warnings

import forking
import keras
import numpy as np
import pytest
from keras import layers, ops
from packaging.version import Version

import kerasloop
from kerasloop import _keras
from kerasloop.checkpoint.store import Store

gc.freeze()  # Tracing makes much garbage, and each collection would walk all of TensorFlow.
gc.set_threshold(200_000)

ROOT = pathlib.Path(__file__).parent.parent
BACKEND = keras.config.backend()
# The engines that run several steps at a time. `torch.compile` is slow, and has tests of its own.
BLOCKWISE = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}[BACKEND]
FIT_ENGINE, AUTO_ENGINE = BLOCKWISE[0], BLOCKWISE[-1]  # What `fit`, and "auto", take on a CPU.
# What "auto" takes for a few steps of a model that has none of the user's code.
PLAIN_ENGINE = "graph" if BACKEND == "torch" and "simulation" not in sys.modules else AUTO_ENGINE
ENGINES = list(dict.fromkeys(["eager", *BLOCKWISE]))
FIT_ENGINES = ENGINES[:2]
EAGER = {"verbose": 0, "engine": "eager"}  # For tests of the loop, which need no trace.


def keras_is_before(version):
    return Version(keras.__version__) < Version(version)


def needs_keras(version):
    return pytest.mark.skipif(keras_is_before(version), reason=f"needs Keras {version}")


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"is about {' and '.join(backends)}")


# A test that keeps tensors on the host, or asks more of a device than a simulated one can do.
on_host = pytest.mark.skipif("simulation" in sys.modules, reason="needs the CPU")


def compiled_for(engine):
    """Returns the arguments of `compile` that choose an engine, for `fit` too."""
    return {"run_eagerly": engine == "eager", "jit_compile": engine in ("xla", "compile")}


def without_kernels(is_meant=True):
    """Lets `torch.compile` trace, but spares the minute that building C++ takes."""
    if BACKEND != "torch":
        return contextlib.nullcontext()
    return sys.modules["torch"].compiler.set_stance(force_backend="aot_eager" if is_meant else None)


def portable(step):
    """Gives a step that assigns to variables the form that Keras asks for on this backend."""

    def on_jax(model, state, data):
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] * (len(state) == 4) + [model.metrics_variables]
        mapping = zip(itertools.chain(*groups), itertools.chain(*state), strict=True)
        with keras.StatelessScope(list(mapping)):
            return step(model, data), tuple([v.value for v in group] for group in groups)

    return on_jax if BACKEND == "jax" else step


def with_logs(result, **more):
    """Adds logs to what a step in the backend's own form returned."""
    return (result[0] | more, result[1]) if BACKEND == "jax" else result | more


def dropout_as_in_fit(rate):
    """On PyTorch, `fit` itself draws from the generator that dropout without a seed uses."""
    return layers.Dropout(rate, seed=1 if BACKEND == "torch" else None)


def seed_everything(seed=0):
    keras.utils.set_random_seed(seed)
    _keras.swap_global_seed_generator(None)  # Keras 3.11 leaves it as it was.


def regression(rows=24, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype("float32")
    return x, (x @ [[1.0], [-2.0], [0.5]]).astype("float32")


def batches_of(x, y, size=4):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


class Listed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches, self.before_read = batches, lambda: None

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.before_read()
        return self.batches[index]


def two_layers(mixed=True, optimizer="sgd", loss="mse", seed=0, **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(4, "tanh", name="body"), layers.Dense(1, name="head")]
    )
    model = kerasloop.mix_in(model) if mixed else model
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def constant_model(**options):
    """Outputs 0 for ever, so that the mean squared error is the mean of the squared targets."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,)), dense]))
    model.compile(keras.optimizers.SGD(0.0), "mse", **options)
    return model


def targets(*values, rows=1):
    y = np.repeat(np.array(values, "float32"), rows)[:, None]
    return np.ones_like(y), y


def numbered(index, rows=2):
    return np.full((rows, 1), index, "float32"), np.zeros((rows, 1), "float32")


def counting(stop=None, drawn=None):
    index = 0
    while index != stop:
        if drawn is not None:
            drawn.append(index)
        yield numbered(index)
        index += 1


class Tape(kerasloop.CustomFitModel, keras.Model):
    """Writes the first number of each trained batch into a weight, so no callback need watch."""

    def __init__(self, **options):
        super().__init__()
        self.tape = self.add_weight((2048,), "zeros", trainable=False)
        self.count = self.add_weight((), "zeros", dtype="int32", trainable=False)
        self.built = True
        self.compile(**options)

    @portable
    def train_step(self, data):
        return self.step(data)

    def step(self, data):
        first = ops.cast(ops.reshape(keras.tree.flatten(data)[0], (-1,))[0], "float32")
        self.tape.assign(ops.where(ops.arange(2048) == self.count % 2048, first, self.tape.value))
        self.count.assign_add(1)
        return {"loss": first, "steps": self.count + 0}

    @portable
    def test_step(self, data):
        return {"loss": ops.mean(keras.tree.flatten(data)[0])}

    def trained(self):
        return self.tape.numpy()[: int(self.count)].astype(int).tolist()

    def rewind(self):
        self.count.assign(0)
        return self


def call_in_step(function):
    """Runs Python at each step of a compiled engine, for which `keras.ops` has no way."""
    if BACKEND == "tensorflow":
        sys.modules["tensorflow"].py_function(function, [], [])
    elif BACKEND == "jax":
        sys.modules["jax"].debug.callback(function)
    else:
        function()


class SlowTape(Tape):
    """Its steps take so long that the next batches are always read meanwhile."""

    def step(self, data):
        call_in_step(lambda: time.sleep(0.01))
        return super().step(data)


def epoch_lengths(history):
    return np.diff([0, *history.history.get("steps", [])]).astype(int).tolist()


class Calls(keras.callbacks.Callback):
    """Records every hook with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []
        for phase in ("train", "test"):
            for hook in (f"{phase}", f"{phase}_batch", "epoch"):
                for edge in ("begin", "end"):
                    setattr(self, f"on_{hook}_{edge}", self._recorder(f"{hook}_{edge}"))

    def _recorder(self, name):
        def record(*args, logs=None):
            index = args[0] if args and isinstance(args[0], int) else None
            logs = next((arg for arg in args if isinstance(arg, dict)), logs)
            self.calls.append((name, index, dict(logs or {})))

        return record

    def of(self, name):
        return [(index, logs) for hook, index, logs in self.calls if hook == name]


def after_step(action):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: action(batch))


class Crash(Exception):
    """An error that a run survives with a save."""


class Kill(BaseException):
    """Ends a run as SIGKILL would, without a save."""


def raising(error, at, hook="on_train_batch_end"):
    """Returns a callback that raises at the given call of a hook, counted from 1."""
    callback, calls = keras.callbacks.Callback(), itertools.count(1)

    def count(*_, **__):
        if next(calls) == at:
            raise error

    setattr(callback, hook, count)
    return callback


@contextlib.contextmanager
def disk_full_at(size, match="too large"):
    """Expects the error for a file that grows past that size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError, match=match):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def saves(folder):
    return sorted(folder.glob("kerasloop-0*"))


def saved_step(folder):
    newest = Store(folder, keep=1).newest()
    return newest and newest.state["progress"]["step"]


def saved_steps(path):
    return int(keras.models.load_model(path).optimizer.iterations)


def scalars(folder):
    tf, found = pytest.importorskip("tensorflow"), {}
    for path in sorted(folder.glob("events*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                if value.metadata.plugin_data.plugin_name == "scalars":
                    found.setdefault(value.tag, {})[event.step] = float(
                        tf.make_ndarray(value.tensor)
                    )
    return found


def values(variables):
    return [np.asarray(keras.ops.convert_to_numpy(variable)) for variable in variables]


def assert_close(actual, expected, tolerance=1e-5, equal_nan=False):
    """Compares nested numbers, models or histories. A tolerance of 0 asks for the same bits."""
    if isinstance(actual, keras.Model):
        actual, expected = values(actual.weights), values(expected.weights)
    elif isinstance(actual, keras.callbacks.History):
        assert actual.epoch == expected.epoch
        actual, expected = actual.history, expected.history
    if isinstance(actual, dict):
        assert sorted(actual) == sorted(expected)
        for key in actual:
            with noted(f"at {key!r}"):
                assert_close(actual[key], expected[key], tolerance, equal_nan)
    elif isinstance(actual, list | tuple):
        assert len(actual) == len(expected)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            with noted(f"at {index}"):
                assert_close(*pair, tolerance, equal_nan)
    elif actual is None or isinstance(actual, str):
        assert actual == expected
    else:
        actual, expected = (values([x])[0] if ops.is_tensor(x) else x for x in (actual, expected))
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan)


@contextlib.contextmanager
def noted(place):
    try:
        yield
    except AssertionError as error:
        error.add_note(place)
        raise


@contextlib.contextmanager
def user_warnings():
    """Collects the text of the warnings that are meant for the user."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is UserWarning]


def warns_of_no_weights():
    """Keras's own step says that nothing is trainable, except on JAX."""
    return contextlib.nullcontext() if BACKEND == "jax" else pytest.warns(match="trainable")


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def child_environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **variables}


def run_python(*arguments, cwd=None, prefix=(), **variables):
    """Returns the output of a new process. Only one with settings of its own imports Keras."""
    arguments = list(map(str, arguments))
    if prefix or variables or arguments[0] == "-W":
        command, environment = [*prefix, sys.executable, *arguments], child_environment(**variables)
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
        code, output, errors = done.returncode, done.stdout, done.stderr
    else:
        code, output, errors = forking.run(arguments, cwd)
    assert code == 0, errors[-3000:]
    return output


@functools.cache
def isolation():
    """A worker's server may listen on every interface, so give it none but its own loopback."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


def run_isolated(*arguments, cwd):
    return run_python(*arguments, cwd=cwd, prefix=isolation(), no_proxy="127.0.0.1")


@functools.cache
def two_replicas():
    return sys.modules["tensorflow"].distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def meshed(kind):
    """Returns the scope of a distribution on JAX. "model" also splits the kernel of `body`."""
    if kind != "model":
        return keras.distribution.DataParallel().scope() if kind else contextlib.nullcontext()
    layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 2), ["rows", "units"]))
    layouts[".*body/kernel"] = None, "units"
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="rows").scope()


def in_new_process(function, *arguments, flags=(), **options):
    """Calls a function of a test module with these strings, and returns what it printed."""
    path = pathlib.Path(function.__code__.co_filename)
    call = f"import {path.stem}; {path.stem}.{function.__name__}(*sys.argv[1:])"
    script = f"import sys; sys.path.append({str(path.parent)!r}); {call}"
    return run_python(*flags, "-c", script, *arguments, **options)
