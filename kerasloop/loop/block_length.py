"""The policy for the length of a block."""

import math

from kerasloop.data.block import MAX_BLOCK_STEPS

# Short enough for the bar, the clock and Ctrl-C. Long enough for a large step under XLA, which
# allocates its working memory anew at each call.
BLOCK_SECONDS = 0.5


def steps_per_loop(
    *,
    max_block_steps: int | None,
    one_at_a_time: bool,
    steps_left: float,
    steps_until_hook: float,
    steps_until_save: float,
    seconds_left: float,
    step_seconds: float,
) -> int:
    """Returns how many steps to make before Python sees the model again.

    Fewer are made if fewer batches of one shape are ready, or if the engine stops at one of them.

    Args:
        max_block_steps: The argument of `fit_custom`.
        one_at_a_time: Whether the source is read in lockstep.
        steps_left: Those of the epoch and of `max_steps`.
        steps_until_hook: When a callback is due.
        steps_until_save: When `Checkpoint(every_steps=)` is due.
        seconds_left: Those of `max_time`.
        step_seconds: The time of a step, or 0 until one has been measured.
    """
    if one_at_a_time or not step_seconds:
        return 1
    by_time = min(BLOCK_SECONDS / step_seconds + 1, seconds_left / step_seconds)
    by_count = min(max_block_steps or math.inf, steps_left, steps_until_hook, steps_until_save)
    return int(max(1, min(by_time, by_count, MAX_BLOCK_STEPS)))
