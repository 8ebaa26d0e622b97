"""What a custom step receives, beside what it receives in `fit`."""

import collections
import dataclasses

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import BACKEND, EAGER, Kill, assert_close, on_host, only_on, raising, user_warnings
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from native import library

import kerasloop

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "bool", "bfloat16"]
DTYPES += ["int64"] * (BACKEND != "torch")  # There it stays whole: a listed difference.
DTYPES += ["string"] * (BACKEND == "tensorflow")
OWN_SOURCES = {"tensorflow": ["dataset"], "jax": [], "torch": ["loader"]}[BACKEND]


@dataclasses.dataclass
class Record:
    inner: object


class Plain:
    def __init__(self, inner):
        self.inner = inner


class Labelled(dict):
    """A dict of a class of its own, as tokenizers give."""


@dataclasses.dataclass
class Node(Record):
    """A class that `tf.data` can look into."""

    def __tf_flatten__(self):
        return None, (self.inner,)

    @classmethod
    def __tf_unflatten__(cls, _, items):
        return cls(*items)


def described(value):
    """Returns the classes, keys, dtypes and values in a batch."""
    if isinstance(value, dict):
        items = (
            value.items() if isinstance(value, collections.OrderedDict) else sorted(value.items())
        )
        return type(value), [(key, described(item)) for key, item in items]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    if isinstance(value, Plain | Record):
        return type(value), described(value.inner)
    if not hasattr(value, "dtype"):
        return type(value), value
    kind = "tensor" if ops.is_tensor(value) or BACKEND == "jax" else type(value)
    dtype = "string" if value.dtype == object else keras.backend.standardize_dtype(value.dtype)
    if BACKEND == "jax":  # Its eager `fit` leaves to the first operation what `jit` does at once.
        dtype = dtype.replace("64", "32")
    return kind, dtype, ops.convert_to_numpy(value).tolist()


