"""Drawn scripts: `fit_custom` beside `fit`, a resume beside an unbroken run, and accumulation."""

import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import re
import tempfile

import keras
import numpy as np
import pytest
from helpers import BACKEND, Calls, Crash, Kill, assert_close, compiled_for, user_warnings, values
from hypothesis import given, note, seed, settings
from native import library
from scripts import (
    EXAMPLES,
    GENERATED,
    SEEDS,
    SOURCES,
    arguments_of,
    build,
    compile_as,
    data_of,
    distributed,
    drawn,
    held_out,
    like_one_device,
    loader,
    loop_of,
    model_of,
    scope_of,
    script_from,
    with_counts,
    within_limits,
    zipped,
)

import kerasloop

pytestmark = [
    pytest.mark.slow,
    pytest.mark.generated,
    pytest.mark.timeout(0),
    pytest.mark.filterwarnings("ignore"),
]

CAUSES = ["kill", "source error", "divergence", "budget"]
# JAX raises nothing, and makes up a number or NaN.
BAD_INDEX = (IndexError, RuntimeError) if BACKEND == "torch" else ()
if BACKEND == "tensorflow":
    BAD_INDEX = library.errors.InvalidArgumentError
RESUMED_EPOCHS = 3  # So that there may be two passes to skip.


class EpochCalls(Calls):
    """Has no batch hook, so blocks stay long."""

    def __init__(self):
        super().__init__()
        for name in [name for name in vars(self) if "batch" in name]:
            delattr(self, name)


class LateCalls(EpochCalls):
    async_safe = True

    def __init__(self):
        super().__init__()
        self.steps = {}  # `fit` may deliver them in any order.

    def on_train_batch_end(self, batch, logs=None):
        self.steps[f"{len(self.of('epoch_begin'))} {len(self.of('train_begin'))} {batch}"] = logs


@dataclasses.dataclass
class Run:
    """One side of a comparison, and the things that a script may do to it."""

    script: object
    method: str
    options: dict

    def __post_init__(self):
        keras.utils.set_random_seed(0)
        self.model, self.made = model_of(self.script, method=self.method)
        if self.method == "fit_custom" or self.script.optimizer == "dict":
            kerasloop.mix_in(self.model)
        self.batch_size, self.takes_stops_back = 4, False
        self.compile()

    def compile(self):
        compile_as(self.script, self.model, **self.options)
        if self.method == "fit" and self.script.optimizer == "ScheduleFreeAdamW":
            # Built in a trace, it would lose its copy of the weights: a listed difference.
            build(self.script, self.model)
            self.model.optimizer.build(self.model.trainable_weights)

    def nothing(self):
        pass

    def stop(self):
        self.model.stop_training = True

    def skip_the_rest_of_the_epoch(self):
        self.stop()
        self.takes_stops_back = True

    def stop_evaluating(self):
        self.model.stop_evaluating = True

    def lower_the_rate(self):
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        for member in getattr(optimizer, "optimizers", [optimizer]):
            member.learning_rate = 0.003

    def freeze(self):
        self.made["body"].trainable = False

    def freeze_and_forget(self):
        self.freeze()
        self.model.train_function = None

    def freeze_and_force(self):
        self.freeze()
        self.model.make_train_function(force=True)

    def freeze_and_compile(self):
        self.freeze()
        self.compile()
        self.model.make_train_function()

    def adapt(self):
        if "normalization" in self.made:
            self.made["normalization"].adapt(np.array([[0, 1], [4, 2]], "float32"))

    def adapt_and_forget_the_test(self):
        self.adapt()
        self.model.test_function = None

    def sweep(self):
        data = data_of(self.script)
        name = {"dict": "default"}.get(self.script.optimizer)
        if self.script.optimizer != "MultiOptimizer":
            options = {"batch_size": 4, "optimizer": name, "steps": 10, "stop": 0.1, "verbose": 0}
            kerasloop.find_learning_rate(self.model, data["x"], data.get("y"), **options)

    def other_batch_size(self):
        self.batch_size = 3


IN_A_HOOK = [
    *(("stop", hook) for hook in ("train_begin", "epoch_begin", "train_batch_end", "test_end")),
    ("skip_the_rest_of_the_epoch", "train_batch_end"),
    ("stop_evaluating", "test_begin"),
    ("lower_the_rate", "epoch_begin"),
    ("lower_the_rate", "train_batch_begin"),
    ("freeze", "train_begin"),
    ("freeze", "epoch_end"),
    ("freeze_and_force", "epoch_end"),
    ("freeze_and_compile", "epoch_end"),
    ("adapt", "train_begin"),
]
BETWEEN_CALLS = [
    *("nothing", "compile", "other_batch_size", "lower_the_rate", "adapt_and_forget_the_test"),
    *("freeze", "freeze_and_forget", "freeze_and_compile"),
]


