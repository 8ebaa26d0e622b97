"""`Zip`: several sources that are read side by side."""

from collections.abc import Mapping
from typing import Any

from kerasloop.utils.checks import (
    by_name,
    check_choice,
    check_keys,
    check_optional_int,
    error_message,
)

LONGEST, SHORTEST = "longest", "shortest"


class Zip:
    """A source whose batch is a dict with one batch of each member.

    One member's pass is the pass of the whole. The others restart whenever they end, and go on
    across passes. Arrays that restart fill their last batch from their next pass.

    Example:

    ```python
    data = kerasloop.Zip({"labelled": (x, y), "unlabelled": dataset}, batch_size=32)
    model.compile({"default": kerasloop.Update("adam", loss="semi_supervised_loss")})
    model.fit_custom(data, epochs=10)
    ```

    Args:
        members: The data by name. Each is `x`, `(x, y)` or `(x, y, sample_weight)` of arrays, or
            any source of batches that `fit_custom` takes.
        batch_size: Rows in a batch of the members that are arrays, or a dict of that by name.
            Defaults to the `batch_size` of the call, and then to 32.
        until: The member with which a pass ends: the `"longest"` or the `"shortest"` of those
            that are not known to be endless, or one by its name.
    """

    def __init__(
        self,
        members: Mapping[str, Any],
        batch_size: int | Mapping[str, int | None] | None = None,
        until: str = LONGEST,
    ) -> None:
        if not (isinstance(members, Mapping) and members):
            kind = ValueError if isinstance(members, Mapping) else TypeError
            raise kind(error_message("members", "a dict of at least one source by name", members))
        check_keys("members", members)
        check_choice("until", until, (LONGEST, SHORTEST, *members))
        if until in (LONGEST, SHORTEST) and until in members:
            raise ValueError(f"until={until!r} is ambiguous, since a member has that name.")
        self.members = dict(members)
        self.batch_sizes = by_name("batch_size", batch_size, members, "members", check_optional_int)
        self.until = until

    def __repr__(self) -> str:
        return f"Zip({list(self.members)}, until={self.until!r})"
