"""Two real workers, beside one device."""

import contextlib
import functools
import shutil
import signal

import launching
import pytest
import replicated
from helpers import ROOT, assert_close
from launching import result_in

pytestmark = pytest.mark.slow
two_workers = functools.partial(launching.two_workers, replicated)


def test_two_workers_match_one_device_stop_together_and_only_the_chief_writes(tmp_path):
    codes, outputs, errors = two_workers(tmp_path, "cases")
    assert codes == [0, 0], [text[-3000:] for text in errors]
    chief, other = map(result_in, outputs)
    assert chief == other
    for case in replicated.CASES:
        replicated.assert_like_one_device(chief[case.__name__], case)
    for resumed, unbroken in chief["zips"]:
        assert resumed == unbroken
    assert (chief["stops"]["callback"], chief["stops"]["early stopping"]) == (3, 8)
    assert "Epoch 2/9" in outputs[0]
    assert "early stopping" in outputs[0].partition("RESULT")[0]
    assert outputs[1].startswith("RESULT")
    assert {path.name for path in tmp_path.glob("[fl]*")} == {"files-0", "log-0.csv"}
    assert {path.name for path in (tmp_path / "files-0").iterdir()} == {"model.keras", "train"}


def test_each_worker_reads_its_own_share_or_gets_the_chiefs_batches(tmp_path):
    codes, outputs, errors = two_workers(tmp_path, "sharing")
    assert codes == [0, 0], [text[-3000:] for text in errors]
    chief, other = map(result_in, outputs)
    assert len(chief["rows"]) == 10
    assert sorted(chief["rows"] + other["rows"]) == list(range(20))
    assert chief["failing"].startswith("RuntimeError: Worker 1 failed with InvalidArgumentError")
    assert "division by zero" in other["failing"]
    assert "NaN in x at [1, 1], in the part of replica 1" in chief["bad row"][0]
    assert other["bad row"] == []
    alone = contextlib.nullcontext
    for found in (chief, other):
        assert "only tuples and dicts of arrays" in found["unsendable"]
        assert_close(found["other arrays"], replicated.other_arrays(None, 0))
        assert_close(found["unusual"], replicated.unusual_batches(alone))
        assert_close(found["unbroken"], replicated.uneven_shares(None))
        assert found["resumed"] == [found["unbroken"]] * 2
        assert_close(found["varying"], (2 + 3) / 2)


def test_workers_resume_exactly_after_a_sigterm_to_one_and_the_death_of_one(tmp_path):
    codes, outputs, errors = two_workers(tmp_path, "SIGTERM")
    assert codes == [-signal.SIGTERM] * 2, [text[-3000:] for text in errors]
    assert outputs == ["step 0\nstep 1\nstep 2\n"] * 2
    codes, outputs, errors = two_workers(tmp_path, "SIGKILL")
    assert codes == [1, -signal.SIGKILL]
    assert outputs[1].startswith("step 3\n")
    assert "ConnectionError: Training stopped because another worker died" in errors[0]
    shutil.copytree(ROOT / "tests/fixtures/format-1-workers", tmp_path / "released")
    alone = functools.partial(replicated.moving, contextlib.nullcontext)
    alone(tmp_path / "moving", 4)
    codes, outputs, errors = two_workers(tmp_path, "finish")
    assert codes == [0, 0], [text[-3000:] for text in errors]
    with pytest.warns(match="the number of workers was 2 and is now 1"):
        assert_close(alone(tmp_path / "moving", 12), alone(None, 12))
    for resumed, unbroken, released, begun_alike, steps in map(result_in, outputs):
        assert resumed == unbroken
        assert_close(released, begun_alike)
        assert steps == 12 - 3
