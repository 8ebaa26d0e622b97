"""One call of `fit_custom`, from the first batch to the last hook."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.callbacks.adapters import Journal
from kerasloop.callbacks.manager import BatchHooks
from kerasloop.checkpoint import moving
from kerasloop.checkpoint.options import Checkpointer
from kerasloop.checkpoint.parts import (
    Attributes,
    Part,
    RecordFiles,
    Stateful,
    StepVariables,
    backend_state,
    build_optimizers,
    model_signature,
    optimizer_signature,
    signature,
)
from kerasloop.checkpoint.settings import ScriptSettings, differences
from kerasloop.data import randomness
from kerasloop.data.batch import Batches
from kerasloop.data.convert import is_finite
from kerasloop.data.opening import open_source, open_split
from kerasloop.data.source import Reading, SourceInterrupted
from kerasloop.diagnostics.monitor import DivergenceWatch, StepRecord
from kerasloop.loop.evaluation import Validation, set_reading
from kerasloop.loop.steps import Call, Steps
from kerasloop.runners.base import RECORDED, BlockLogs
from kerasloop.updates.group import has_group
from kerasloop.updates.variables import keeping_numbers, mark_built_if_without_call, preserved
from kerasloop.utils import codec
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import is_overridden, plain_numbers


@dataclasses.dataclass(kw_only=True)
class Progress:
    """How far the run has come."""

    epoch: int = 0  # The open epoch, or the next one.
    epoch_step: int = 0  # 0 between epochs.
    step: int = 0
    validating: bool = False  # The open epoch has made all its steps.
    stopped: bool = False  # By a callback.
    epoch_logs: dict[str, Any] | None = None  # Of the last finished epoch.

    def state_dict(self) -> State:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)


class Trainer:
    """The epochs of one call. Between blocks it stops, saves and validates as they fall due."""

    def __init__(self, call: Call) -> None:
        self.call, self.model, self.arguments = call, call.model, call.arguments
        self.callbacks, self.display, self.cluster = call.callbacks, call.display, call.cluster
        self.timing = call.stopwatch.timing
        self.progress = Progress(epoch=self.arguments.initial_epoch)
        self._deadline = time.monotonic() + (self.arguments.max_time or math.inf)
        self._out_of_time = False
        self._ran_out: str | None = None  # The source that ended before the planned end.
        self._is_first_block = True
        if self.cluster.size > 1 and self.callbacks.has(keras.callbacks.BackupAndRestore):
            raise ValueError("`BackupAndRestore` cannot serve several workers. Use `checkpoint=`.")
        methods = ["fit", "make_train_function", "make_test_function"]
        call.mixin.warn_of_bypassed("fit_custom", methods, self.callbacks.has_mlflow())
        reading = call.training_data()
        with self.timing("reading"):
            source, held_out = self._open_data(reading)
            self.validation = Validation(call, held_out)
        self.training = Steps(call, reading, source)
        self.record = StepRecord()  # A call that does not record still passes on a saved one.
        self.checkpointer = self._make_checkpointer(reading) if call.folder else None

    def run(self) -> keras.callbacks.History:
        progress, feed = self.progress, self.training.feed
        mark_built_if_without_call(self.model)
        if self.checkpointer and self.checkpointer.saved:
            with self.timing("saving"):
                self._resume(self.checkpointer)
        else:
            self.training.build()
            self._begin_training()
        last_loss = self.training.logs.get("loss") if progress.epoch_step else None
        self._divergence = DivergenceWatch(self.cluster, last_loss)
        while not (self._is_finished() or self._out_of_time or self._ran_out):
            if not progress.epoch_step and (ending := feed.ending())[0]:
                self._ran_out = ending[1] or feed.source.name
            else:
                self._run_epoch()
        self._end_training()
        return self.callbacks.history.result

    # Epochs and blocks

    def _open_data(self, reading: Reading) -> Sequence[Any]:
        """Returns the source for training, and any that is held out of it."""
        given = self.arguments
        parts = given.x, given.y, given.sample_weight
        if given.splits:
            held = set_reading(self.call, given.validation_sets()[0], is_validation=True)
            return open_split(reading, held, parts, given.validation_split)
        if (source := open_source(reading, parts)).endless and not given.allows_endless_data:
            raise ValueError(
                f"The training data is {'None' if given.x is None else 'endless'}, so "
                "`steps_per_epoch`, `max_steps` or `max_time` must say when to stop. Received none "
                "of them."
            )
        return source, None

    def _begin_training(self) -> None:
        call, history, runner = self.call, self.callbacks.history.result, self.training.runner
        is_resumed = bool(self.checkpointer and self.checkpointer.saved)

        def journal(label: str) -> Journal | None:
            return call.folder and Journal(call.folder / "kerasloop.journal", label, is_resumed)

        if self.checkpointer:
            self._script.state_dict()  # Before a callback can change a layer.
        with self.timing("callbacks"):
            params = self.arguments.callback_params(self.training.feed.length)
            self.callbacks.set_model(self.model, params)
            self.callbacks.attach(self.validation.names, journal, call.cleanup)
        history.engine = runner.shown_engine
        history.steps = self.record.columns if self.arguments.record_steps else {}
        call.cleanup.callback(lambda: setattr(history, "engine", runner.shown_engine))
        call.cleanup.enter_context(call.mixin.training())
        self.model.stop_training = False
        _keras.take_restored_epoch(self.model)  # `fit` leaves it behind.
        self.callbacks.hooks.on_train_begin()
        if (restored_epoch := _keras.take_restored_epoch(self.model)) and not is_resumed:
            self.progress.epoch = restored_epoch
        if self.checkpointer:
            self._watch_attributes()

    def _is_finished(self) -> bool:
        progress, epochs = self.progress, self.arguments.epochs
        if epochs is not None and progress.epoch >= epochs:
            return True
        return not progress.epoch_step and (progress.stopped or self._budget_left() <= 0)

    def _budget_left(self) -> float:
        return (self.arguments.max_steps or math.inf) - self.progress.step

    def _until_save(self) -> float:
        saver = self.checkpointer
        return saver.steps_until_due(self.progress.step) if saver else math.inf

    def _begin_epoch(self) -> None:
        self.model.reset_metrics()
        self.callbacks.hooks.on_epoch_begin(self.progress.epoch)

    def _run_epoch(self) -> None:
        started = time.monotonic()
        if not self.progress.epoch_step:  # Otherwise the resume has begun it.
            self._begin_epoch()
        with self.training.runner.training_mode():
            is_trained = self.progress.validating or self._train()
        if not is_trained:
            self._save(only_new_steps=True)
            self.display.say(f"Out of time, and paused at step {self.progress.step}.")
        elif self.progress.epoch_step:
            self._end_epoch(started)

    def _train(self) -> bool:
        """Runs the epoch's steps. Returns False if it pauses before their end."""
        progress, feed = self.progress, self.training.feed
        hooks = self.callbacks.batch_hooks("train")
        wraps, source = self.arguments.steps_per_epoch is not None, feed.source
        # An epoch whose pass started afresh keeps its length. Else short calls would never end it.
        is_cut = source.is_afresh and progress.epoch_step > 0 and not wraps and source.restarts
        length = (feed.length if is_cut else None) or self.arguments.steps_per_epoch
        left = min((length or math.inf) - progress.epoch_step, self._budget_left())
        feed.begin_epoch(left, wraps, begun=progress.epoch_step > 0)
        behind = 0 if is_cut else progress.epoch_step - source.index  # After another batch size.
        total = min(progress.epoch_step + left, ((not wraps and feed.length) or math.inf) + behind)
        self.display.begin(self._label(), total, progress.epoch_step)
        agrees_at = 0
        while not (progress.stopped or self._out_of_time):
            with self._saving_on_error(lambda: self.training.is_whole and hooks.in_sync):
                steps = self._train_block(hooks)
            if not steps:
                is_exhausted, member = feed.ending()
                self._ran_out = member or (source.name if is_exhausted and wraps else None)
                break
            self.display.update(steps, self.training.logs)
            is_over = progress.epoch_step == length or (not wraps and source.ends_after(0))
            if progress.step < agrees_at:
                progress.stopped = False  # A stop waits for the others.
                continue
            quiet = self.training.quiet_steps(hooks, self._until_save(), self._deadline)
            quiet = self._between_blocks(quiet, saves_later=is_over or progress.stopped)
            agrees_at = progress.step + quiet if self.cluster.size > 1 else 0
        self.training.report()
        is_spent = self._budget_left() <= 0
        if self.checkpointer and (self._out_of_time or is_spent):
            is_over = progress.stopped or progress.epoch_step == length
            is_over = is_over or (not wraps and feed.pass_is_over())
            if not (is_over or is_spent):
                return False
            if not is_over:  # The run pauses here. What closes the epoch is for this caller alone.
                self._save(only_new_steps=True)
                self.checkpointer = None
        hooks.finish(progress.epoch_step, self.training.logs)
        with self._saving_on_error(), self.timing("reading"):
            feed.end_epoch(ends_pass=is_cut)
        return True

    def _train_block(self, hooks: BatchHooks) -> int:
        """Reads, runs, counts and reports one block. Returns its steps, or 0 at the epoch's end."""
        progress, training, first = self.progress, self.training, self.progress.epoch_step
        saver = self.checkpointer
        if not (batches := training.read(first, hooks, self._until_save(), self._deadline)):
            return 0
        # A step that fails leaves nothing to save, and a batch of a new form may make it fail.
        can_save = saver and self.cluster.size == 1 and training.is_whole
        if can_save and training.is_new_form(batches.block.spec):
            self._save(only_new_steps=True, waits=False)
        if self._is_first_block:
            self.validation.check(training, batches)
        look = functools.partial(self._look, batches, dataclasses.replace(progress))
        steps = training.run(batches, first, hooks, look)
        progress.step, progress.epoch_step = progress.step + steps, first + steps
        try:
            training.report(waits=False)
        finally:
            progress.stopped = self.model.stop_training and progress.epoch_step % hooks.stride == 0
        return steps

    def _look(self, batches: Batches, before: Progress, made: BlockLogs) -> None:
        """Takes the logs of a block. The next may be running."""
        if self._is_first_block:
            self.validation.check_names(self.training.logs)
        if self.arguments.record_steps:
            self._record(before.step, made)
        losses = made.columns.get("loss", [])
        self._divergence.look(batches, losses, before.epoch, before.epoch_step)
        self._is_first_block = False

    def _record(self, first: int, made: BlockLogs) -> None:
        keys = (key for key in made.columns if key.startswith(RECORDED))
        columns = {key.removeprefix(RECORDED): np.asarray(made.columns[key]) for key in keys}
        # A frozen update shows nothing, and still gets its keys.
        has_gaps = self._is_first_block and not is_overridden(self.model, "train_step")
        gaps = dict.fromkeys(self.call.mixin.meter.expected_keys() if has_gaps else (), math.nan)
        self.record.put(first, made.steps, gaps | columns)
        for callback in self.callbacks.adapters.values():
            callback.write_steps(first, columns)

    def _between_blocks(
        self, quiet: int, must_save: bool = False, saves_later: bool = False
    ) -> int:
        """Agrees with the other workers on what happens next, saves, and lets a signal through.

        Returns the fewest `quiet` steps that any allows before the next agreement.
        """
        progress, signals, saver = self.progress, self.call.signals, self.checkpointer
        due = must_save or (saver and not saves_later and saver.is_due(progress.step))
        due = due or (saver and saver.has_failed())  # A save begins by raising that error.
        late = time.monotonic() >= self._deadline
        votes = progress.stopped, late, due, signals.pending, -quiet
        stop, late, due, signal, fewest = self.cluster.all_max(*votes)
        progress.stopped, self._out_of_time = bool(stop), bool(late)
        if due or signal:
            self._save(waits=bool(signal))
        if signal:
            self.display.end()
            signals.deliver_to_all(signal, self.cluster)
        return -fewest

    def _end_epoch(self, started: float) -> None:
        progress = self.progress
        progress.validating = True
        logs = self.training.epoch_logs()
        saver = self.checkpointer if self.validation.sets or self.callbacks.ends_epochs() else None
        with self.timing("saving"):  # So that a resume from here ends the epoch afresh.
            holding = saver.holding() if saver else contextlib.nullcontext()
        with holding, self._saving_on_error():
            logs |= self.validation.run(progress.epoch, self._save)
            self.display.end()
            shown = self.validation.without_aliases(self.callbacks.end_epoch(progress.epoch, logs))
        self.display.epoch_line(self._label(), progress.epoch_step, started, shown)
        progress.epoch += 1
        progress.epoch_step, progress.validating, progress.epoch_logs = 0, False, logs
        if progress.stopped and not any(self.cluster.all_gather(bool(self.model.stop_training))):
            # A hook has taken the stop back. As in `fit`, the next epoch is a new pass.
            self.training.feed.end_epoch(ends_pass=self.arguments.steps_per_epoch is None)
        progress.stopped = self.model.stop_training
        self._between_blocks(0, must_save=True)

    def _end_training(self) -> None:
        self.display.end()
        self._save(only_new_steps=True)
        if name := self._ran_out:
            warn(
                f"{name[0].upper()}{name[1:]} ran out after {self.progress.step} steps and cannot "
                "restart, so training ends here. For more passes, pass a function that returns a "
                "new iterator."
            )
        self.training.runner.close()
        for callback in self.callbacks.adapters.values():
            callback.before_closing()
        # The last hook may have compiled the model again.
        is_used = has_group(self.model) or getattr(self.model.optimizer, "built", False)
        if is_used and self.progress.step:
            with backend.outside_step(self.model):
                self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        self.callbacks.hooks.on_train_end(self.progress.epoch_logs)
        self.cluster.barrier()

    def _label(self) -> str:
        total = "" if self.arguments.epochs is None else f"/{self.arguments.epochs}"
        return f"Epoch {self.progress.epoch + 1}{total}"

    # Saving

    def _make_checkpointer(self, reading: Reading) -> Checkpointer:
        """Its keys are those of the stored format."""
        call, model, callbacks, feed = self.call, self.model, self.callbacks, self.training.feed
        sets = {name: one.steps.feed.source for name, one in self.validation.sets.items()}
        self._script = ScriptSettings(reading, feed.source, sets, callbacks.given)
        call.cleanup.callback(self._script.close)
        self._variables = StepVariables(call.mixin, self.training.runner)
        self._phase = moving.Phase(call.mixin)
        self._attributes = Attributes(call.folder), Attributes(call.folder)
        shared: dict[str, Stateful] = {
            "model": signature(lambda: model_signature(model, self._script.frozen()), call.folder),
            "optimizers": signature(lambda: optimizer_signature(model), call.folder),
            "data": signature(feed.signature, call.folder),
            "settings": self._script,
            "progress": self.progress,
            "history": callbacks.history,
            "record": RecordFiles(self.record, call.mixin, call.folder),
            "phase": self._phase,
            "updates": call.mixin,
            "accumulation": Part(
                functools.partial(moving.accumulation_of, model),
                functools.partial(moving.keep_update_counts, model),
            ),
        }
        own: dict[str, Stateful] = {
            "variables": self._variables,
            "training": self.training,
            "validation": self.validation,
            "stock_callbacks": Part(callbacks.builtin_state, callbacks.load_builtin_state),
            "own_callbacks": Part(callbacks.custom_state, callbacks.load_custom_state),
            "callback_attributes": self._attributes[0],
            "layer_attributes": self._attributes[1],
            "generators": Part(randomness.capture, randomness.restore),
            "backend_state": backend_state(model),
        }
        options = self.arguments.checkpoint
        checkpointer = Checkpointer(options, self.cluster, model, shared=shared, own=own)
        with self.timing("saving"):
            checkpointer.open(call.cleanup)
        return checkpointer

    def _watch_attributes(self) -> None:
        """Call after `on_train_begin`, which a resume calls too. Also refuses a bad state."""
        layers = [(layer, plain_numbers) for layer in _keras.all_layers(self.model)]
        self._attributes[0].watch(self.callbacks.attribute_holders(), self.call.cleanup)
        self._attributes[1].watch(dict(enumerate(layers)), self.call.cleanup)
        for callback in self.callbacks.adapters.values():
            codec.check_early(callback.custom_state)

    def _save(self, only_new_steps: bool = False, waits: bool = True) -> None:
        """Unless it `waits`, the files are written while the run goes on."""
        self.training.report()
        checkpointer, step = self.checkpointer, self.progress.step
        halts = self.callbacks.has(keras.callbacks.TerminateOnNaN)  # Even at finite weights.
        with self.timing("saving"):
            if checkpointer and step and not (only_new_steps and checkpointer.has_saved(step)):
                checkpointer.save(step, halts and not is_finite(self.training.logs.get("loss")))
            if checkpointer and waits:
                checkpointer.wait()

    @contextlib.contextmanager
    def _saving_on_error(self, is_whole: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """The other workers may know nothing of an error, and a save needs them all."""
        try:
            yield
        except (Exception, SourceInterrupted) as error:
            try:
                if self.cluster.size == 1 and is_whole():
                    self._save(only_new_steps=True)
            except Exception as failure:
                if not isinstance(error, Exception):  # A signal, which shows no note.
                    raise failure from None
                error.add_note(f"Step {self.progress.step} could not be saved either: {failure!r}")
            raise

    # Resuming

    def _resume(self, checkpointer: Checkpointer) -> None:
        model, training, progress = self.model, self.training, self.progress
        saved, replay, say = checkpointer.saved, self.arguments.checkpoint.replay, self.display.say
        checkpointer.load("progress")
        self.validation.keep_alias(list(saved["validation"]))
        sets = self.validation.with_states(saved["validation"])
        everything = [(training, saved["training"]), *sets]

        # 1. Draw the batch that the saved run began with, to show the step its shapes.
        is_spent = self._is_finished() or self._budget_left() <= 0
        may_start_afresh = replay == "none" and not is_spent
        shared = functools.partial(moving.sharing_change, saved, training.feed.signature())
        is_reshared, is_recut = self.cluster.broadcast(shared)
        for steps, state in everything:  # A budget's last epoch is validated again.
            is_idle = is_spent if steps is training else self._is_finished()
            is_afresh = (is_recut and steps is training) or (None if may_start_afresh else False)
            steps.rewind(state, is_afresh, "none" if is_idle else replay)
        block = training.first_block()
        if not is_reshared:
            self.cluster.broadcast(lambda: checkpointer.load("data"))

        # 2. Make the weights and the optimizers' variables, and refuse those of another model.
        was_traced = bool(self.call.mixin.traces_of("train_step").steps)
        with self.timing("compiling"), keeping_numbers(model):
            training.runner.build(block)
            # A trace would build the optimizers for the weights that the script trains.
            is_later_phase = self._phase.differs(saved["phase"])
            if not (model.built and (training.runner.runs_python or is_later_phase)):
                training.runner.dry_run(block)
            self._script.state_dict()
            checkpointer.load("phase", "model")
            build_optimizers(model, saved["optimizers"])
            with moving.listed_as_saved(model, saved["accumulation"]):
                checkpointer.load("optimizers")
        generators = randomness.capture()

        # 3. Notice edits to the script, before a callback can change a rate.
        is_used_up = saved["training"]["data"]["exhausted"] and not progress.epoch_step
        (trains_nothing,) = self.cluster.all_max(is_spent or is_used_up)
        self._script.state_dict()
        is_edited = self.cluster.broadcast(lambda: self._compare(saved, everything, trains_nothing))

        # 4. Let the callbacks begin. Until here, no weight has changed and no file is touched.
        self._begin_training()
        if progress.epoch_step and not self._is_finished():
            self._begin_epoch()
            if saved["training"]["is_announced"]:
                self.callbacks.batch_hooks("train").before(progress.epoch_step)
        verb = "is finished, after" if trains_nothing else "goes on from"
        say(f"The checkpointed run {verb} step {progress.step}.")
        self.checkpointer = None if trains_nothing else checkpointer

        # 5. Put the saved state over whatever they did, and edited rates over that.
        with self.timing("compiling"), keeping_numbers(model):
            checkpointer.load("phase", "updates")
            build_optimizers(model, saved["optimizers"])
            if self._variables.lacks_any(saved["variables"]):
                training.runner.dry_run(block, keeps_weights=False)
        # This call's own traces were made before the hooks, which an unbroken run calls first.
        with moving.retracing_if_changed(model, always=is_edited or not was_traced):
            with moving.listed_as_saved(model, saved["accumulation"]):
                checkpointer.load_weights(with_optimizers=True)
            checkpointer.load("variables", "accumulation", "backend_state", "layer_attributes")
        self._phase.pin(saved["phase"])
        checkpointer.load("stock_callbacks", "own_callbacks", "callback_attributes")
        checkpointer.load("history", "record", "settings")
        for one, _, rate in self._script.edited_rates(saved["settings"]):
            say(f"The learning rate of {one.name} is now {rate:g}, as the script says.")
        model.stop_training = progress.stopped

        # 6. Bring each source back to its place. That may read it again, and it may call the model.
        started, sources = time.monotonic(), [steps.feed.source for steps, _ in everything]
        uses_model = any(source.uses_model() for source in sources)
        for steps, state in everything if self._moves(saved) else ():
            state["runner"] = steps.runner.state_dict()  # It chooses its engine and shapes anew.
        with preserved(self._variables.by_key().values() if uses_model else []):
            checkpointer.load("validation")
            randomness.restore(generators)
            checkpointer.load("training")
            if uses_model:
                checkpointer.load_weights(with_optimizers=False)
        replayed = randomness.capture(training.feed.source.generators_ahead)
        checkpointer.load("generators")
        randomness.restore(replayed)  # When they were saved, reading ahead had moved these.
        self._deadline += time.monotonic() - started
        afresh = [end.name for source in sources for end in source.ends() if end.is_afresh]
        if afresh and self.cluster.is_chief:
            cause = "With other shares" if is_recut else 'With replay="none"'
            warn(f"{cause}, the data starts afresh: {', '.join(afresh)}.")

    def _moves(self, saved: State, with_devices: bool = True) -> list[str]:
        """Returns how this call shares out the rows otherwise than the saved run did."""
        before = {"the batch size": moving.batch_sizes(saved["data"])}
        now = {"the batch size": moving.batch_sizes(self.training.feed.signature())}
        if with_devices:
            names = "the number of replicas", "the number of workers"
            before |= zip(names, (saved["replicas"], len(saved["workers"])), strict=True)
            now |= zip(names, (self.cluster.replicas, self.cluster.size), strict=True)
        return differences(before, now)

    def _compare(self, saved: State, everything: list[Any], trains_nothing: bool) -> bool:
        """Refuses the script of another run. Warns of edits, and returns whether there are any."""
        if not trains_nothing:
            return self._script.warn_of_edits(saved["settings"], self._moves(saved))
        if saved["settings"]:
            compared = [] if self.arguments.checkpoint.replay == "none" else everything
            found = (steps.feed.source.begins_otherwise(state["data"]) for steps, state in compared)
            streams = [name for names in found for name in names]
            self._script.refuse_edits(saved["settings"], self._moves(saved, False), streams)
        warn(
            f"This call trains nothing: the run in '{self.call.folder}' is finished, with "
            f"{self.progress.step} steps and {self.progress.epoch} whole epochs, and is restored. "
            "To train it further, raise `epochs` or `max_steps`. For a new run, choose another "
            "folder."
        )
        return False
