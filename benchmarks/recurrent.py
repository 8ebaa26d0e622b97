"""What each of the two savings in the loops of recurrent layers gains under XLA."""

import contextlib
import functools
from unittest import mock

from keras import layers
from measuring import Ratio, check_same_work, in_turns, row, table, timed_steps
from models import Workload, recurrent

from kerasloop.runners import tf_step

SMALL = recurrent(layers.LSTM, 32, 32)
WORKLOADS = {
    "LSTM 121, 121; 28 positions; batch 1": Workload(
        (28, 3), recurrent(layers.LSTM, 121, 121), 100, 1
    ),
    "LSTM 32, 32; 28 positions; batch 32": Workload((28, 8), SMALL, 60, 32),
    "LSTM 32, 32; 100 positions; batch 32": Workload((100, 8), SMALL, 20, 32),
    "LSTM 32, 32; 400 positions; batch 32": Workload((400, 8), SMALL, 5, 32),
}


def measure(rounds: int) -> None:
    table("model", "weights read once", "outputs written once")
    for name, workload in WORKLOADS.items():
        calls, models = {}, []
        for left_out in (None, "_weights_read_once", "_outputs_written_once"):
            models.append(model := workload.model(mixed=True))
            calls[left_out] = functools.partial(
                model.fit_custom, *workload.data(), workload.batch_size, verbose=0, engine="xla"
            )
            with contextlib.ExitStack() as stack:
                if left_out:
                    stack.enter_context(
                        mock.patch.object(tf_step, left_out, contextlib.nullcontext)
                    )
                calls[left_out]()  # The model keeps this trace.
        with_both, *without_one = in_turns(calls, rounds, timed_steps).values()
        steps = [int(model.optimizer.iterations) for model in models]
        check_same_work(name, steps, [model.history.history["loss"][-1] for model in models])
        row(name, *(Ratio.of(seconds, with_both) for seconds in without_one))
