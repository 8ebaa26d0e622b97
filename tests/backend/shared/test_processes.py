"""Two real processes on JAX and on PyTorch, beside one process and beside `fit`."""

import signal

import processes
import pytest
from helpers import BACKEND, assert_close, noted, only_on, saved_step, user_warnings
from launching import result_in, two_workers

pytestmark = [only_on("jax", "torch"), pytest.mark.slow]


def results(folder, task):
    codes, outputs, errors = two_workers(processes, folder, task)
    assert codes == [0, 0], "\n".join(text[-3000:] for text in errors)
    return list(map(result_in, outputs)), outputs


def test_two_processes_train_as_one_does_and_resume_exactly(tmp_path):
    (chief, other), _ = results(tmp_path, "cases")
    assert chief == other
    for case in processes.CASES:
        with noted(f"In the case {case.__name__}."):
            assert_close(chief[case.__name__], processes.train(case))
            assert (
                chief.get(f"{case.__name__}, resumed", chief[case.__name__]) == chief[case.__name__]
            )
    assert chief["own_arrays"]["history"]["rows"] == [23, 23]


def test_they_run_the_scripts_of_fit_stop_together_and_refuse_together(tmp_path):
    (chief, other), outputs = results(tmp_path, "others")
    assert chief["renamed"] == other["renamed"]
    for name, (of_fit, ours) in chief["renamed"].items():
        with noted(f"In the script {name!r}."):
            assert_close(ours, of_fit)

    assert chief["stops"] == other["stops"]
    assert (chief["stops"]["callback"], chief["stops"]["early stopping"]) == (3, 8)
    assert ["early stopping" in text.partition("RESULT")[0] for text in outputs] == [True, False]
    assert "Epoch" not in outputs[1]
    assert {path.name for path in tmp_path.glob("[fl]*")} == {"files-0", "log-0.csv"}

    ours, theirs = chief["refusals"], other["refusals"]
    assert "NaN in x at [1, 2], in the part of replica 1" in ours["bad row"][0]
    assert theirs["bad row"] == []
    assert ours["failing"].startswith("RuntimeError: Worker 1 failed with ZeroDivisionError")
    for found in (ours, theirs):
        assert "do not fit together" in found["nesting"]
        assert "it is empty" in found["empty"]
        assert "auto_shard_dataset = False" in found["auto"]

    if BACKEND == "torch":
        # The model has 400 weights, and makes two updates.
        assert [size for size in chief["sizes"] if size > 10] == [400, 400]
        assert all(a != b for a, b in zip(chief["masks"], other["masks"], strict=True))
        assert chief["alike"] == other["alike"]
        assert "`ModelParallel`" in chief["model parallel"]
        return
    for (resumed, largest), (unbroken, _) in (chief["sharded"], other["sharded"]):
        assert (resumed, largest) == (unbroken, 0.5)
    assert len(list(tmp_path.glob("sharded/kerasloop-frozen-*"))) == 1
    with user_warnings():
        assert_close(processes.sharded(tmp_path / "sharded", 8)[0], processes.sharded(None, 8)[0])


def test_they_resume_after_a_sigterm_to_one_and_the_death_of_one_and_the_run_can_move(tmp_path):
    codes, outputs, errors = two_workers(processes, tmp_path, "SIGTERM")
    assert codes[0] == -signal.SIGTERM, errors[0][-3000:]
    # JAX aborts a worker that outlives the chief, even by a moment.
    assert -codes[1] in [signal.SIGTERM, *[signal.SIGABRT] * (BACKEND == "jax")], errors[1][-3000:]
    assert [text.count("step") for text in outputs] == [3, 3]
    assert saved_step(tmp_path / "run") == 3
    codes, outputs, errors = two_workers(processes, tmp_path, "SIGKILL")
    assert codes == [1, -signal.SIGKILL]
    assert "ConnectionError: Training stopped because another worker died" in errors[0]

    processes.moving(tmp_path / "moving", 3)
    for resumed, unbroken in results(tmp_path, "finish")[0]:
        assert resumed == unbroken
    with user_warnings() as warned:
        moved, epochs = processes.moving(tmp_path / "moving", 12)
    assert_close(moved, processes.moving(None, 12)[0])
    assert epochs >= 3
    assert sum("the number of workers was 2 and is now 1" in text for text in warned) == 3
    assert [text for text in warned if "workers" not in text] == [
        "With other shares, the data starts afresh: the training data."
    ]