class Receiving(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self.weight = self.add_weight((), "zeros")
        self.built = True
        self.compile("sgd", run_eagerly=True)
        vars(self).update(received=[], described=[])

    def train_step(self, *arguments):
        self.received.append(arguments[-1])
        self.described.append(described(arguments[-1]))
        return ({"loss": 0.0}, arguments[0]) if BACKEND == "jax" else {"loss": 0.0}

    def _symbolic_build(self, *_, **__):
        """It has no `call` to build."""


@dataclasses.dataclass(frozen=True)
class Leaf:
    dtype: str
    shape: tuple
    is_native: bool  # A tensor of the backend, and no NumPy array.

    def made(self, rows):
        numbers = np.arange(rows * np.prod(self.shape, dtype=int)).reshape(rows, *self.shape)
        if self.dtype == "string":
            return library.constant(numbers.astype(str))
        array = numbers.astype(self.dtype)
        return ops.convert_to_tensor(array, self.dtype) if self.is_native else array


def made(plan, rows):
    if isinstance(plan, Leaf):
        return plan.made(rows)
    if not isinstance(plan, tuple):
        return plan
    kind, parts = plan
    items = [made(part, rows) for part in parts]
    if issubclass(kind, dict):
        return kind(zip("zab", items, strict=False))
    return kind(items) if kind in (list, tuple) else kind(*items)


def plans(source):
    """Draws only what `fit` takes from that source."""
    leaves = st.builds(
        Leaf,
        st.sampled_from([d for d in DTYPES if not (source == "arrays" and d == "bfloat16")]),
        st.sampled_from([(), (2,), (1, 3)]),
        st.booleans(),
    )
    containers, wrappers = [tuple, dict, collections.OrderedDict], [Node] * (source == "dataset")
    if BACKEND != "tensorflow" or source == "arrays":
        containers.append(list)
    if source == "loader":
        leaves |= st.none() | st.text(max_size=3) | st.integers(0, 9)
        containers.append(Labelled)
        wrappers = [Plain, Record]

    def nested(inner):
        several = st.tuples(st.sampled_from(containers), st.lists(inner, min_size=1, max_size=3))
        pairs = st.tuples(st.just(Pair), st.tuples(inner, inner))
        singles = (st.tuples(st.just(wrapper), st.tuples(inner)) for wrapper in wrappers)
        return st.one_of(several, pairs, *singles)

    return st.recursive(leaves, nested, max_leaves=4)


class Indexed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def loader_of(batches):
    return library.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def data_of(source, x, y):
    if source == "arrays":
        return {"x": made(x, 5), "y": made(y, 5), "batch_size": 3}
    if source == "dataset":
        return {"x": library.data.Dataset.from_tensors((made(x, 3), made(y, 3))).repeat(2)}
    batches = [(made(x, rows), made(y, rows)) for rows in (3, 2)]
    makers = {"generator": lambda b: (one for one in b), "pydataset": Indexed, "loader": loader_of}
    return {"x": makers[source](batches)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["arrays", "generator", "pydataset", *OWN_SOURCES])
@on_host
def test_a_custom_step_receives_what_it_does_in_fit(source):
    @settings(max_examples=20 if BACKEND == "tensorflow" else 60)
    @given(plans(source), plans(source))
    def check(x, y):
        ours, theirs = Receiving(), Receiving()
        theirs.fit(**data_of(source, x, y), shuffle=False, verbose=0)
        ours.fit_custom(**data_of(source, x, y), shuffle=False, verbose=0)
        assert len(theirs.described) == 2
        assert ours.described == theirs.described

    check()


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_nesting_and_shapes_may_change_from_batch_to_batch(engine):
    class Summing(Receiving):
        def train_step(self, *arguments):
            logs = {"total": sum(map(ops.sum, keras.tree.flatten(arguments[-1])))}
            return (logs, arguments[0]) if BACKEND == "jax" else logs

    model, totals, one = Summing(), [], np.ones((2, 1), "float32")
    model.compile("sgd")
    batches = [(one, one), {"a": one}, (one, [one, np.ones((5, 3), "float32")]), (one, one)]
    note = keras.callbacks.Callback()
    note.async_safe, note.on_train_batch_end = True, lambda _, logs: totals.append(logs["total"])
    model.fit_custom(iter(batches), callbacks=[note], engine=engine, verbose=0)
    assert totals == [4, 2, 19, 4]


@pytest.mark.parametrize(
    "leaf",
    [pd.Series([1.0, 2]), pd.Series([1, 2], dtype="uint8"), np.array([3, 2**31 - 1], "uint64")],
)
def test_a_series_keeps_its_one_axis_and_unsigned_ids_their_values(leaf):
    ours, theirs, batches = Receiving(), Receiving(), [(np.ones(2, "float32"), leaf)]
    theirs.fit((batch for batch in batches), shuffle=False, verbose=0)
    ours.fit_custom(iter(batches), verbose=0)
    assert ours.described[0][1][1][2] == leaf.tolist()
    assert ours.received[0][1].shape == theirs.received[0][1].shape


def test_the_keys_of_a_batch_need_no_order(tmp_path):
    class ByKey(Receiving):
        def train_step(self, *arguments):
            return super().train_step(*arguments[:-1], [arguments[-1]["a"], arguments[-1][1]])

    batch, model = {"a": np.ones(2, "int32"), 1: np.zeros(2, "int32")}, ByKey()
    source = loader_of([batch]) if BACKEND == "torch" else iter([batch])
    model.fit_custom(source, checkpoint=tmp_path, verbose=0)
    assert [leaf.tolist() for leaf in map(np.asarray, model.received[0])] == [[1, 1], [0, 0]]


@only_on("tensorflow")
@pytest.mark.parametrize("leaf", ["task", np.zeros(0, "float32"), np.zeros((2, 0), "int32")])
def test_a_dataset_may_hold_one_string_or_no_numbers(leaf):
    """It is long enough to be read in bulk."""

    class Counting(Receiving):
        def train_step(self, data):
            is_text = data["leaf"].dtype == "string"
            size = library.strings.length(data["leaf"]) if is_text else library.size(data["leaf"])
            self.weight.assign_add(ops.sum(data["x"]) + ops.cast(size, "float32"))
            return {}

    model = Counting()
    model.compile("sgd")
    data = library.data.Dataset.from_tensors({"x": np.ones(2, "float32"), "leaf": leaf})
    model.fit_custom(data.repeat(40), engine="graph", verbose=0)
    assert model.weight.numpy() == 40 * (6 if isinstance(leaf, str) else 2)


@only_on("jax")
@pytest.mark.parametrize("engine", ["xla", "eager"])
def test_a_batch_may_hold_a_random_key_and_resumes(tmp_path, engine):
    def loss(model, data, training):
        return model.weight * library.random.normal(data["key"]) * ops.sum(data["x"])

    def train(**options):
        model = kerasloop.mix_in(keras.Model())
        model.weight = model.add_weight((), "zeros")
        model.compile({"default": kerasloop.Update(keras.optimizers.SGD(1.0), loss=loss)})
        batches = ({"key": key, "x": np.ones(1, "float32")} for key in keys)
        model.fit_custom(batches, checkpoint=tmp_path, engine=engine, verbose=0, **options)
        return model.weight.numpy()

    keys = list(map(library.random.key, range(4)))
    with user_warnings() as warned:
        train(max_steps=2)
        assert train() == pytest.approx(-sum(map(library.random.normal, keys)))
    assert warned == []


# On PyTorch


def boxes():
    """A list with a tensor of boxes for each image, and a short last batch."""
    rows = [(library.ones(3), library.full((index % 3, 4), index)) for index in range(5)]

    def collate(some):
        return library.stack([image for image, _ in some]), [found for _, found in some]

    return library.utils.data.DataLoader(rows, 2, collate_fn=collate)


@only_on("torch")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("as_source", [loader_of, lambda batches: lambda: batches])
@on_host
def test_a_step_gets_the_very_lists_objects_and_tensors(tmp_path, as_source, checkpoints):
    half = library.ones(2, 3, dtype=library.bfloat16)
    batches = [*map(list, boxes()), Plain(half), None, [half, ["a", "bc"]]]
    model = Receiving()
    model.fit_custom(as_source(batches), checkpoint=tmp_path if checkpoints else None, verbose=0)
    assert model.described == list(map(described, batches))
    assert model.received[3] is batches[3]
    assert model.received[5][0] is half


@only_on("torch")
@on_host
def test_torchs_sparse_and_nested_tensors_stay_so_and_scipys_are_made_dense():
    class Keeping(Receiving):
        def train_step(self, data):
            self.received.append(data)
            return {}

    eye, model = library.eye(2), Keeping()
    nested = library.nested.nested_tensor([eye[0], eye[1, :1]], layout=library.jagged)
    own, other = [eye.to_sparse(), eye.to_sparse_csr(), nested], scipy.sparse.eye(2, format="csr")
    model.fit_custom(iter([[*own, other]]), verbose=0)
    model.fit_custom(other, shuffle=False, verbose=0)
    (*kept, streamed), gathered = model.received
    assert list(map(id, kept)) == list(map(id, own))
    assert streamed.tolist() == gathered.tolist() == eye.tolist()


@only_on("torch")
def test_a_loss_of_the_users_gets_lists_of_boxes_and_bfloat16_too():
    def loss(model, data, training):
        seen.append((data[0].dtype, [len(found) for found in data[1]]))
        return ops.mean(model(data[0]))

    model, seen = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), layers.Dense(1)])), []
    model.compile({"default": kerasloop.Update("sgd", loss=loss)})
    model.fit_custom(((x.bfloat16(), found) for x, found in boxes()), verbose=0)
    assert seen[-3:] == [(library.bfloat16, counts) for counts in ([0, 1], [2, 0], [1])]


