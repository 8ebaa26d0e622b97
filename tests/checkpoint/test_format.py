"""The checkpoint format: its schema, its encoding, and what earlier releases stored."""

import collections
import enum
import json
import shutil
import types
import typing

import keras
import numpy as np
import pandas as pd
import pytest
import runs
import schema
from helpers import (
    BACKEND,
    EAGER,
    ROOT,
    Calls,
    Tape,
    assert_close,
    counting,
    needs_keras,
    only_on,
    saves,
    user_warnings,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from kerasloop.checkpoint.store import Store
from kerasloop.utils import codec

FIXTURES = ROOT / "tests/fixtures"
Place = collections.namedtuple("Place", "shard row")


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | npst.arrays(
        npst.scalar_dtypes() | npst.unicode_string_dtypes(),
        npst.array_shapes(min_dims=0, min_side=0),
    )
    | npst.from_dtype(np.dtype("float32"))
)
KEYS = st.text() | st.integers() | st.none() | st.tuples(st.integers())
PLAIN_DATA = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | st.dictionaries(KEYS, inner).map(lambda items: collections.defaultdict(list, items))
        | st.builds(Place, inner, inner)
        | st.lists(inner).map(lambda items: collections.deque(items, 9))
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(PLAIN_DATA)
def test_plain_data_comes_back_as_it_was(value):
    with np.printoptions(floatmode="unique"):
        codec.check_types(value, "state")
        assert repr(codec.from_bytes(codec.to_bytes(value))) == repr(value)


def test_anything_else_is_refused_by_its_place():
    with pytest.raises(TypeError, match=r"state\['a'\]\['b'\], a object"):
        codec.to_bytes({"a": {"b": object()}})


@pytest.mark.parametrize("length", [255, 256, 257, 512, 513, 2000])
def test_a_long_list_is_encoded_as_it_is_now(length):
    encoder, items = codec.Encoder(), [(index, b"\n") for index in range(length)]
    for change in [list.copy, list.reverse, list.pop, lambda items: items.insert(3, 0.5)]:
        change(items)
        assert codec.decode(*encoder.encode({"items": items})) == {"items": items}


def test_the_start_of_a_growing_list_is_encoded_once():
    class Counted:
        def __array__(self, dtype=None, copy=None):
            encoded.append(self)
            return np.zeros(3)

    encoder, encoded, items = codec.Encoder(), [], [Counted() for _ in range(10_000)]
    encoder.encode(items)
    encoded.clear()
    encoder.encode([*items, Counted()])
    assert 0 < len(encoded) <= 256


class Holder(keras.callbacks.Callback):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def state_dict(self):
        return {"held": self.state}

    def load_state_dict(self, state):
        self.state = state["held"]


def test_a_state_comes_back_as_the_types_that_were_saved(tmp_path):
    tf = pytest.importorskip("tensorflow")
    state = [collections.Counter("aab"), frozenset([1]), bytearray(b"a"), Place(1, {2})]
    state += [tf.constant([1.5]), tf.constant("a"), tf.Variable(3), keras.Variable(np.ones(2))]
    resumed = Holder(None)
    for holder in (Holder(state), resumed):
        Tape().fit_custom(counting(1), callbacks=[holder], checkpoint=tmp_path, **EAGER)
    assert list(map(type, resumed.state)) == list(map(type, state))
    assert resumed.state[:4] == state[:4]
    for actual, expected in zip(resumed.state[4:], state[4:], strict=True):
        assert (actual.dtype, np.all(actual.numpy() == expected.numpy())) == (expected.dtype, True)


class Hoarding(runs.Stateful):
    def state_dict(self):
        return {"seen": [pd.Series([1])]}


@pytest.mark.parametrize(
    "state",
    [
        collections.defaultdict(lambda: 1),
        collections.namedtuple("Nameless", "a")(1),
        collections.UserDict(a=1),
        enum.IntEnum("Phase", "warm")(1),
        np.ma.masked_equal([1, 2], 2),
        np.zeros(1, [("a", "i4")]),
        pd.Series([1]),
        ROOT,
    ],
    ids=lambda state: type(state).__name__,
)
def test_a_state_that_would_come_back_as_another_type_is_refused_before_any_step(tmp_path, state):
    model = Tape()
    with pytest.raises(TypeError, match=r"Holder.state_dict\(\)\['held'\], a "):
        model.fit_custom(counting(1), callbacks=[Holder(state)], checkpoint=tmp_path, **EAGER)
    assert (model.trained(), saves(tmp_path)) == ([], [])


