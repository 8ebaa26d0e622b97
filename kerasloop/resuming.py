"""Going on from a checkpoint: every phase of a resume, in order."""

import functools

import keras

from kerasloop.checkpoint import signature, step_variables
from kerasloop.checkpoint.saver import Saver
from kerasloop.checkpoint.store import Saved
from kerasloop.data import randomness
from kerasloop.data.resumable import Leftover
from kerasloop.engine.traces import drop_traces
from kerasloop.loop import Loop
from kerasloop.position import Progress
from kerasloop.replaying import Replayer


def resume(loop: Loop, saver: Saver, saved: Saved, leftover: Leftover | None) -> None:
    """Brings a loop that has not begun to where the saved run was."""
    model, training, cluster, state = loop.model, loop.training, loop.cluster, saved.state
    feed, runner, script = training.feed, training.runner, saver.script
    check = functools.partial(signature.check, directory=saver.store.directory)

    # 1. Refuse a checkpoint whose state cannot even be read here.
    check({"backend": keras.config.backend()}, state)
    check({"workers": cluster.size}, {"workers": len(state["workers"])})
    own, chiefs = state["workers"][cluster.rank], state["workers"][0]
    loop.progress = Progress(**state["progress"])
    replayer = Replayer(loop, saver.options.replay, chiefs)

    # 2. Draw the batch that the saved run began with, to show the step its shapes.
    if leftover:
        feed.begin_with(leftover, chiefs["training"]["data"])
    replayer.rewind()
    block = training.first_block()
    check(feed.signature(), state["data"])

    # 3. Make every variable that the checkpoint will fill, and refuse that of another model.
    runner.build(block)
    if runner.engine != "eager" or not model.built:
        runner.rehearse(block)
    check(signature.of_model(model), state["model"])
    signature.build_optimizers(model, state["optimizers"])
    check(signature.of_optimizers(model), state["optimizers"])
    is_eager = runner.engine == "eager"
    if is_eager and step_variables.lacks_any(model, runner.effects, own["variables"]):
        runner.rehearse(block)
    generators_after_first_batch = randomness.capture()

    # 4. Notice edits to the script, before a callback can change a rate.
    script.settings()
    if state["settings"] and cluster.is_chief:
        script.warn_of_edits(state["settings"])

    # 5. Let the callbacks begin. Until here, no weight has changed and no file is touched.
    loop.begin_training(resuming=True)
    if loop.progress.epoch_step and not loop.is_finished():
        loop.begin_epoch()
    verb = "is finished, after" if loop.is_finished() else "goes on from"
    loop.display.say(f"The checkpointed run {verb} step {loop.progress.step}.")

    # 6. Put the saved state over whatever they did, and edited rates over that.
    saver.weights.restore(saved.weights, state["extra_weights"])
    drop_traces(model)
    loop.callbacks.restore(own["stock_callbacks"], own["own_callbacks"], state["history"])
    step_variables.assign(model, runner.effects, own["variables"])
    if state["settings"]:
        script.take_edited_rates(state["settings"], loop.display.say)
    model.stop_training = loop.progress.stopped

    # 7. Bring each source back to its place. That may read it again.
    replayer.restore_validation()
    randomness.restore(generators_after_first_batch)
    is_in_place = replayer.restore_training()
    replayer.finish()

    # 8. Restore the global generators, but for any that the source had moved by reading ahead.
    moved = own["training"]["data"]["drawn_from"] if is_in_place else []
    randomness.restore({name: one for name, one in own["generators"].items() if name not in moved})