@only_on("torch")
def test_a_step_may_change_its_batch_and_the_run_still_resumes_exactly(tmp_path):
    class Changing(Receiving):
        def train_step(self, data):
            self.weight.assign_add(data.pop("x").mul_(2).sum() * (1 + self.weight) / 100)
            return {"loss": self.weight}

    def train(checkpoint, *callbacks):
        model, rows = Changing(), [{"x": float(index)} for index in range(12)]
        options = {"checkpoint": checkpoint, "callbacks": callbacks, "epochs": 2, **EAGER}
        model.fit_custom(library.utils.data.DataLoader(rows, 3), **options)
        return model

    with pytest.raises(Kill):
        train(kerasloop.Checkpoint(tmp_path, 3), raising(Kill, 7))
    with user_warnings() as warned:
        assert_close(train(tmp_path), train(None), tolerance=0)
    assert warned == []


@only_on("torch")
@pytest.mark.parametrize("checkpoints", [False, True])
@on_host
def test_a_buffer_may_grow_for_longer_validation_rows(tmp_path, checkpoints):
    class Positions(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", library.zeros(0), persistent=False)

        def forward(self, x):
            if x.shape[1] > self.length and not x.is_meta:
                self.length, self.table = x.shape[1], library.arange(x.shape[1]) / 10
            return x if x.is_meta else x + self.table[: x.shape[1], None]

    def train(method, **options):
        keras.utils.set_random_seed(0)
        stack = [layers.TorchModuleWrapper(Positions()), layers.Dense(1)]
        model = kerasloop.mix_in(keras.Sequential(stack))
        short, long = np.ones((4, 3, 1), "float32"), np.ones((4, 7, 1), "float32")
        model(short)
        model.compile("sgd", "mse")
        options |= {"validation_data": (long, long), "epochs": 2, "shuffle": False, "verbose": 0}
        return getattr(model, method)(short, short, **options)

    assert_close(train("fit_custom", checkpoint=tmp_path if checkpoints else None), train("fit"))
