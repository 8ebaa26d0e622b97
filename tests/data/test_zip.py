"""Several sources side by side."""

import collections
import contextlib
import functools
import itertools
import re
import tempfile

import keras
import numpy as np
import pytest
import sources
from helpers import (
    BACKEND,
    EAGER,
    FIT_ENGINE,
    Crash,
    Kill,
    Tape,
    assert_close,
    counting,
    epoch_lengths,
    numbered,
    only_on,
    portable,
    raising,
    regression,
    saved_step,
    two_layers,
    user_warnings,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from runs import Interrupter
from sources import Numbered, StopAt

from kerasloop import Checkpoint, Update, Zip

BASE = 256
QUIET = {"batch_size": 2, "shuffle": False, "verbose": 0}


class ZipTape(Tape):
    """Writes down the first number of each member's batch, as the digits of one number."""

    def number(self, data):
        firsts = (keras.tree.flatten(data[name])[0][0, 0] for name in sorted(data))
        return sum(ops.cast(x, "float32") * BASE**place for place, x in enumerate(firsts))

    def step(self, data):
        return super().step(self.number(data))

    @portable
    def test_step(self, data):
        return {"number": self.number(data)}

    def columns(self, count=2):
        return [[n // BASE**place % BASE for n in self.trained()] for place in range(count)]


_shared_tape = functools.cache(ZipTape)


@pytest.fixture
def tape():
    return _shared_tape().rewind()


class Stateful:
    """An iterable that can save its position, and counts what it gives."""

    def __init__(self, length):
        self.length, self.next, self.start, self.drawn = length, 0, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < self.length:
            self.next, self.drawn = self.next + 1, self.drawn + 1
            yield numbered(self.next - 1)
        self.next = 0

    def state_dict(self):
        return self.next

    def load_state_dict(self, state):
        self.start = state


def pairs(length, rows=None):
    return (sources.arrays(length)[:rows],) * 2


KINDS = sources.SOURCES | {
    "arrays": pairs,
    "short arrays": lambda length: pairs(length, rows=-1),
    "stateful": Stateful,
    "endless": lambda length: itertools.cycle(list(counting(length))),
}


def reference(members, until, steps_per_epoch, epochs, last_step):
    """Returns the steps of each epoch, each as a tuple of the members' batches."""
    lengths = {
        name: n for name, (kind, n) in zip("abc", members, strict=False) if kind != "endless"
    }
    choose = {"longest": max, "shortest": min}.get(until)
    length = choose(lengths.values(), default=None) if choose else lengths.get(until)
    streams = [
        range(n) if kind in sources.ONE_SHOT else itertools.cycle(range(n)) for kind, n in members
    ]
    steps = itertools.islice(zip(*streams, strict=False), last_step)
    found = [list(itertools.islice(steps, steps_per_epoch or length)) for _ in range(epochs)]
    return [epoch for epoch in found if epoch]


MEMBERS = st.tuples(st.sampled_from(["arrays", *sorted(KINDS)]), st.integers(1, 12))


@pytest.mark.slow
@settings(max_examples=120)
@given(
    members=st.lists(MEMBERS, min_size=2, max_size=3),
    until=st.sampled_from(["longest", "longest", "shortest", "shortest", "a", "b"]),
    steps_per_epoch=st.none() | st.integers(1, 15),
    epochs=st.integers(1, 4),
    max_steps=st.none() | st.integers(1, 50),
    block=st.none() | st.integers(1, 9),
    stop_at=st.none() | st.integers(1, 40),
    resumed_after=st.none() | st.integers(1, 20),
    replay=st.sampled_from(["auto", "all"]),
    is_slow=st.booleans(),
)
def test_each_members_batches_match_a_plain_reference(
    members,
    until,
    steps_per_epoch,
    epochs,
    max_steps,
    block,
    stop_at,
    resumed_after,
    replay,
    is_slow,
):
    if any(kind == "endless" for kind, _ in members):
        max_steps = max_steps or 50
    stop_at = None if resumed_after else stop_at
    last_step = min(filter(None, (max_steps, stop_at)), default=None)
    expected = reference(members, until, steps_per_epoch, epochs, last_step)

    def train(checkpoint=None, callbacks=None):
        data = {name: KINDS[kind](n) for name, (kind, n) in zip("abc", members, strict=False)}
        return model.rewind().fit_custom(
            Zip(data, until=until),
            steps_per_epoch=steps_per_epoch,
            epochs=epochs,
            max_steps=max_steps,
            max_block_steps=block,
            callbacks=callbacks,
            checkpoint=checkpoint,
            engine=FIT_ENGINE,
            **QUIET,
        )

    model = _shared_tape()
    with user_warnings() as warned, tempfile.TemporaryDirectory() as folder:
        if resumed_after:
            with contextlib.suppress(Kill), killed_after(model, resumed_after, is_slow):
                train(Checkpoint(folder, every_steps=resumed_after))
        checkpoint = resumed_after and Checkpoint(folder, replay=replay)
        history = train(checkpoint, [StopAt(stop_at)] if stop_at else None)
    steps = [step for epoch in expected for step in epoch]
    assert list(zip(*model.columns(len(members)), strict=True)) == steps
    assert epoch_lengths(history) == list(map(len, expected))
    assert [message for message in warned if not re.search("ran out|trains nothing", message)] == []


@contextlib.contextmanager
def killed_after(model, step, is_slow):
    """Ends the run at its first save after that step. No callback does, so blocks stay long."""

    def save(store):
        if int(model.count) > step:
            raise Kill
        ZipTape.save_own_variables(model, store)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(model), "save_own_variables", save)
        if is_slow:  # So that a resume skips the earlier passes.
            patch.setattr("time.monotonic", itertools.count(step=60).__next__)
        yield


def test_a_batch_holds_each_members_batch_as_it_would_come_alone():
    seen = []

    def loss(model, data, training):
        seen.append(keras.tree.map_structure(lambda array: len(array), data))
        assert list(data) == ["pair", "bare", "alone", "weighted", "named", "nested"]
        return ops.mean(model(data["bare"]))

    x, y = regression(12)
    members = {"pair": (x, y), "bare": x, "alone": (x,), "weighted": (x, y, y[:, 0])}
    members |= {"named": {"u": x}, "nested": Zip({"stream": lambda: [x[:7]], "rows": x})}
    model = two_layers(optimizer={"default": Update("sgd", loss=loss)})
    model.fit_custom(Zip(members, {"pair": 3, "bare": 5}), batch_size=2, max_steps=1, **EAGER)
    assert seen[-1] == {
        "pair": (3, 3),
        "bare": 5,
        "alone": 2,
        "weighted": (2, 2, 2),
        "named": {"u": 2},
        "nested": {"stream": 7, "rows": 2},
    }
    members["bare"] = regression(40)[0]
    model.fit_custom(Zip(members), steps_per_epoch=1, **EAGER)
    assert seen[-1]["bare"] == 32


def rows(length):
    return np.arange(length, dtype="float32")[:, None]


@pytest.mark.parametrize("shuffle", [True, "batch"])
def test_each_member_has_a_new_order_in_each_of_its_passes(tape, shuffle):
    def columns(**options):
        keras.utils.set_random_seed(0)
        data = Zip({"a": rows(8), "b": rows(24), "c": Numbered(12)}, batch_size=1)
        tape.rewind().fit_custom(data, epochs=2, shuffle=shuffle, verbose=0, **options)
        return tape.columns(3)

    found = columns()
    for column, length in zip(found, (8, 24, 12), strict=True):
        orders = {tuple(column[at : at + length]) for at in range(0, 48, length)}
        assert [sorted(order) for order in orders] == [list(range(length))] * (48 // length)
    assert columns(max_block_steps=1) == found


def test_arrays_that_restart_do_not_end_a_block(tape, monkeypatch):
    from kerasloop.data.zip import ZipSource

    monkeypatch.setattr("kerasloop.loop.steps.BLOCK_SECONDS", 1e9)
    blocks, use = [], ZipSource.use
    monkeypatch.setattr(ZipSource, "use", lambda self, n: blocks.append(n) or use(self, n))
    tape.fit_custom(Zip({"a": pairs(3), "b": pairs(100)}), epochs=2, **QUIET)
    assert (blocks[-1], tape.columns()[0]) == (100, [step % 3 for step in range(200)])


def test_no_member_is_read_past_the_end_of_an_epoch(tape):
    drawn = []
    data = Zip({"a": counting(drawn=drawn), "b": lambda: counting(7)}, until="b")
    tape.fit_custom(data, epochs=2, **QUIET)
    assert tape.columns()[0] == drawn == list(range(14))


def test_a_members_hooks_fire_after_the_last_step_of_each_of_its_passes(tape):
    class Watching(Numbered):
        def on_epoch_end(self):
            self.events.append(int(tape.count))

    short, long = Watching(3), Watching(6)
    tape.fit_custom(Zip({"a": short, "b": long}), epochs=2, **QUIET)
    assert short.events == ["begin", 3, "begin", 6, "begin", 9, "begin", 12]
    assert long.events == ["begin", 6, "begin", 12]


def test_a_member_that_cannot_restart_ends_training_with_one_warning(tape):
    with user_warnings() as warned:
        history = tape.fit_custom(Zip({"a": counting(3), "b": pairs(5)}), **QUIET)
    assert (epoch_lengths(history), len(warned)) == ([3], 1)
    assert warned[0].startswith("The member 'a' of the training data ran out after 3 steps")


def test_batches_read_ahead_of_an_early_stop_go_to_the_next_call(tape):
    members = {"a": counting(40), "b": counting(40)}
    tape.fit_custom(Zip(members), callbacks=[StopAt(3)], **QUIET)
    tape.fit_custom(Zip(members), **QUIET)
    assert tape.columns() == [list(range(40))] * 2


def drawing(draw=lambda: np.random.randint(BASE), length=5):
    return (numbered(draw()) for _ in range(length))


def test_members_that_draw_from_a_global_generator_repeat_at_any_block_length(tape):
    def columns(**options):
        data = Zip({"a": drawing, "b": lambda: drawing(length=30)})
        tape.rewind().fit_custom(data, **QUIET, **options)
        return tape.columns()

    first, second = columns(), columns()
    keras.utils.set_random_seed(0)
    assert columns(max_block_steps=1) == first
    assert len({tuple(column) for column in first + second}) == 4


@only_on("tensorflow")
def test_that_holds_for_tensorflows_generator_too(tape):
    import tensorflow as tf

    def columns(**options):
        keras.utils.set_random_seed(0)
        member = functools.partial(drawing, lambda: int(tf.random.uniform((), 0, BASE)), 30)
        tape.rewind().fit_custom(Zip({"a": member, "b": member}), **QUIET, **options)
        return tape.columns()

    assert columns() == columns(max_block_steps=1)


@pytest.mark.parametrize("is_slow", [False, True])
def test_each_member_resumes_by_its_own_rules(tmp_path, clock, is_slow):
    def train(checkpoint, *callbacks):
        keras.utils.set_random_seed(0)
        model, stateful, reads = ZipTape(), Stateful(7), []
        function = functools.partial(drawing, lambda: reads.append(1) or np.random.randint(BASE))
        data = Zip({"a": rows(6), "b": stateful, "c": function}, batch_size=1)
        model.fit_custom(data, epochs=4, callbacks=callbacks, checkpoint=checkpoint, **EAGER)
        return model.trained(), stateful.drawn, len(reads)

    with clock.racing(is_slow), pytest.raises(KeyboardInterrupt):
        train(tmp_path, Interrupter(23))
    with user_warnings() as warned:
        trained, drawn, reads = train(tmp_path)
    assert (trained, warned) == (train(None)[0], [])
    # One batch shows the shapes. To skip a pass, one of its batches is drawn.
    assert (drawn, reads) == (1 + 5, 4 + 3 + 5 if is_slow else 28)


def test_the_same_iterators_go_on_in_the_same_process(tmp_path):
    def members():
        keras.utils.set_random_seed(0)
        return ZipTape(), Zip({"a": drawing(length=20), "b": drawing(length=20)})

    (model, data), (unbroken, same) = members(), members()
    unbroken.fit_custom(same, max_steps=9, **EAGER)
    keras.utils.set_random_seed(0)
    with user_warnings() as warned:
        for steps in (4, 9):
            model.fit_custom(data, max_steps=steps, checkpoint=tmp_path, **EAGER)
    assert (model.trained(), warned) == (unbroken.trained(), [])


def test_without_a_replay_only_the_members_that_need_one_start_afresh(tmp_path):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model, data = ZipTape(), Zip({"a": pairs(4), "b": Numbered(6), "c": drawing}, until="b")
        options = {"checkpoint": Checkpoint(tmp_path, replay="none"), "callbacks": callbacks}
        return model, model.fit_custom(data, epochs=2, **QUIET | EAGER | options)

    with pytest.raises(Crash):
        train(raising(Crash, 3))
    with pytest.warns(UserWarning, match="afresh: the member 'b' of .*, the member 'c' of"):
        model, history = train()
    a, b, c = model.columns(3)
    assert (a, b) == ([0, 1, 2, 3] * 3, [0, 1, 2, 0, 1, 2, 0, 1, 2, 3, 4, 5])
    assert (c[:3] != c[3:6], epoch_lengths(history)) == (True, [6, 6])


def test_members_that_may_still_prove_the_longest_start_afresh_together(tmp_path):
    def train(*callbacks):
        data = Zip({"a": pairs(6), "b": lambda: counting(5)})
        options = {"checkpoint": Checkpoint(tmp_path, replay="none"), "callbacks": callbacks}
        return ZipTape().fit_custom(data, epochs=2, **QUIET | EAGER | options)

    with pytest.raises(Crash):
        train(raising(Crash, 3))
    with pytest.warns(UserWarning, match="afresh"):
        assert epoch_lengths(train())[1] == 6


def test_the_checkpoint_of_another_zip_is_refused(tmp_path):
    def train(data):
        ZipTape().fit_custom(data, batch_size=2, checkpoint=tmp_path, **EAGER)

    train(Zip({"a": rows(4), "b": rows(6)}))
    for other, difference in [
        (Zip({"a": rows(4), "b": rows(8)}), "for 'b', for 'rows', that was 6 and is now 8"),
        (Zip({"a": rows(4), "c": rows(6)}), "for 'c', that was None"),
        (Zip({"a": rows(4), "b": rows(6)}, until="a"), "was longest and is now a"),
        ({"a": rows(4), "b": rows(4)}, "of another run"),
    ]:
        with pytest.raises(ValueError, match=difference):
            train(other)
    with pytest.raises(ValueError, match="training data has other contents"):
        train(Zip({"a": rows(4) + 1, "b": rows(6)}))


def test_an_error_in_a_member_comes_after_the_steps_before_it_are_saved(tmp_path):
    def breaking():
        yield from counting(7)
        raise Crash

    data = Zip({"a": pairs(20), "b": breaking})
    with pytest.raises(Crash, match="batch 7 of the member 'b' of the training data"):
        ZipTape().fit_custom(data, checkpoint=tmp_path, engine=FIT_ENGINE, **QUIET)
    assert saved_step(tmp_path) == 7


def test_ctrl_c_breaks_into_a_member_and_the_resume_is_exact(tmp_path):
    def train(interrupter):
        def member():
            for batch in counting(9):
                interrupter.on_train_batch_end()
                given.append(batch)
                yield batch

        model, data = ZipTape(), Zip({"a": Stateful(4), "b": member})
        model.fit_custom(data, checkpoint=tmp_path, **EAGER)
        return model.columns()

    given = []
    with pytest.raises(KeyboardInterrupt):
        train(Interrupter(7))
    assert 0 < saved_step(tmp_path) <= len(given) == 6
    assert train(Interrupter(None)) == [[0, 1, 2, 3, 0, 1, 2, 3, 0], list(range(9))]


@pytest.mark.parametrize("kind", ["arrays", "function", "generator", "pydataset"])
def test_every_member_of_a_validation_set_starts_again_each_time(tmp_path, kind):
    def train(epochs):
        held = Zip({"a": KINDS[kind](3), "b": lambda: counting(5)})
        data, options = Zip({"a": pairs(1)}), QUIET | EAGER | {"checkpoint": tmp_path}
        return ZipTape().fit_custom(data, epochs=epochs, validation_data={"v": held}, **options)

    with user_warnings() as warned:
        train(2)
        numbers = train(4).history["val_v_number"]
    assert (numbers, warned) == ([1 + 4 * BASE] * 4, [])


def test_each_validation_finds_its_longest_member_anew(tape):
    lengths = iter([2, 2, 5])  # The first validation restarts it once.
    held = Zip({"a": pairs(3), "b": lambda: counting(next(lengths))})
    history = tape.fit_custom(Zip({"a": pairs(1)}), epochs=2, validation_data=held, **QUIET)
    assert history.history["val_number"] == [2, 1 + 4 * BASE]


def test_a_members_state_must_come_back_as_it_was(tmp_path):
    member = Stateful(3)
    member.state_dict = lambda: collections.UserDict(a=1)
    with pytest.raises(TypeError, match=r"x.members\['a'\].state_dict"):
        ZipTape().fit_custom(Zip({"a": member}), checkpoint=tmp_path, **EAGER)


def test_an_evaluation_that_a_member_cuts_short_is_warned_of(tape):
    with pytest.warns(UserWarning, match="Only 3 batches .* the member 'a' of the evaluation data"):
        tape.evaluate_custom(Zip({"a": counting(3), "b": lambda: counting(5)}), **EAGER)


@pytest.mark.parametrize("kind", sorted(set(sources.SOURCES) - {"arrays"}))
def test_sources_in_a_plain_container_are_refused_by_naming_zip(tape, kind):
    make = sources.SOURCES[kind]
    for x in [{"a": make(2), "b": make(3)}, {"a": pairs(2), "b": make(3)}, [make(2), make(3)]]:
        with pytest.raises(TypeError, match=r"kerasloop\.Zip"):
            tape.fit_custom(x)
    with pytest.raises(ValueError, match=r"same number of rows.*kerasloop\.Zip"):
        tape.fit_custom({"a": pairs(2), "b": rows(7)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[rows(2)]], "`members` must be a dict"),
        ([{}], "at least one source"),
        ([{1: rows(2)}], "printable strings"),
        ([{"a": rows(2)}, 0], "`batch_size` must be an integer"),
        ([{"a": rows(2)}, {"b": 2}], "must name members: 'a'"),
        ([{"a": rows(2)}, None, "b"], "'longest', 'shortest', 'a'"),
        ([{"longest": rows(2)}], "ambiguous"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Zip(*arguments)


@pytest.mark.parametrize(
    ("member", "options", "message"),
    [
        (None, {}, r"members\['b'\]"),
        (rows(0), {}, "the member 'b' of the training data: it is empty"),
        (lambda: [], {}, "the member 'b' of the training data: it is empty"),
        ((rows(2), rows(3)), {}, "arrays of the member 'b'"),
        (itertools.repeat(rows(2)), {}, "is endless"),
        (rows(2), {"y": rows(2)}, "`y` must be None"),
        (rows(2), {"validation_split": 0.5}, "needs arrays"),
        (rows(2), {"class_weight": {0: 2}}, "needs batches"),
    ],
)
def test_a_zip_that_cannot_be_used_is_refused_before_any_step(tape, member, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tape.fit_custom(Zip({"a": rows(2), "b": member}, until="b"), **options, **EAGER)
    assert tape.trained() == []


@pytest.mark.parametrize("kind", sorted(KINDS))
def test_two_members_may_be_one_object_only_if_it_holds_no_position(tape, kind):
    same = KINDS[kind](3)
    if kind in ("arrays", "short arrays", "function", "dataset", "filtered"):
        tape.fit_custom(Zip({"a": same, "b": same}), epochs=2, **QUIET | EAGER)
        assert tape.columns() == [[0, 1, 2] * 2] * 2
        return
    for again in (same, (same,), Zip({"c": same})):
        with pytest.raises(ValueError, match=r"is both the member 'a' .* member 'b'"):
            tape.fit_custom(Zip({"a": same, "b": again}), max_steps=1, **EAGER)
    assert tape.trained() == []


def test_a_callable_that_saves_its_position_cannot_be_two_members(tape):
    class Reader:
        def __call__(self):
            return counting(3)

        state_dict = load_state_dict = lambda *_: None

    with pytest.raises(ValueError, match="The same Reader is both"):
        tape.fit_custom(Zip(dict.fromkeys("ab", Reader())), **EAGER)


def test_a_members_name_does_not_decide_its_random_numbers(tape):
    def columns(names):
        keras.utils.set_random_seed(0)
        tape.rewind().fit_custom(Zip(dict.fromkeys(names, drawing)), **QUIET)
        return tape.columns()

    assert columns("ab") == columns("cd")


@pytest.mark.parametrize("draw", [np.random.randint, None], ids=["global", "its own"])
def test_a_validation_member_that_is_left_inside_its_passes_resumes_exactly(tmp_path, draw):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        number = functools.partial(draw or np.random.default_rng(0).integers, BASE)
        held = Zip({"a": pairs(5), "b": lambda: drawing(number, length=3)}, until="a")
        options = {"validation_data": held, "checkpoint": folder, **QUIET, **EAGER}
        with user_warnings() as warned:
            history = ZipTape().fit_custom(Zip({"a": pairs(1)}), epochs=epochs, **options)
        return history.history, warned

    train(2, tmp_path)
    assert train(4, tmp_path) == train(4, None)


def test_the_compiled_loss_cannot_take_a_zip():
    custom = Update("sgd", loss=lambda model, data, training: ops.mean(model(data["b"])))
    data = Zip({"a": regression(), "b": regression()[0]})
    for optimizer in ["sgd", {"body": "sgd", "head": custom}]:
        with pytest.raises(ValueError, match=r"Update\(loss="):
            two_layers(optimizer=optimizer).fit_custom(data)


@pytest.mark.skipif(BACKEND == "torch", reason="has no sparse operations")
def test_a_member_may_be_sparse():
    sparse = pytest.importorskip("scipy.sparse")

    def loss(model, data, training):
        return ops.mean((model(data["a"][0]) - data["a"][1]) ** 2) + 0 * ops.mean(data["b"])

    (x, y), plain = regression(8), two_layers()
    model = two_layers(optimizer={"default": Update("sgd", loss=loss)})
    model.fit_custom(Zip({"a": (sparse.csr_matrix(x), y), "b": rows(2)}), **QUIET | EAGER)
    plain.fit_custom(x, y, **QUIET | EAGER)
    assert_close(model, plain)