@pytest.mark.parametrize("argument", ["x", "validation_data"])
def test_that_holds_for_a_source_too(tmp_path, argument):
    model, data = Tape(), {"x": counting(), argument: Hoarding(), "validation_steps": 1}
    with pytest.raises(TypeError, match=rf"{argument}.state_dict\(\)\['seen'\], a Series"):
        model.fit_custom(**data, max_steps=1, checkpoint=tmp_path, **EAGER)
    assert model.trained() == []


def test_a_state_may_need_what_the_end_of_an_epoch_sets(tmp_path):
    holder = Holder(None)
    del holder.state
    holder.on_epoch_end = lambda epoch, logs: setattr(holder, "state", epoch)
    Tape().fit_custom(counting(1), callbacks=[holder], checkpoint=tmp_path, **EAGER)
    assert len(saves(tmp_path)) == 1


def conforms(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        fields = typing.get_type_hints(kind)
        has_the_keys = isinstance(value, dict) and kind.__required_keys__ <= set(value) <= {*fields}
        return has_the_keys and all(conforms(value[key], fields[key]) for key in value)
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, part) for part in parts)
    if origin is None:
        return kind is typing.Any or isinstance(value, kind)
    return isinstance(value, origin) and all(
        conforms(item, parts[0]) and (origin is not dict or conforms(value[item], parts[1]))
        for item in value
    )


def keys_in(value):
    if isinstance(value, dict):
        return [*value, *keys_in(list(value.values()))]
    return [key for item in value for key in keys_in(item)] if isinstance(value, list) else []


def test_new_and_migrated_checkpoints_follow_the_schema(tmp_path):
    runs.everything(tmp_path, epochs=1)
    runs.run("pydataset", "eager", tmp_path / "stream")
    shutil.unpack_archive(FIXTURES / "format-6.zip", tmp_path / "shared")
    folders = {path.parent for root in (tmp_path, FIXTURES) for path in root.rglob("kerasloop-0*")}
    assert len(folders) >= 7
    for folder in folders:
        state = Store(folder, keep=1).newest().state
        assert conforms(state, schema.RunState), folder
        assert not conforms(state | {"history": {}}, schema.RunState)
        assert [key for key in keys_in(state) if str(key).startswith("_")] == []


def test_the_checkpoint_of_another_backend_is_refused_by_name(tmp_path):
    Tape().fit_custom(counting(1), checkpoint=tmp_path, **EAGER)
    store = Store(tmp_path, keep=1)
    saved = store.newest()
    other = "torch" if BACKEND == "jax" else "jax"
    store.write(saved.step, saved.state | {"backend": other}, {}, set())
    store.wait()
    with pytest.raises(ValueError, match=f"backend: that was {other} and is now {BACKEND}"):
        Tape().fit_custom(counting(1), checkpoint=tmp_path, **EAGER)


@only_on("tensorflow")
@needs_keras("3.15")  # To read the best model, which a later Keras saved.
@pytest.mark.parametrize(("version", "was_killed_after_a_row"), [(1, False), (1, True), (2, False)])
def test_the_checkpoint_of_each_format_resumes(tmp_path, version, was_killed_after_a_row):
    """Made by `runs.everything(folder, extra=[Interrupter(8)])`. Never make them again."""
    shutil.copytree(FIXTURES / f"format-{version}", tmp_path, dirs_exist_ok=True)
    if was_killed_after_a_row:
        with open(tmp_path / "log.csv", "a") as file:
            file.write("2" + ",0.5" * 10 + "\r\n")
    expected, calls = json.loads((tmp_path / "expected.json").read_text()), Calls()
    with user_warnings() as warned:
        result = runs.everything(tmp_path, extra=[calls])
    assert (len(calls.of("train_batch_end")), warned) == (4, [])
    assert [line[0] for line in result["log"].splitlines()] == list("e0123")
    assert result.pop("log").splitlines()[:3] == expected.pop("log").splitlines()[:3]
    assert_close(result, expected, tolerance=1e-4)  # Another processor rounds differently.


