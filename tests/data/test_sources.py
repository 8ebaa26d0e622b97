"""Every kind of source, and data as people hold it, beside clean float32 arrays."""

import collections
import tracemalloc

import grain
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import (
    FIT_ENGINE,
    Tape,
    assert_close,
    batches_of,
    compiled_for,
    needs_keras,
    only_on,
    two_layers,
    values,
)
from keras import layers

import kerasloop

RNG = np.random.default_rng(0)
X = RNG.integers(2, size=(46, 3)).astype("float32")
Y = RNG.integers(2, size=(46, 1)).astype("float32")


class Sliced(keras.utils.PyDataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return batches_of(X, Y)[index]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def tf():
    return pytest.importorskip("tensorflow")


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def grain_rows():
    return grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(4)


def grain_loader():
    sampler = grain.samplers.IndexSampler(46, grain.sharding.NoSharding(), False, num_epochs=1)
    return grain.DataLoader(
        data_source=list(zip(X, Y, strict=True)),
        sampler=sampler,
        operations=[grain.transforms.Batch(4)],
    )


Pair = collections.namedtuple("Pair", "x y")
FRAME = pd.DataFrame({"a": X[:, 0] > 0, "b": X[:, 1].astype(int), "c": X[:, 2].astype(float)})
HELD = {
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "float16": lambda: (X.astype("float16"), Y),
    "integer": lambda: (X.astype("uint8"), Y.astype("int64")),
    "boolean": lambda: (X > 0, Y > 0),
    "big-endian": lambda: (X.astype(">f4"), Y.astype(">i4")),
    "read-only": lambda: (read_only(X), read_only(Y)),
    "strided": lambda: (np.asfortranarray(X), np.repeat(Y, 2, axis=0)[::2]),
    "flat labels": lambda: (X, Y[:, 0]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "tensors": lambda: (tf().constant(X), tf().constant(Y, "float64")),
    "keras tensors": lambda: (keras.ops.array(X), keras.ops.array(Y, "bfloat16")),
    "pandas": lambda: (FRAME.set_axis(range(46, 0, -1)), pd.Series(Y[:, 0])),
    "nullable pandas": lambda: (FRAME.convert_dtypes(), pd.Series(Y[:, 0]).astype("Int64")),
    "scipy": lambda: (scipy.sparse.csr_matrix(X), Y),
    "scipy array": lambda: (scipy.sparse.csc_array(X.astype("float64")), Y),
}
WHOLE = {
    "sparse tensor": lambda: (tf().sparse.from_dense(X), Y),
    "scipy coo": lambda: (scipy.sparse.coo_matrix(X), Y),
    "tf.data": lambda: (tf().data.Dataset.from_tensor_slices((X, Y)).batch(4),),
    "tf.data float64": lambda: (
        tf().data.Dataset.from_tensor_slices((X.astype(float), Y)).batch(4),
    ),
    "pydataset": lambda: (Sliced(),),
    "pydataset threads": lambda: (Sliced(workers=3),),
    "pydataset processes": lambda: (Sliced(workers=2, use_multiprocessing=True),),
    "grain": lambda: (grain_rows(),),
    "grain iterable": lambda: (grain_rows().to_iter_dataset(),),
    "grain loader": lambda: (grain_loader(),),
    "torch": lambda: (torch_loader(),),
    "batches as lists": lambda: (lambda: map(list, batches_of(X, Y)),),
    "named tuples": lambda: (lambda: [Pair(*batch) for batch in batches_of(X, Y)],),
}


@pytest.fixture(scope="module")
def check():
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    plain, model = two_layers(mixed=False), two_layers(**compiled_for(FIT_ENGINE))
    start = model.get_weights()
    expected = plain.fit(X, Y, validation_data=(X, Y), **options)

    def compare(make):
        model.set_weights(start)
        assert_close(
            model.fit_custom(*make(), validation_data={"v": make()}, **options).history,
            {**expected.history, "val_v_loss": expected.history["val_loss"]},
        )
        assert_close(model, plain)

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HELD, *WHOLE])
def test_any_source_trains_and_validates_like_clean_arrays(check, name):
    check((HELD | WHOLE)[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", HELD)
def test_so_do_the_same_things_in_batches(check, name):
    x, y = HELD[name]()
    check(lambda: (lambda: [(x[i : i + 4], y[i : i + 4]) for i in range(0, 46, 4)],))


@only_on("tensorflow")
def test_shuffled_rows_stay_together():
    rows = np.arange(50, dtype="float32")[:, None]

    class Comparing(Tape):
        def step(self, data):
            x, y = data
            parts = [tf().sparse.to_dense(x["sparse"]), x["ragged"].to_tensor(), x["strided"], y]
            return super().step(sum(tf().reduce_sum(abs(p - x["plain"])) for p in parts))

    model = Comparing()
    x = {
        "plain": rows,
        "sparse": scipy.sparse.csr_matrix(rows),
        "ragged": tf().RaggedTensor.from_tensor(rows),
        "strided": np.repeat(rows, 2, axis=1)[:, :1],
    }
    model.fit_custom(x, pd.Series(rows[:, 0]), batch_size=8, epochs=2, verbose=0)
    assert model.trained() == [0] * 14


def beside_fit(make_model, x, y, streams=()):
    def run(method, *data):
        keras.utils.set_random_seed(0)
        model = kerasloop.mix_in(make_model())
        model.compile("sgd", "mse")
        history = getattr(model, method)(*data, batch_size=2, epochs=2, shuffle=False, verbose=0)
        return values(model.trainable_weights), history

    expected = run("fit", x, y)
    for data in [(x, y), *((stream,) for stream in streams)]:
        assert_close(run("fit_custom", *data), expected)


@only_on("tensorflow")
def test_ragged_inputs():
    class Summing(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(tf().reshape(tf().reduce_sum(x, axis=1), (-1, 1)))

    x = tf().ragged.constant([[1.0, 2.0], [3.0], [], [0.5, 0.5, 1.0], [2.0]])
    pipeline = tf().data.Dataset.from_tensor_slices((x, Y[:5])).ragged_batch(2)
    beside_fit(
        Summing, x, Y[:5], [pipeline, lambda: ((x[i : i + 2], Y[:5][i : i + 2]) for i in (0, 2, 4))]
    )


@only_on("tensorflow")
def test_string_inputs():
    def make():
        vectorizer = layers.TextVectorization(vocabulary=["où", "b"], output_mode="count")
        return keras.Sequential([keras.Input((), dtype="string"), vectorizer, layers.Dense(1)])

    texts = ["où b", "b", "où où c", "c", "b b"]
    forms = [np.array(texts), texts]
    streams = [lambda x=x: batches_of(x, Y[:5], 2) for x in forms]
    pipeline = tf().data.Dataset.from_tensor_slices((texts, Y[:5])).batch(2)
    beside_fit(make, tf().constant(texts), Y[:5], [*streams, pipeline])


@needs_keras("3.12")  # For `fit` to take it.
def test_dicts_and_an_optional_input_that_is_none():
    class Optional(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    def make():
        inputs = {"x": keras.Input((3,)), "extra": keras.Input((3,), optional=True)}
        return keras.Model(inputs, layers.Dense(1)(Optional()(inputs["x"], inputs["extra"])))

    batches = [({"x": x, "extra": None}, y) for x, y in batches_of(X[:6], Y[:6], 2)]
    batches[1] = (dict(reversed(batches[1][0].items())), batches[1][1])
    beside_fit(make, {"x": X[:6], "extra": None}, Y[:6], [lambda: batches])


@only_on("tensorflow")  # On the others Keras computes in 32 bits, unless it is told otherwise.
def test_a_float64_model_keeps_the_precision_of_a_stream():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="float64")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,), dtype="float64"), dense]))
    model.compile(keras.optimizers.SGD(0.0), keras.losses.MeanAbsoluteError(dtype="float64"))
    model.compute_loss = lambda x, y, y_pred, *_, **__: tf().reduce_mean(y_pred - y) * 2.0**40
    batch = np.array([[1 + 2.0**-40]]), np.array([[1.0]])
    assert model.fit_custom(iter([batch]), verbose=0, engine="eager").history["loss"] == [1]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_mapped_array_is_never_loaded_whole(tmp_path, order):
    x = np.memmap(tmp_path / "x", "float64", "w+", shape=(40_000, 1_000), order=order)  # 320 MB
    model = Tape()
    tracemalloc.start()
    model.fit_custom(x, max_steps=50, validation_split=0.001, verbose=0, engine="eager")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert int(model.count) == 50
    assert peak < x.nbytes / 8