def acting(run, action, hook):
    """Returns a callback that acts once: at a hook's first call, or at a batch hook's fourth."""
    calls = []

    def act(*_, **__):
        calls.append(hook)
        if len(calls) == (4 if "batch" in hook else 1):
            assert callback.model  # On JAX, asking for it makes `fit` take up what then changes.
            getattr(run, action)()

    def go_on(*_):
        run.model.stop_training &= not run.takes_stops_back

    callback = keras.callbacks.LambdaCallback(on_epoch_end=go_on)
    setattr(callback, f"on_{hook}", act)
    return callback


def is_possible(script, action):
    if BACKEND == "jax" and action.startswith("freeze") and action != "freeze_and_compile":
        return False  # There `fit` fails on a layer that is frozen after its optimizer was built.
    if action == "lower_the_rate":
        return "schedule" not in script.options
    if action == "skip_the_rest_of_the_epoch":  # `fit` loses its place in these, or fails.
        return script.source not in ("generator", "pydataset")
    if action == "other_batch_size":
        return script.task != "two outputs"
    if action.startswith("freeze") and action != "freeze_and_compile":
        # These optimizers of Keras's take only the variables that they were built for.
        is_strict = script.optimizer in ("MultiOptimizer", "Nadam", "ScheduleFreeAdamW")
        return not (is_strict or "ema" in script.options)
    return True


def outcome(run, recorder, in_a_hook, between_calls, **loop):
    model, script = run.model, run.script
    watcher = recorder and recorder()
    callbacks = list(filter(None, [watcher, in_a_hook and acting(run, *in_a_hook)]))
    if script.bad == "inf":
        callbacks.append(keras.callbacks.TerminateOnNaN())
    found = {"histories": []}
    try:
        for change in ["nothing", between_calls][: 1 + bool(between_calls)]:
            getattr(run, change)()
            if script.sweeps and found["histories"] and run.method != "fit" and not script.bad:
                run.sweep()
            train = model.fit if run.method == "fit" else loop_of(script, model, **loop)
            history = train(
                **distributed(script, arguments_of(script, run.batch_size)),
                callbacks=callbacks,
                shuffle=False,
                verbose=0,
            )
            found["histories"].append(history)
        if script.evaluates and not script.bad and run.method == "fit":
            found["evaluated"] = model.evaluate(**held_out(script), verbose=0, return_dict=True)
        elif script.evaluates and not script.bad:
            engine = loop["engine"]
            found["evaluated"] = model.evaluate_custom(**held_out(script), verbose=0, engine=engine)
    except BAD_INDEX:
        assert script.bad in ("token", "label")
        # What a failed step has already changed is up to the graph's threads.
        ends = watcher.of("train_batch_end") if watcher else []
        return {"steps before the error": [index for index, _ in ends]}
    found["weights"] = values(model.weights)
    found["optimizer"] = values(model.optimizer.variables)
    return found | {"calls": watcher and watcher.calls, "late": getattr(watcher, "steps", None)}


def on_one_engine(script):
    """`"auto"` may mix engines, which no `fit` does. Only float32 without dropout is near both."""
    if script.engine != "auto" or BACKEND != "tensorflow":
        return script
    is_coarse = "16" in script.policy
    script = dataclasses.replace(script, short_last=script.short_last and not is_coarse)
    if script.bad not in ("nan", "inf"):
        return script
    first = 0 if is_coarse or "dropout" in script.extras else script.bad_batch
    # Validation would run on XLA with weights that are NaN: a listed difference.
    return dataclasses.replace(script, bad_batch=first, validates=False)


def comparison_from(random):
    script = on_one_engine(like_one_device(script_from(random)))
    may_go_on = not (script.engine == "auto" and script.bad in ("nan", "inf") and script.bad_batch)
    # On JAX, `fit` ends with the weights and their averages in one array, and cannot donate both.
    may_go_on &= not (BACKEND == "jax" and "ema" in script.options)
    in_a_hook = [pair for pair in IN_A_HOOK if is_possible(script, pair[0])]
    if BACKEND == "jax":  # There `fit` would put the state of the old step into the new one.
        in_a_hook.remove(("freeze_and_compile", "epoch_end"))
    if BACKEND == "tensorflow" and script.replicas:  # As in `fit`, the optimizer is built before.
        in_a_hook = [pair for pair in in_a_hook if pair != ("freeze", "train_begin")]
    between_calls = [action for action in BETWEEN_CALLS if is_possible(script, action)]
    return (
        script,
        random.choice([None, Calls, EpochCalls, LateCalls]),
        random.choice(in_a_hook) if random.random() < 0.45 else None,
        random.choice(between_calls) if random.random() < 0.35 and may_go_on else None,
    )


