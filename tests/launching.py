"""Two real workers on this machine, which can reach nothing but each other."""

import json

from helpers import run_isolated

SECONDS = 240

LAUNCHER = """
import json, multiprocessing, os, runpy, socket, sys
import keras, numpy, pytest  # Once, for both.
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
[s.close() for s in sockets]
seconds, sys.argv = int(sys.argv[1]), sys.argv[2:]

def work(index):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    os.environ.update(RANK=str(index), COORDINATOR=cluster["worker"][0], GLOO_SOCKET_IFNAME="lo")
    for number, name in enumerate(["out", "err"], 1):
        os.dup2(os.open(f"{name}-{index}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    numpy.random.seed()  # Or both would draw alike.
    runpy.run_path(sys.argv[0], run_name="__main__")

workers = [multiprocessing.get_context("fork").Process(target=work, args=[i]) for i in range(2)]
try:
    [worker.start() for worker in workers]
    print(json.dumps([worker.join(seconds) or worker.exitcode for worker in workers]))
finally:
    [worker.kill() for worker in workers]
"""


def two_workers(module, folder, task):
    """Runs `module TASK FOLDER` twice. Returns each worker's exit code, output and errors."""
    worker = module.__file__, task, folder
    codes = json.loads(run_isolated("-c", LAUNCHER, SECONDS, *worker, cwd=folder))
    texts = [[(folder / f"{kind}-{i}").read_text() for i in range(2)] for kind in ("out", "err")]
    return codes, *texts


def result_in(output):
    return json.loads(output.partition("RESULT ")[2])
