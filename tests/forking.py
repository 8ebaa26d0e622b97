"""New Python processes that need not import Keras again.

They are forked from a server that has imported it, and has done nothing else.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["keras", "pytest"])


def run(arguments, cwd):
    """Is `python *arguments`, for a file or `-c`. Returns the exit code, output and errors."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        child = CONTEXT.Process(target=_main, args=(arguments, cwd, [out.name, err.name]))
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        return child.exitcode, out.read(), err.read()


def _main(arguments, cwd, streams):
    multiprocessing.set_start_method(None, force=True)  # As in a process of its own.
    os.chdir(cwd or ".")
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