@pytest.mark.parametrize("number", SEEDS)
def test_fit_custom_trains_as_fit_does(number):
    @GENERATED
    @seed(number)
    @given(drawn(comparison_from, number))
    def check(case):
        note(case)
        compare_with_fit(*case)
        gc.collect()  # Or the threads of Grain that `fit` left, and compiled code, pile up.

    check()


def without_batches_that_never_came(calls):
    """`fit` announces one batch too many if it does not know the length: a listed difference."""
    return [
        call
        for call, after in zip(calls, [*calls[1:], None], strict=True)
        if not call[0].endswith("batch_begin") or after[0].endswith("batch_end")
    ]


def compare_with_fit(script, recorder, in_a_hook, between_calls):
    plan = recorder, in_a_hook, between_calls
    loop = {"max_block_steps": script.block, "record_steps": script.record_steps}
    with scope_of(script):
        run = Run(script, "fit_custom", {})
        actual = outcome(run, *plan, engine=script.engine, **loop)
    engine = run.model.history.engine
    is_bad_index = script.bad in ("token", "label")
    if "steps before the error" in actual and (BACKEND, engine) == ("tensorflow", "xla"):
        engine = "graph"  # Under XLA, `fit` would let these through.
    options = compiled_for(engine)
    expected = outcome(Run(dataclasses.replace(script, replicas=None), "fit", options), *plan)
    if script.source == "grain" and expected.get("calls"):
        expected["calls"] = without_batches_that_never_came(expected["calls"])
    may_be_nan = script.bad in ("nan", "inf") or (is_bad_index and BACKEND == "jax")
    assert_close(actual, expected, tolerance=1e-4, equal_nan=may_be_nan)


@dataclasses.dataclass(frozen=True)
class Stop:
    """How a run is stopped, and how it is started again."""

    step: int
    cause: str
    replay: str
    is_slow: bool  # Whether reading took so long that "auto" skips passes.
    shuffle: bool | str
    adapts_again: bool
    bits: str
    raised: int | None = None  # The budget of a second call.
    counts: str | None = None  # The hook in which a callback with plain state acts.
    reads_model: bool = False  # If the source is a generator.
    factors: int = 20  # The rows of a `Zip`'s second member.
    recompiles: str | None = None  # The hook in which a callback freezes a layer, and compiles.


class Counting(keras.callbacks.Callback):
    """Has no `state_dict`. Its count sets the rates, and is logged."""

    def __init__(self, hook, sets_rates):
        super().__init__()
        self.count, self.seen, self.sets_rates = 0, [], sets_rates
        setattr(self, hook, self.act)

    def act(self, index, logs=None):
        self.count += 1
        self.seen.append(index)
        if logs:
            logs["counted"] = self.count + sum(self.seen)
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        for member in getattr(optimizer, "optimizers", [optimizer]) if self.sets_rates else ():
            member.learning_rate = 0.005 + 0.005 / self.count


