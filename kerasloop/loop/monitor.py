"""What is done with the readings of each block of training."""

import math
from typing import Any

from kerasloop.backend.cluster import Cluster
from kerasloop.backend.protocol import BlockLogs
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.data.block import BlockSlice
from kerasloop.diagnostics.divergence import DivergenceWatch
from kerasloop.diagnostics.log_values import is_finite
from kerasloop.diagnostics.step_record import Columns, StepRecord, columns_of
from kerasloop.loop.progress import Progress
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.introspection import is_overridden


class Monitor:
    """The keeper of the step record, and of the watch for a loss that is not finite."""

    def __init__(
        self, mixin: MixinState, callbacks: CallbackManager, records: bool, cluster: Cluster
    ) -> None:
        self.record = StepRecord()  # A call that does not record still passes on a saved one.
        self._mixin = mixin
        self._callbacks = callbacks
        self._records = records
        self._watch = DivergenceWatch(cluster)
        self._has_begun = False
        self._is_new_model = not mixin.traces

    def begin(self, last_loss: object) -> None:
        """Call just before the first step, with the loss that a resumed epoch has so far."""
        self._callbacks.history.steps = self.record.columns if self._records else {}
        self._watch.is_over |= not is_finite(last_loss)
        if self._is_new_model:  # Otherwise there is no compiling that dwarfs the cost.
            self._watch.check_weights(self._mixin.model)

    def take(self, batches: BlockSlice, made: BlockLogs, progress: Progress) -> None:
        """Call before `progress` counts the block."""
        if self._records:
            columns = columns_of(made.readings)
            gaps = {} if self._has_begun else self._gaps(columns)
            self.record.put(progress.step, made.steps, gaps | columns)
            self._callbacks.write_steps(progress.step, columns)
        self._has_begun = True
        self._watch.look(batches, made, progress.epoch, progress.epoch_step)

    def _gaps(self, columns: Columns) -> dict[str, Any]:
        """Gives the record the keys of a frozen update, and warns of those that a step hides."""
        expected = self._mixin.meter.expected_keys()
        if not is_overridden(self._mixin.model, "train_step"):
            return dict.fromkeys(expected, math.nan)
        if hidden := [key for key in expected if key not in columns]:
            warn(
                f"`record_steps` leaves out {listed(hidden)}, which your `train_step` does not "
                "show. It sees what the step gives to the optimizers from `compile`, and to a "
                "`Mean` metric with a loss's key as its name, outside any traced branch, loop or "
                "replica. With `kerasloop.Update` in the place of the step, it sees everything."
            )
        return {}
