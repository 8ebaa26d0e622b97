"""Frames, files and other libraries' arrays: every digit kept, and no more read than is needed."""

import array
import decimal
import tracemalloc

import grain
import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import (
    BACKEND,
    EAGER,
    Listed,
    Tape,
    assert_close,
    constant_model,
    only_on,
    regression,
    run_python,
    two_layers,
    user_warnings,
)

import kerasloop

X, Y = regression(24)
LARGEST = 2**31 - 1 if BACKEND == "jax" else 2**53 + 1
IDS = np.array([[20_000_001, LARGEST], [20_000_003, 7]])


def as_numpy(leaf):
    return leaf if isinstance(leaf, np.ndarray) else keras.ops.convert_to_numpy(leaf)


class Keeping(Tape):
    """Keeps each batch as the eager engine hands it over."""

    def step(self, data):
        vars(self).setdefault("batches", []).append(keras.tree.map_structure(as_numpy, data))
        return {"loss": 0.0}


def batches_from(*data, **options):
    model = Keeping()
    model.fit_custom(*data, **{"shuffle": False, **EAGER, **options})
    return model.batches


HOLDING_IDS = {
    "Int64": lambda: pd.DataFrame(IDS, dtype="Int64"),
    "Int32 and int64": lambda: pd.DataFrame(IDS).astype({0: "Int32"}),
    "category": lambda: pd.DataFrame(IDS).astype("category"),
    "object columns": lambda: pd.DataFrame(IDS, dtype=object),
    "object array": lambda: IDS.astype(object),
    "beside a dummy": lambda: pd.DataFrame(IDS).assign(dummy=[True, False]),
    "lists": IDS.tolist,
    "NumPy scalars as objects": lambda: np.array([list(row) for row in IDS], object),
}


@pytest.mark.parametrize("name", HOLDING_IDS)
def test_ids_keep_their_digits(name):
    ids = HOLDING_IDS[name]()
    with user_warnings() as warned:
        found = [batches_from(data, *y)[0][0] for data, *y in [(ids, IDS), (iter([(ids,)]),)]]
    assert [np.array(batch)[:, :2].tolist() for batch in found] == [IDS.tolist()] * 2
    assert warned == []


def test_ids_that_must_become_floats_are_warned_of():
    frame = pd.DataFrame({"price": [0.5, 1.5], "count": [1, 2**30], "user": IDS[:, 0]})
    with pytest.warns(UserWarning, match="integers in the column 'user' lose digits"):
        batches_from(frame)
    with pytest.warns(UserWarning, match="integers in one array lose digits"):
        batches_from(np.array([[0.5, 20_000_001]], object))
    with user_warnings() as warned:
        batches_from(frame[["price", "count"]])
        batches_from(iter([X.astype(float)]))
    assert warned == []


@only_on("tensorflow")
def test_a_streams_float64_reaches_kerass_custom_step_as_it_is():
    lookup = keras.layers.IntegerLookup(vocabulary=[20_000_001], output_mode="count")
    model = kerasloop.mix_in(keras.Sequential([keras.Input((1,), dtype="int64"), lookup]))
    model.compile("sgd", "mae")
    batch = np.array([[20_000_001.0]]), np.array([[0.0, 1.0]])
    with pytest.warns(UserWarning, match="does not have any trainable weights"):
        assert model.fit_custom(iter([batch]), **EAGER).history["loss"] == [0]


def test_a_streams_float64_reaches_a_custom_step_as_in_fit():
    model = Keeping(run_eagerly=True)
    model.fit((batch for batch in [(IDS.astype(float),)] * 3), steps_per_epoch=1, verbose=0)
    with user_warnings() as warned:
        (found,) = batches_from(iter([(IDS.astype(float),)]))[0]
    assert (found.dtype, found.tolist()) == (
        model.batches[-1][0].dtype,
        model.batches[-1][0].tolist(),
    )
    assert ["lose digits" in text for text in warned] == [True] * (BACKEND != "tensorflow")


def test_an_updates_loss_gets_floatx_on_every_backend():
    def loss(model, data, training):
        return keras.ops.mean(abs(model(data[0]) - data[1]))

    found = []
    for y in (Y, Y.astype(float)):
        model = two_layers(optimizer={"default": kerasloop.Update("sgd", loss=loss)})
        found.append(model.fit_custom(iter([(X, y)]), **EAGER))
    assert_close(*found, tolerance=0)