def resume_from(random):
    script, cause = script_from(random, bad_values=["nan"]), random.choice(CAUSES)
    sources = [script.source] * 2 + [SOURCES[-1], "pydataset", "generator"]
    source = random.choice(["pydataset", "generator"] if cause == "source error" else sources)
    if script.container == "dataclass":  # Only tf.data gives these.
        source, cause = script.source, cause.replace("source error", "kill")
    # Keras's optimizers may fail on NaN in a sparse gradient.
    sequence = None if cause == "divergence" else script.sequence
    script = dataclasses.replace(script, source=source, sequence=sequence)
    if (BACKEND, script.task, cause) == ("torch", "binary", "divergence"):
        script = dataclasses.replace(script, task="labels")  # Its loss raises an error for NaN.
    script = within_limits(script)
    # No state after a NaN is saved, so the stop comes before it.
    script = dataclasses.replace(script, bad_batch=script.bad_batch or 7)
    earliest = script.bad_batch // (2 if source == "generator" else 1)  # That drops batches.
    last = earliest // 2 + 1 if script.bad else script.batches * RESUMED_EPOCHS
    step = random.randrange(1, last)
    if cause == "divergence":  # The hook that causes it is called only once in a stride.
        step = max(script.stride, step - step % script.stride)
    stop = Stop(
        step=step,
        cause=cause,
        replay=random.choice(["auto", "auto", "all", "none"]),
        is_slow=random.random() < 0.7,
        shuffle=not script.bad and random.choice([True, False, "batch"]),
        adapts_again=random.choice([True, False]),
        bits=random.choice(["MT19937", "MT19937", "MT19937", "PCG64", "Philox"]),
        counts=random.choice(
            [None, None, "on_epoch_begin", "on_epoch_end", "on_train_batch_begin"]
        ),
        reads_model=random.random() < 0.5,
        factors=random.choice([20, 3, 7, 18, 101]),
    )
    if cause == "budget" and stop.replay != "none" and step + 1 < last:
        stop = dataclasses.replace(
            stop, raised=random.choice([None, random.randrange(step + 1, last)])
        )
    may_zip = script.style != "custom step" and script.container != "dataclass"
    may_zip &= script.weights != "class"
    script = dataclasses.replace(script, zipped=may_zip and random.random() < 0.4)
    has_after = script.shrinks and (script.zipped or script.optimizer == "dict")
    if has_after and random.random() < 0.5:
        script = within_limits(
            dataclasses.replace(script, options=script.options | {"accumulation"})
        )
    if cause != "divergence" and random.random() < 0.3:
        options = script.options | {"accumulation"}
        script = with_counts(dataclasses.replace(script, options=options, bad=None), random)
    is_listed = script.source in ("pydataset", "generator", "grain") and not script.zipped
    if is_listed and script.task == "two outputs" and script.style != "custom step":
        script = dataclasses.replace(script, unlabelled=True)
    hooks = [None, None, "on_epoch_begin", "on_epoch_end"]
    return (
        dataclasses.replace(script, ballast=random.choice([None, None, "fixed", "moving"])),
        dataclasses.replace(stop, recompiles=random.choice(hooks)),
    )


@pytest.mark.parametrize("number", SEEDS)
def test_a_resume_ends_with_the_bits_of_an_unbroken_run(number, clock):
    @GENERATED
    @seed(number)
    @given(drawn(resume_from, number))
    def check(case):
        note(case)
        original = np.random.get_bit_generator()
        try:
            with scope_of(case[0]):
                compare_with_unbroken(*case, clock)
        finally:
            np.random.set_bit_generator(original)  # Hypothesis puts its state back.
        gc.collect()

    check()


