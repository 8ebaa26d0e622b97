"""The phases of a resume, and the replay of sources that cannot save their position."""

import functools
import math
import pathlib
import time
from collections.abc import Mapping
from typing import Any

import keras

from kerasloop.backend import backend
from kerasloop.checkpoint import signature
from kerasloop.checkpoint.schema import FeedState, InnerLoopState, SetName, Settings, WorkerState
from kerasloop.checkpoint.settings import ScriptSettings
from kerasloop.checkpoint.store import Saved
from kerasloop.data import randomness
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.source import Replay, Source
from kerasloop.diagnostics.stopwatch import COMPILING
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.leftovers import take_leftovers
from kerasloop.loop.outer import OuterLoop
from kerasloop.loop.progress import Progress
from kerasloop.loop.saver import Saver
from kerasloop.updates.plain_numbers import keeping_numbers
from kerasloop.updates.variables import preserved
from kerasloop.utils.checks import warn

_QUICK_SECONDS = 10
# Reading that was hidden behind the steps, as by `prefetch`, shows only once it is done again.
_PATIENCE_SECONDS = 60


def resume(loop: OuterLoop, saver: Saver, saved: Saved) -> None:
    """Brings a loop that has not begun to where the saved run was."""
    model, training, cluster, state = loop.model, loop.training, loop.cluster, saved.state
    feed, runner, script = training.feed, training.runner, saver.script
    check = functools.partial(signature.check, directory=saver.store.directory)

    # 1. Refuse a checkpoint whose state cannot even be read here.
    check({"backend": keras.config.backend()}, state)
    check({"workers": cluster.size}, {"workers": len(state["workers"])})
    worker = state["workers"][cluster.rank]
    positions = _positions(loop, worker, chiefs=state["workers"][0])
    progress = loop.progress = Progress(**state["progress"])
    _keep_alias(loop, list(worker["validation"]), saver.store.directory)
    replayer = Replayer(loop, saver.options.replay, positions)

    # 2. Draw the batch that the saved run began with, to show the step its shapes.
    take_leftovers(feed, positions["training"]["data"], script.directory)
    replayer.rewind()
    block = training.first_block()
    check(_comparable(feed, feed.signature(), state["data"], script), state["data"])

    # 3. Make every variable that the checkpoint will fill, and refuse that of another model.
    with loop.stopwatch.timing(COMPILING), keeping_numbers(model):
        runner.build(block)
        if not (runner.runs_python and model.built):
            runner.dry_run(block)
    check(signature.of_model(model, cluster.replicas), state["model"])
    signature.build_optimizers(model, state["optimizers"])
    check(signature.of_optimizers(model), state["optimizers"])
    if runner.runs_python and saver.variables.lacks_any(worker["variables"]):
        with keeping_numbers(model):
            runner.dry_run(block)
    generators_after_first_batch = randomness.capture()

    # 4. Notice edits to the script, before a callback can change a rate.
    is_used_up = positions["training"]["data"]["exhausted"] and not progress.epoch_step
    trains_nothing = replayer.is_finished or is_used_up
    _compare_scripts(loop, saver, state["settings"], positions, trains_nothing)

    # 5. Let the callbacks begin. Until here, no weight has changed and no file is touched.
    loop.begin_training(resuming=True)
    if progress.epoch_step and not loop.is_finished():
        loop.begin_epoch()
        if worker["training"]["is_announced"]:
            loop.callbacks.batch_hooks("train").before(progress.epoch_step)
    verb = "is finished, after" if trains_nothing else "goes on from"
    loop.display.say(f"The checkpointed run {verb} step {progress.step}.")
    if trains_nothing:
        loop.saver = None

    # 6. Put the saved state over whatever they did, and edited rates over that.
    saver.weights.restore(saved.weights, state["extra_weights"])
    # Any trace may hold values that were derived from the old weights.
    model.train_function = model.test_function = model.predict_function = None
    loop.callbacks.restore(worker, state["history"])
    saver.restore_numbers(worker["layer_attributes"])
    saver.restore_record(state["record"])
    saver.variables.assign(worker["variables"])
    backend().restore_extra_state(model, worker["backend_state"])
    if state["settings"]:
        script.take_edited_rates(state["settings"], loop.display.say)
    model.stop_training = progress.stopped

    # 7. Bring each source back to its place. That may read it again, and it may call the model.
    uses_model = any(inner.feed.uses_model for inner in [training, *loop.validation.loops.values()])
    with preserved([*model.non_trainable_weights, *saver.variables.all()] if uses_model else []):
        replayer.restore_validation()
        randomness.restore(generators_after_first_batch)
        is_in_place = replayer.restore_training()
    replayer.finish()

    # 8. Restore the global generators, but for any that the source had moved by reading ahead.
    moved = worker["training"]["data"]["drawn_from"] if is_in_place else []
    randomness.restore({k: one for k, one in worker["generators"].items() if k not in moved})


