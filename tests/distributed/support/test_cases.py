"""The harness itself: what it must not let pass, and what one bad case must not cost the others."""

import atexit
import os
import signal
import sys
import time

import pytest

from tests.support import gpus
from tests.support.harness import Cases

# A launch runs all that is recorded in its `Cases`, so each scenario has its own.
exiting, crashing, lingering = Cases(__file__), Cases(__file__), Cases(__file__, timeout=5)
mixed, spawned = Cases(__file__), Cases(__file__, spawn=True)
IMPORTED_BY = os.getpid()


def on_the_last_rank_at_exit(*call):
    if os.environ["RANK"] == "1":
        atexit.register(*call)


@exiting.recorded
def exits_with_3():
    on_the_last_rank_at_exit(os._exit, 3)


@crashing.recorded
def is_killed():
    on_the_last_rank_at_exit(os.kill, os.getpid(), signal.SIGKILL)


@lingering.recorded
def never_exits():
    on_the_last_rank_at_exit(time.sleep, 600)


@pytest.mark.parametrize(
    ("cases", "case", "message"),
    [
        (exiting, exits_with_3, "Rank 1 exited with 3"),
        (crashing, is_killed, "Rank 1 died of SIGKILL"),
        (lingering, never_exits, "Stopped after 5 s"),
    ],
)
def test_a_case_fails_if_its_process_exits_badly_after_reporting(cases, case, message):
    with pytest.raises(pytest.fail.Exception, match=f"ended badly after its cases had passed.*\n{message}"):
        cases.results(case, 2)


@mixed.recorded
def hangs():
    time.sleep(600)


@mixed.recorded
def fails():
    assert os.environ["RANK"] == "0"


@mixed.recorded
def skips():
    pytest.skip("not here")


@mixed.recorded(needs=["a_package_that_nobody_has"])
def lacks_a_package():
    pass


@mixed.recorded
def passes():
    return os.environ["RANK"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid() == IMPORTED_BY


def test_each_case_of_a_launch_gets_its_own_outcome(monkeypatch):
    monkeypatch.setattr(mixed, "timeout", 5)
    stacks = "".join(rf".*Rank {rank} was at:.*line \d+ in hangs" for rank in range(2))
    with pytest.raises(pytest.fail.Exception, match=f"(?s)Stopped after 5 s{stacks}"):
        mixed.results(hangs, 2)
    monkeypatch.undo()
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 1: .*AssertionError"):
        mixed.results(fails, 2)
    with pytest.raises(pytest.skip.Exception, match="not here"):
        mixed.results(skips, 2)
    with pytest.raises(pytest.skip.Exception, match="missing package: a_package_that_nobody_has"):
        mixed.results(lacks_a_package, 2)
    assert mixed.results(passes, 2) == [("0", "", False), ("1", "", False)]


@spawned.recorded
def where_it_runs():
    import accelerate

    return os.environ["RANK"], os.getpid() == IMPORTED_BY, accelerate.Accelerator is sys.modules["paceline"].Accelerator


def test_a_spawned_rank_imports_for_itself():
    assert spawned.results(where_it_runs, 2) == [("0", True, True), ("1", True, True)]


@pytest.mark.parametrize(("at_first", "shown"), [("all", None), ("2,3", "2,3"), ("", "")])
def test_a_gpu_case_sees_the_gpus_that_were_visible_at_first(at_first, shown):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}
    env = gpus.with_gpus(hidden | {"TEST_VISIBLE_GPUS": at_first})
    assert env.get("CUDA_VISIBLE_DEVICES") == shown and not {"ACCELERATE_USE_CPU", "DS_ACCELERATOR"} & env.keys()


def test_nccl_that_hangs_is_given_up(monkeypatch):
    """A script that waits stands in for NCCL."""
    monkeypatch.setattr(gpus, "_TRY_NCCL", "import time; time.sleep(600)")
    monkeypatch.setattr(gpus, "_SECONDS_FOR_NCCL", 1)
    assert "had not finished after 1 s" in gpus._try_sharing_over_nccl()