@only_on("tensorflow")
@needs_keras("3.15")
def test_format_3_resumes_a_zip(tmp_path):
    """Made by `runs.run("zipped", "eager", folder, [Interrupter(13)])`. Never make it again."""
    shutil.copytree(FIXTURES / "format-3", tmp_path, dirs_exist_ok=True)
    calls = Calls()
    with user_warnings() as warned:
        result = runs.run("zipped", "eager", tmp_path, [calls])
    assert (len(calls.of("train_batch_end")), warned) == (11, [])
    assert_close(result, json.loads((tmp_path / "expected.json").read_text()), tolerance=1e-4)


@only_on("tensorflow")
@needs_keras("3.15")
def test_format_4_resumes_a_step_record(tmp_path):
    """Made by `runs.recorded(folder, 8200)`. Never make it again."""
    shutil.copytree(FIXTURES / "format-4", tmp_path, dirs_exist_ok=True)
    calls = Calls()
    with user_warnings() as warned:
        steps, expected = runs.recorded(tmp_path, 8200, calls)
    assert calls.of("train_batch_end") == []
    assert ["trains nothing" in text for text in warned] == [True]
    assert_close(steps, expected)


@only_on("tensorflow")
@needs_keras("3.15")
def test_format_5_resumes_a_paused_epoch_and_plain_attributes(tmp_path):
    """Made by `runs.annealed(folder, max_steps=4)`. Never make it again."""
    shutil.copytree(FIXTURES / "format-5", tmp_path, dirs_exist_ok=True)
    calls = Calls()
    with user_warnings() as warned:
        result = runs.annealed(tmp_path, calls, epochs=3)
    assert (len(calls.of("train_batch_end")), warned) == (5, [])
    assert_close(result, runs.annealed(None, epochs=3), tolerance=1e-4)


@only_on("tensorflow")
@needs_keras("3.15")
def test_format_6_resumes_from_a_shared_file(tmp_path):
    """Made by `runs.adapted(Checkpoint(folder, keep=1), max_steps=5)`. Never make it again."""
    shutil.unpack_archive(FIXTURES / "format-6.zip", tmp_path)
    assert len(list(tmp_path.glob("kerasloop-frozen-*"))) == 1
    calls = Calls()
    with user_warnings() as warned:
        result = runs.adapted(tmp_path, calls, epochs=3)
    assert (len(calls.of("train_batch_end")), warned) == (4, [])
    assert_close(result, runs.adapted(None, epochs=3), tolerance=1e-4)


@only_on("tensorflow")
@needs_keras("3.15")
def test_format_7_resumes_the_counts_of_an_accumulation(tmp_path):
    """Made by `runs.by_tokens(Checkpoint(folder, keep=1), max_steps=5)`. Never make it again."""
    shutil.copytree(FIXTURES / "format-7", tmp_path, dirs_exist_ok=True)
    calls = Calls()
    with user_warnings() as warned:
        result = runs.by_tokens(tmp_path, calls, epochs=2)
    assert (len(calls.of("train_batch_end")), warned) == (1, [])
    assert_close(result, runs.by_tokens(None, epochs=2), tolerance=1e-4)


@only_on("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("name", runs.STORED_SOURCES)
def test_format_1_resumes_each_source_as_it_was_read_then(tmp_path, name):
    """Made by `runs.stored_source(name, folder, 5)`. Never make them again."""
    fixtures = FIXTURES / "format-1-sources"
    shutil.copytree(fixtures / name, tmp_path, dirs_exist_ok=True)
    with user_warnings() as warned:
        runs.stored_source(name, tmp_path, 11)
        trained = runs.stored_source(name, tmp_path, 20)
    assert (trained, warned) == (json.loads((fixtures / "expected.json").read_text())[name], [])