def _keep_alias(loop: OuterLoop, saved: list[SetName], directory: pathlib.Path) -> None:
    """A monitor has learned from the plain `val_` keys, so they must stay those of one set."""
    names = loop.validation.names
    if saved and saved[0] in names:
        loop.validation.alias_to(saved[0])
    elif saved and names:
        named = tuple(f"val_{name}_" for name in names if name)
        for monitor in loop.callbacks.monitors():
            if monitor.startswith("val_") and not monitor.startswith(named):
                was = "that had no name" if saved[0] is None else repr(saved[0])
                raise ValueError(
                    f"A callback monitors {monitor!r}. In the checkpoint in '{directory}' that is "
                    f"of the validation set {was}, which this call lacks. Keep that set, or "
                    "monitor another by its name."
                )


def _compare_scripts(
    loop: OuterLoop, saver: Saver, saved: Settings | None, positions: WorkerState, is_finished: bool
) -> None:
    """Refuses the script of another run, and warns of edits and of a call that trains nothing."""
    script, sets = saver.script, loop.validation.loops
    pairs = [(loop.training, positions["training"])]
    pairs += [(sets[name], state) for name, state in positions["validation"].items()]
    streams = []  # Those that begin with another batch than they did.
    for inner, inner_state in pairs:
        feeds = [(f, s) for f, s in inner.feed.with_members(inner_state["data"]) if s]
        # Data that this process has moved on no longer begins where it did.
        fresh = [(feed, state) for feed, state in feeds if not script.has_read(feed.source)]
        is_known = any(state["first_fingerprints"] for _, state in fresh)
        if is_finished and saver.options.replay != "none" and loop.cluster.all_max(is_known)[0]:
            inner.first_block()
            streams += [feed.source.name for feed, state in fresh if not feed.begins_like(state)]
        for feed, state in feeds:
            if feed.first_fingerprints is None or script.has_read(feed.source):
                feed.first_fingerprints = state["first_fingerprints"]

    def compare() -> None:
        if saved and is_finished:
            script.refuse_edits(saved, streams)
        elif saved:
            script.warn_of_edits(saved)
        if is_finished:
            progress = loop.progress
            warn(
                f"This call trains nothing: the run in '{script.directory}' is finished, with "
                f"{progress.step} steps and {progress.epoch} whole epochs, and is restored. To "
                "train it further, raise `epochs` or `max_steps`. For a new run, choose another "
                "folder."
            )

    script.settings()
    loop.cluster.broadcast(compare)


def _comparable(
    feed: ResumableFeed, now: Mapping[str, Any], saved: Mapping[str, Any], script: ScriptSettings
) -> dict[str, Any]:
    """Leaves out the batch size of a stream whose first batch may not show it."""
    now, source = dict(now), feed.source
    may_differ = script.has_read(source) or (feed.is_afresh and source.order_seed is not None)
    if source.runs_user_code and (may_differ or saved.get("batch_size") is None):
        now["batch_size"] = saved.get("batch_size")
    if members := source.members:
        theirs = saved.get("members", {})
        now["members"] = {
            key: _comparable(members[key], one, theirs.get(key, {}), script)
            for key, one in now["members"].items()
        }
    return now


def _positions(loop: OuterLoop, own: WorkerState, chiefs: WorkerState) -> WorkerState:
    """Returns a worker's state, with the chief's place in all but a distributed dataset."""

    def placed(inner: InnerLoop, own: InnerLoopState, chiefs: InnerLoopState) -> InnerLoopState:
        return own if inner.feed.source.is_distributed else {**own, "data": chiefs["data"]}

    training = placed(loop.training, own["training"], chiefs["training"])
    sets = {
        name: placed(inner, own["validation"][name], chiefs["validation"][name])
        for name, inner in loop.validation.loops.items()
        if name in chiefs["validation"]
    }
    return {**own, "training": training, "validation": sets}