def weighed_by(layer, batch):
    """Gives a batch sample weights that depend on the layer's present weights."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    factor = 1 + np.tanh(layer.kernel.numpy().sum()) / 2 if layer.built else 1
    rows = next(len(part) for part in keras.tree.flatten(y) if part is not None)
    return x, y, keras.tree.map_structure(lambda _: np.full(rows, factor, "float32"), y)


def resumable_arguments(script, stop, before_read, body):
    arguments = arguments_of(script) | {"epochs": RESUMED_EPOCHS, "shuffle": stop.shuffle}
    data = arguments["x"]
    if script.source == "dataset" and stop.shuffle and not script.short_last:
        arguments["x"] = data.shuffle(5, seed=1)
    elif script.source == "loader":
        arguments["x"] = loader(data.dataset, shuffle=bool(stop.shuffle) and not script.short_last)
    elif script.source == "generator":
        data = (before_read() or batch for batch in data if np.random.random() < 0.8)
        arguments["x"] = (
            map(functools.partial(weighed_by, body), data) if stop.reads_model else data
        )
    elif script.source == "pydataset":
        data.before_read = before_read
    return zipped(arguments, stop.factors) if script.zipped else distributed(script, arguments)


def compare_with_unbroken(script, stop, clock):
    def train(checkpoint=None, cause=None, adapts=True, max_steps=None):
        np.random.set_bit_generator(getattr(np.random, stop.bits)())
        keras.utils.set_random_seed(0)
        model, made = model_of(script, adapts)
        compile_as(script, kerasloop.mix_in(model))
        reads, saved_steps = itertools.count(), []

        def before_read():
            if cause == "source error" and next(reads) == stop.step:
                raise Crash

        def on_save(steps):  # So that no callback is needed, and blocks stay long.
            if cause == "kill" and steps > stop.step:
                raise Kill
            saved_steps.append(steps)

        def diverge(*_, **__):
            if max(saved_steps, default=0) >= stop.step:
                made["body"].kernel.assign(made["body"].kernel * np.nan)

        def recompile(epoch, logs=None):
            if epoch == (stop.recompiles == "on_epoch_begin"):
                made["body"].trainable = False
                compile_as(script, model)

        made["odometer"].on_save = on_save
        spoiler = keras.callbacks.LambdaCallback(on_train_batch_begin=diverge)
        callbacks = [spoiler, keras.callbacks.TerminateOnNaN()] * (cause == "divergence")
        if stop.recompiles:
            callbacks.append(keras.callbacks.LambdaCallback(**{stop.recompiles: recompile}))
        if stop.counts:
            callbacks.insert(0, Counting(stop.counts, "schedule" not in script.options))
        with contextlib.redirect_stdout(io.StringIO()) as output, user_warnings() as warned:
            history = loop_of(script, model, checkpoint=checkpoint)(
                **resumable_arguments(script, stop, before_read, made["body"]),
                callbacks=callbacks,
                max_steps=max_steps,
                engine=script.engine,
                max_block_steps=script.block,
                record_steps=script.record_steps,
                verbose=2,
            )
        state = values(model.variables + model.optimizer.variables)
        found = [state, history, history.engine, history.rows, list(history.steps.values())]
        return found, output.getvalue(), " ".join(warned)

    unbroken, *_ = train()
    with tempfile.TemporaryDirectory() as folder:
        every_steps = None if stop.cause in ("source error", "budget") else stop.step
        ending = {"kill": Kill, "source error": Crash}.get(stop.cause)
        with (
            pytest.raises(ending) if ending else contextlib.nullcontext(),
            clock.racing(stop.is_slow),
        ):
            checkpoint = kerasloop.Checkpoint(folder, every_steps)
            if stop.cause == "budget":
                train(checkpoint, max_steps=stop.step)
            else:
                assert "has diverged" in train(checkpoint, stop.cause)[2]
        checkpoint = kerasloop.Checkpoint(folder, replay=stop.replay)
        warned_before = train(checkpoint, max_steps=stop.raised)[2] if stop.raised else ""
        resumed, output, warned = train(checkpoint, adapts=stop.adapts_again)
    assert f"goes on from step {stop.raised or stop.step}." in output
    assert not re.search("not (be )?exact|has changed|read ahead", warned_before + warned)
    starts_afresh = stop.replay == "none" and script.source not in ("arrays", "frames", "grain")
    assert ("starts afresh" in warned) == starts_afresh
    if starts_afresh:  # Other batches follow, but the epochs before are kept and the rest is run.
        assert ("again, without training" in output, resumed[1].epoch) == (False, unbroken[1].epoch)
        done = stop.step // script.batches
        resumed, unbroken = (run[1].history["loss"][:done] for run in (resumed, unbroken))
    else:  # A norm is NaN where a scaled loss overflows.
        assert_close(resumed.pop(), unbroken.pop(), tolerance=0, equal_nan=True)
    assert_close(resumed, unbroken, tolerance=0, equal_nan=script.bad == "nan")


def accumulation_from(random):
    """Leaves out all that tells two small batches from a large one on any loss."""
    script = script_from(random, bad_values=[])
    script = dataclasses.replace(
        script,
        extras=script.extras - {"batch norm", "dropout", "constraint"},
        options=script.options - {"schedule"} | {"accumulation"},  # A schedule counts batches.
        # On TensorFlow, Keras treats an embedding's sparse gradient otherwise than a dense one.
        sequence=None if BACKEND == "tensorflow" else script.sequence,
        policy="float32",
        batches=12,
        bad_batch=0,
        stride=1,
        picks=False,
        initial_scale=256.0,
    )
    return like_one_device(with_counts(script, random)), random.choice([2, 3])


def test_accumulated_batches_train_as_fit_does_on_large_ones():
    def trained(script, method, steps, batch_size):
        keras.utils.set_random_seed(0)
        model, _ = model_of(script, method=method)
        if method == "fit_custom" or script.optimizer == "dict":
            kerasloop.mix_in(model)
        compile_as(script, model, steps)
        options = {"engine": script.engine, "record_steps": script.record_steps}
        if method == "fit" and script.optimizer == "ScheduleFreeAdamW":  # A listed difference.
            build(script, model)
            model.optimizer.build(model.trainable_weights)
        train = model.fit if method == "fit" else loop_of(script, model, **options)
        arguments = data_of(dataclasses.replace(script, batches=48 // batch_size), batch_size)
        train(**distributed(script, arguments), epochs=2, shuffle=False, verbose=0)
        return values(model.trainable_weights)

    @settings(GENERATED, max_examples=-(-EXAMPLES // 2))
    @seed(SEEDS[0])
    @given(drawn(accumulation_from, SEEDS[0]))
    def check(case):
        note(case)
        script, steps = case
        with scope_of(script):
            actual = trained(script, "fit_custom", steps, 4)
        expected = trained(dataclasses.replace(script, replicas=None), "fit", None, 4 * steps)
        assert_close(actual, expected, tolerance=1e-4)
        gc.collect()

    check()
