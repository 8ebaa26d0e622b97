"""Writing a file anew without a moment at which it is lost."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields where to write. What is there takes the place of a local file once it is whole."""
    if not os.path.isfile(path):
        yield path
        return
    target = os.path.realpath(path)
    with tempfile.TemporaryDirectory(prefix=".kerasloop-", dir=os.path.dirname(target)) as folder:
        yield (new := os.path.join(folder, os.path.basename(path)))
        shutil.copymode(target, new)
        os.replace(new, target)