@pytest.mark.parametrize(
    ("column", "row"),
    [
        (pd.array([1, 2, pd.NA], "Int64"), 2),
        (pd.array([1.5, pd.NA, 2], "Float64"), 1),
        (pd.array([True, pd.NA, False], "boolean"), 1),
        (pd.Categorical([1, 2, None]), 2),
        (pd.array(["a", None, "b"], "string"), 1),
        (np.array([1, None, 2], object), 1),
        (np.array([1, 2, "?"], object), 2),
        (np.array([1, [2], 3], object), 1),
        (np.array([1, 2, 2**70], object), 2),
        ([1, decimal.Decimal(2), 3], 1),
        (["a", "b", "c"], 0),
        (pd.date_range("2020-01-01", periods=3), 0),
    ],
)
def test_an_unusable_value_is_named_with_its_column_and_row(column, row):
    frame = pd.DataFrame({"fine": [1.0, np.nan, 3.0], "odd one": column}, index=[7, 8, 9])
    for data in (frame, iter([frame])):
        with pytest.raises((TypeError, ValueError), match=rf"column 'odd one'.* row {row}\b"):
            batches_from(data)


def test_so_is_one_in_the_targets():
    with pytest.raises(ValueError, match=r"column 'label' has a missing value at row 1 \(index b"):
        batches_from(X[:2], pd.Series([1, pd.NA], ["a", "b"], "Int64", name="label"))
    with pytest.raises(TypeError, match="None at row 1, column 0"):
        batches_from([[1.0], [None]])


def test_a_frame_of_dummies_is_not_converted_whole():
    frame = pd.get_dummies(pd.DataFrame({"kind": np.arange(100_000) % 400}), columns=["kind"])
    frame.insert(0, "row", np.arange(100_000))
    tracemalloc.start()
    batches = batches_from(frame, max_steps=3, shuffle=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frame.memory_usage().sum() / 2
    rows = np.concatenate(batches)
    assert rows.dtype == "float32"
    assert_close(rows[:, 1:], np.eye(400)[rows[:, 0].astype(int) % 400], tolerance=0)


class Watched(h5py.Dataset):
    rows_read = 0

    def __getitem__(self, rows, **options):
        found = super().__getitem__(rows, **options)
        self.rows_read += len(found)
        return found

    def __array__(self, *args, **kwargs):
        self.rows_read += len(self)
        return super().__array__(*args, **kwargs)


@pytest.mark.parametrize("shuffle", [False, True, "batch"])
def test_an_hdf5_dataset_is_read_by_batch_in_the_order_of_an_array(tmp_path, shuffle):
    rows = np.arange(8000.0).reshape(4000, 2)
    names = np.array([f"n{row}".encode() for row in range(4000)], object)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        stored = Watched(file.create_dataset("x", data=rows, chunks=(32, 2)).id)
        texts = file.create_dataset("names", data=names, dtype=h5py.string_dtype())
        cases = [(3, stored, rows), (40, file["x"], rows), (2, texts, names)]
        for steps, held, plain in cases[: 2 if BACKEND == "jax" else 3]:  # It has no strings.
            found = []
            for data in (held, plain):
                keras.utils.set_random_seed(0)
                batches = batches_from(data, max_steps=steps, shuffle=shuffle)
                found.append(np.concatenate(batches).tolist())
            assert found[0] == found[1]
        assert stored.rows_read == 3 * 32


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "numpy"])
def test_columns_of_a_hugging_face_dataset(form):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": X, "y": Y[:, 0]}).with_format(form)
    histories = [
        two_layers().fit_custom(*data, 5, validation_data=data, shuffle=False, **EAGER)
        for data in [(table["x"], table["y"]), (X, Y)]
    ]
    assert_close(*histories)


def test_objects_behind_an_index_get_the_dtype_that_all_need():
    assert batches_from(pd.Index([1, 2.5], dtype=object))[0].tolist() == [1, 2.5]


def test_any_sequence_of_numbers_is_an_array():
    x, y = batches_from(range(3), array.array("d", [4, 5, 6]))[0]
    assert (x.tolist(), y.tolist()) == ([0, 1, 2], [4, 5, 6])


@pytest.mark.slow
def test_jax_sparse_arrays_and_batches():
    pytest.importorskip("jax")
    script = """
import helpers
from jax.experimental.sparse import BCOO, BCSR
x, y = helpers.regression(8)
x[x < 0] = 0
def train(*data):
    model = helpers.two_layers()
    return model, model.fit_custom(*data, batch_size=4, shuffle=False, **helpers.EAGER)
batches = helpers.batches_of(x, y)
for make in (BCOO.fromdense, BCSR.fromdense, lambda x: BCOO.fromdense(x, nse=x.size)):
    helpers.assert_close(train(make(x), y), train(x, y))
    helpers.assert_close(train((make(x), y) for x, y in batches), train(x, y))
"""
    run_python("-c", script)  # JAX starts threads, which must not meet the tests that fork.


