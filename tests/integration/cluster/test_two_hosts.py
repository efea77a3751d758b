"""Two hosts train one model through failures, and end with the weights of an unbroken run."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.support.launching import PACELINE, background

TRAIN = Path(__file__).with_name("train.py")


@contextlib.contextmanager
def job(hosts, folder, *flags, kills=0):
    launch = [*PACELINE, "launch", "--cpu", "--num_machines", 2, "--main_process_ip", "node0", *flags]
    with contextlib.ExitStack() as stack:
        numbers = [[] if "c10d" in flags else ["--machine_rank", rank] for rank in (0, 1)]
        commands = [hosts.on(rank, *launch, *numbers[rank], TRAIN, folder, kills) for rank in (0, 1)]
        yield [stack.enter_context(background(folder / f"{rank}.log", *commands[rank])) for rank in (0, 1)]


def weights_at_the_end(launchers, folder):
    assert [each.finish(1500) for each in launchers] == [0, 0], "\n----\n".join(each.output for each in launchers)
    return torch.load(folder / "weights.pt")


@pytest.fixture(scope="module")
def unbroken(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with job(hosts, folder, "--rdzv_backend", "c10d") as launchers:
        weights = weights_at_the_end(launchers, folder)
    assert [each.output for each in launchers] == [f"rank {n} of 2 on node{n} starts at 0\n" for n in (0, 1)]
    return weights


def test_a_killed_worker_and_a_cut_link(hosts, unbroken, tmp_path):
    holds = [tmp_path / "hold-9", tmp_path / "hold-21"]
    for hold in holds:
        hold.touch()
    with job(hosts, tmp_path, "--max_restarts", 5, "--stall_timeout", 15, "--end_on_stall") as launchers:
        first, second = launchers
        second.expect("holding at 9")
        os.kill(int(re.search(r"holding at 9 as (\d+)", second.output)[1]), signal.SIGKILL)
        holds[0].unlink()
        for each in launchers:
            each.expect("holding at 21")
        hosts.set_link("down")
        try:
            holds[1].unlink()
            first.expect("Rank 1: no answer")
            second.expect("The job has stalled")
        finally:
            hosts.set_link("up")
        torch.testing.assert_close(weights_at_the_end(launchers, tmp_path), unbroken, atol=0, rtol=0)
    fresh, after_kill, after_cut = map(int, re.findall(r"starts at (\d+)", first.output))
    assert fresh == 0 and after_kill in (6, 8) and after_cut in (18, 20)  # The latest save may have been under way.


@pytest.mark.timeout(1800)
def test_twenty_restarts_in_a_row(hosts, unbroken, tmp_path):
    with job(hosts, tmp_path, "--max_restarts", 20, kills=20) as launchers:
        torch.testing.assert_close(weights_at_the_end(launchers, tmp_path), unbroken, atol=0, rtol=0)
    assert len(list(tmp_path.glob("killed-*"))) == 20
    assert launchers[0].output.count("rank 0 of 2 on node0") == 21


def test_a_signal_to_one_launcher_saves_and_stops_both(hosts, unbroken, tmp_path):
    (tmp_path / "hold-5").touch()
    with job(hosts, tmp_path, "--max_restarts", 3) as launchers:
        launchers[1].expect("holding at 5")
        launchers[1].process.send_signal(signal.SIGTERM)
        time.sleep(3)  # For the signal to reach the worker before the short run is over.
        (tmp_path / "hold-5").unlink()
        assert [each.finish() for each in launchers] == [75, 75], launchers[0].output + launchers[1].output
    with job(hosts, tmp_path) as launchers:
        torch.testing.assert_close(weights_at_the_end(launchers, tmp_path), unbroken, atol=0, rtol=0)
    assert "starts at 0" not in launchers[0].output


def test_a_host_joins_an_elastic_job(hosts, unbroken, tmp_path):
    flags = ["--num_machines", "1:2", "--main_process_ip", "node0", "--rdzv_conf", "last_call_timeout=5"]
    command = [*PACELINE, "launch", "--cpu", *flags, TRAIN, tmp_path]
    (tmp_path / "hold-5").touch()
    with background(tmp_path / "0.log", *hosts.on(0, *command)) as first:
        first.expect("holding at 5")
        with background(tmp_path / "1.log", *hosts.on(1, *command)) as second:
            first.expect("another node is starting")
            time.sleep(1)
            (tmp_path / "hold-5").unlink()
            torch.testing.assert_close(weights_at_the_end([first, second], tmp_path), unbroken, atol=1e-5, rtol=0)
    assert "rank 0 of 1 on node0 starts at 0" in first.output and "rank 1 of 2 on node1 starts at 6" in second.output