class Replayer:
    """The part of a resume that restores each inner loop, as `Checkpoint(replay=...)` asks."""

    def __init__(self, loop: OuterLoop, mode: str, saved: WorkerState) -> None:
        self._loop = loop
        self._mode = mode
        self._saved = saved
        self._sets = {
            name: (inner, saved["validation"][name])
            for name, inner in loop.validation.loops.items()
            if name in saved["validation"]
        }
        self.is_finished = loop.is_finished() or loop.budget_left() <= 0
        self._validates = not loop.is_finished()  # A budget's last epoch is closed again.
        self._starts_afresh = mode == "none" and not self.is_finished
        self._skips_replay = False
        everything = [(loop.training, saved["training"]), *self._sets.values()]
        feeds = (pair for one, s in everything for pair in one.feed.with_members(s["data"]))
        seconds = [state["read_seconds"] for feed, state in feeds if state and feed.source.replays]
        self._may_skip = mode == "auto" and None not in seconds
        self._skips_at_once = self._may_skip and sum(filter(None, seconds)) >= _QUICK_SECONDS
        self._started: float | None = None  # When the first batch was read again.
        self._afresh: list[str] = []

    def rewind(self) -> None:
        """Call before any batch is read."""
        for inner, state in [(self._loop.training, self._saved["training"]), *self._sets.values()]:
            self._rewind(inner.feed, state["data"])

    def restore_validation(self) -> None:
        self._skips_replay = not self._validates or (self.is_finished and self._mode == "none")
        for name, (inner, state) in self._sets.items():
            inner.restore(state)
            self._restore(inner.feed, state["data"], self._loop.validation.pass_limit(name))

    def restore_training(self) -> bool:
        """Returns whether the data is back at its place."""
        inner, state = self._loop.training, self._saved["training"]
        self._skips_replay = self.is_finished
        inner.restore(state)
        for feed, saved in inner.feed.with_members(state["data"]):
            if saved:
                feed.source.lead_with(saved["leaders"])
        return self._restore(inner.feed, state["data"], math.inf)

    def finish(self) -> None:
        self._loop.display.end()
        if any(self._loop.cluster.all_gather(self._started is not None)):
            self._loop.time_limit.allow_for_replay()
        if self._afresh and self._loop.cluster.is_chief:
            warn(f'With replay="none", the data starts afresh: {", ".join(self._afresh)}.')

    def _rewind(self, feed: ResumableFeed, state: FeedState, afresh: bool = False) -> None:
        if afresh or (self._starts_afresh and feed.must_replay(state)):
            feed.start_afresh(state)
        else:
            feed.rewind_randomness(state)
        for key, member, saved in _members(feed, state):
            # The leaders start together, or the wrong one would seem to be the longest.
            self._rewind(member, saved, feed.is_afresh and key in state["leaders"])

    def _restore(self, feed: ResumableFeed, state: FeedState, pass_limit: float) -> bool:
        def restore_members() -> None:
            for _, member, saved in _members(feed, state):
                self._restore(member, saved, pass_limit if member.source.restarts else math.inf)

        if feed.source.members:
            feed.move_members(restore_members)
        if feed.is_afresh:
            self._afresh += [feed.source.name] * (not feed.source.members)
            return False
        if self._skips_replay and feed.must_replay(state):
            feed.skipped_replay = state["index"]
            return False
        is_exact = feed.seek(state, self._replay(feed.source.name, state, pass_limit))
        if is_exact and not self.is_finished and self._loop.cluster.is_chief:
            self._warn_if_shared(feed.source)
        return True

    def _replay(self, name: str, state: FeedState, pass_limit: float) -> Replay:
        display, is_announced = self._loop.display, False
        total = state["last_pass"]["batches"] if self._skips_at_once else state["batches_used"]

        def report(batches: int) -> None:
            nonlocal is_announced
            if not is_announced:  # Only a source that has to be read again reports anything.
                is_announced = True
                self._started = time.monotonic() if self._started is None else self._started
                display.say(f"Reading {total} batches of {name} again, without training.")
                display.begin("Replaying", total)
            display.update(batches)
            self._loop.signals.deliver()

        return Replay(pass_limit, self._skips, report)

    def _skips(self) -> bool:
        waited = 0 if self._started is None else time.monotonic() - self._started
        return self._skips_at_once or (self._may_skip and waited >= _PATIENCE_SECONDS)

    def _warn_if_shared(self, source: Source) -> None:
        """No replay repeats a callback's draws, and those after the last batch leave no trace."""
        if source.is_moved_by_others() and (name := self._loop.callbacks.holder_of(source.is_in)):
            warn(
                f"This resume may not be exact: the callback {name} holds {source.name}. If it "
                "draws from it, later batches will differ from those of an unbroken run. Give the "
                "callback a source of its own."
            )


def _members(feed: ResumableFeed, state: FeedState) -> list[tuple[str, ResumableFeed, FeedState]]:
    """Returns the members of a `Zip` that the saved run had too, each with its state."""
    members, saved = feed.source.members, state["members"]
    return [(key, member, saved[key]) for key, member in members.items() if key in saved]
