"""The rows of the speed table, on this checkout of kerasloop and on another, in turns."""

import argparse
import contextlib
import os
import pathlib
import subprocess
import sys

from measuring import Ratio, check_same_work, in_turns, row, table
from rows import ROWS

HERE = pathlib.Path(__file__).resolve().parent.parent


def serve() -> None:
    """Trains the row that each line of input names, and answers with a line of results."""
    import kerasloop

    trainers = {}
    print(pathlib.Path(kerasloop.__file__).parent.parent, flush=True)
    for name in map(str.strip, sys.stdin):
        if name not in trainers:
            trainers = {name: ROWS[name].trainer("fit_custom")}
        print(trainers[name].time_steps(), trainers[name].steps, trainers[name].loss, flush=True)


def started(checkout: pathlib.Path) -> subprocess.Popen:
    command = [sys.executable, "-c", "import versions; versions.serve()"]
    options = {"cwd": HERE / "benchmarks", "env": os.environ | {"PYTHONPATH": str(checkout)}}
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    )
    if (found := server.stdout.readline().strip()) != str(checkout):
        raise SystemExit(f"Expected the kerasloop of {checkout}, and found that of {found}.")
    return server


def measure(name: str, servers: dict[str, subprocess.Popen], rounds: int) -> None:
    work = {}

    def seconds_of(server: subprocess.Popen) -> float:
        print(name, file=server.stdin, flush=True)
        seconds, *work[server] = map(float, server.stdout.readline().split())
        return seconds

    seconds = in_turns(servers, rounds, seconds_of)
    check_same_work(name, *zip(*work.values(), strict=True))
    row(name, Ratio.of(seconds["this"], seconds["other"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=pathlib.Path, help="the folder of another checkout")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        checkouts = {"this": HERE, "other": options.other.resolve()}
        servers = {side: stack.enter_context(started(path)) for side, path in checkouts.items()}
        table("row", "time, as a share of the other's")
        for name in options.rows:
            measure(name, servers, options.rounds)


if __name__ == "__main__":
    main()
