"""Finding what the user has overridden, and lending an object an attribute for a while."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


def is_users(model: Any, method: str, below: type | None = None) -> bool:
    """Tells whether the method comes from outside Keras and kerasloop.

    With `below`, only the classes after that one in the method order count.
    """
    classes = type(model).__mro__
    if below is not None:
        classes = classes[classes.index(below) + 1 :]
    elif method in vars(model):
        return True
    return users_class_defines(classes, method)


def users_class_defines(classes: Iterable[type], *methods: str) -> bool:
    return any(
        vars(cls).keys() & methods
        and cls.__module__.partition(".")[0] not in ("keras", "kerasloop")
        for cls in classes
    )


def closed_over(function: Any) -> Iterator[Any]:
    """Yields the values in a function's closure."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            yield cell.cell_contents


@contextlib.contextmanager
def attributes_set(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes on one instance, unseen by Keras's tracking, and then puts all back."""
    own = vars(target)
    previous = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(previous)