def endless_grain():
    rows = grain.MapDataset.source(X)
    sampler = grain.samplers.IndexSampler(24, grain.sharding.NoSharding(), False)
    return [
        rows.repeat().batch(8),
        rows.batch(8).repeat(),
        rows.repeat().to_iter_dataset().batch(8).map(abs),
        grain.experimental.RepeatIterDataset(rows.batch(8).to_iter_dataset()),
        grain.DataLoader(data_source=X, sampler=sampler, operations=[grain.transforms.Batch(8)]),
    ]


@pytest.mark.parametrize("index", range(5))
def test_endless_grain_data_needs_a_step_count(index):
    data = endless_grain()[index]
    with pytest.raises(ValueError, match="endless, so `steps_per_epoch`"):
        batches_from(data)
    assert len(batches_from(data, steps_per_epoch=5)) == 5


def test_a_limit_on_endless_grain_data_is_seen():
    assert len(batches_from(grain.experimental.LimitIterDataset(endless_grain()[2], 4))) == 4


def test_a_pydataset_of_bare_arrays_gives_a_step_what_fit_does():
    class Bare(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return X

    model = Keeping(run_eagerly=True)
    model.fit(Bare(), verbose=0)
    assert_close(batches_from(Bare()), model.batches)
    assert isinstance(model.batches[0], tuple | list)


def test_an_updates_loss_gets_that_too():
    def loss(model, data, training):
        (x,) = data
        return keras.ops.mean(model(x))

    models = [two_layers(optimizer={"default": kerasloop.Update("sgd", loss=loss)}) for _ in "ab"]
    models[0].fit(Listed([X]), verbose=0)
    models[1].fit_custom(Listed([X]), **EAGER)
    assert_close(*models)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_masked_value_is_refused_and_a_mask_that_hides_nothing_is_not(is_stream):
    def train(y):
        data = [iter([(np.ones((3, 1)), y)])] if is_stream else [np.ones((3, 1)), y]
        return constant_model().fit_custom(*data, **EAGER).history["loss"]

    with pytest.raises(ValueError, match="mask, which hides a value at row 2"):
        train(np.ma.masked_equal([1.0, 1.0, -9999.0], -9999))
    assert train(np.ma.masked_equal([1.0, 1.0, 1.0], -9999)) == [1]


@pytest.mark.parametrize("cells", [[3, None, 5], [0.5, None, 1.0], [[1], [None], [2]]])
def test_a_null_of_polars_is_named_with_its_column(cells):
    frame = pytest.importorskip("polars").DataFrame({"fine": [1, 2, 3], "user": cells})
    for data in (frame, frame["user"], iter([frame])):
        with pytest.raises(ValueError, match="column 'user' has a missing value at row 1"):
            batches_from(data)


def test_so_is_one_of_arrow():
    table = pytest.importorskip("pyarrow").table({"user": [3, None, 5]})
    with pytest.raises(ValueError, match="column 'user' has a missing value at row 1"):
        batches_from(table)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("cells", [list, np.ndarray.tolist])
def test_a_column_may_have_a_vector_in_each_cell(library, cells):
    make = pytest.importorskip(library).DataFrame
    alone, mixed = make({"v": cells(X)}), make({"a": X[:, 0], "v": cells(X[:, 1:])})
    for data in (alone, alone["v"], mixed, iter([mixed])):
        assert_close(np.concatenate(batches_from(data)), X)
    with pytest.raises(ValueError, match=r"column 'v' holds the shape \(1,\) at row 1"):
        batches_from(make({"v": [[1.0, 2.0], [3.0]]}))


@pytest.mark.parametrize("is_stream", [False, True])
def test_sparse_targets_train_like_dense_ones(is_stream):
    y = np.where(Y > 0, Y, 0)
    sparse, options = scipy.sparse.csr_matrix(y), {"batch_size": 12, "shuffle": False, "verbose": 0}
    stream = [lambda: [(X[:12], sparse[:12]), (X[12:], sparse[12:])]]
    models = [two_layers(metrics=["mae"]) for _ in "ab"]
    found = models[0].fit_custom(*(stream if is_stream else (X, sparse)), **options)
    assert_close([found, models[0]], [models[1].fit(X, y, **options), models[1]])
