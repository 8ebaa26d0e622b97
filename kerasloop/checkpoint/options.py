"""The options of a checkpoint."""

import datetime
import os
import pathlib

from kerasloop.utils import checks
from kerasloop.utils.checks import error_message


class Checkpoint:
    """Where and how often `fit_custom` saves a run, so that the same call goes on exactly.

    A run is always saved at each epoch's end, when a budget ends, on SIGTERM or Ctrl-C, and when
    a source, a validation or a callback raises an error. A run that has diverged is not saved.

    Example:

    ```python
    model.fit_custom(x, y, epochs=50, checkpoint=Checkpoint("runs/a", every_seconds=600))
    ```

    Args:
        directory: A folder for this run alone. It is made if need be.
        every_steps: Also save whenever the run's step count is a multiple of this.
        every_seconds: Also save when so many seconds, or a `timedelta`, have passed since the
            last save.
        keep: How many of the newest checkpoints to keep.
        replay: What a resume does with a source that cannot save its position. `"all"` reads
            everything again. `"auto"` does too if the run has spent under 10 s reading, and
            otherwise reads only the pass of the last trained batch. `"none"` starts it afresh.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        every_seconds: float | datetime.timedelta | None = None,
        keep: int = 2,
        replay: str = "auto",
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(error_message("directory", "the path of a folder", directory))
        if not str(directory) or "://" in str(directory):
            expected = "the path of a local or mounted folder"
            raise ValueError(error_message("directory", expected, directory))
        self.directory = pathlib.Path(directory).expanduser()
        self.every_steps = checks.check_optional_int("every_steps", every_steps)
        self.every_seconds = checks.check_seconds("every_seconds", every_seconds)
        self.keep = checks.check_int("keep", keep)
        checks.check_choice("replay", replay, ("auto", "all", "none"))
        self.replay = replay

    def __repr__(self) -> str:
        return (
            f"Checkpoint({str(self.directory)!r}, every_steps={self.every_steps}, "
            f"every_seconds={self.every_seconds}, keep={self.keep}, replay={self.replay!r})"
        )
